"""The `ucl-fast` command. It turns arguments into calls, and errors into one line."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ucl_fast.experiment import terminal

app = typer.Typer(
    help="Learn classes from unlabelled images, and detect the novel ones.",
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
)

Data = Annotated[
    str, Option(help="digits, cifar100, or an .npz with x_train, y_train, x_test, y_test.")
]
Tasks = Annotated[int | None, Option(help="Stop after this many tasks.")]
Epochs = Annotated[int | None, Option(help="Epochs in every task.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ...", show_default="cuda if any")]
_RECIPES = "digits, short, paper or a TOML file. The other options change it."


@app.command()
def run(
    data: Data = "digits",
    recipe: Annotated[
        str | None, Option(help=_RECIPES, show_default="digits for digits, else short")
    ] = None,
    method: Annotated[str | None, Option(help="distill or lucir.")] = None,
    step_size: Annotated[int | None, Option(help="Classes in each task.")] = None,
    first_task: Annotated[int | None, Option(help="Classes in the first, labelled task.")] = None,
    tasks: Tasks = None,
    epochs: Epochs = None,
    seed: Annotated[int | None, Option(help="Fixes the learner.")] = None,
    order_seed: Annotated[int | None, Option(help="Fixes the order of the classes.")] = None,
    device: Device = None,
    out: Annotated[
        Path | None, Option(help="The run's folder.", show_default="a new one in runs/")
    ] = None,
) -> None:
    """Learn task after task, and report how well each detector tells known from novel."""
    from ucl_fast.experiment import protocol, recipes

    settings = recipes.load_recipe(recipe or ("digits" if data == "digits" else "short")).changed(
        method=method,
        step_size=step_size,
        first_task=first_task,
        tasks=tasks,
        epochs=epochs,
        seed=seed,
        order_seed=order_seed,
    )
    learner = settings.learner(device)
    folder = out or _unused(Path("runs", f"{Path(data).stem}-{settings.method}"))
    with terminal.training_bars() as progress:
        results = protocol.run(learner, data, **settings.protocol(), out=folder, progress=progress)
    terminal.show_results(results)
    print(f"Results: {folder / 'results.json'}\nReport:  {folder / 'report.html'}")


@app.command()
def evaluate(
    folder: Annotated[Path, Argument(help="A run's folder.")],
    detector: Annotated[
        list[str] | None,
        Option(help="A detector's name; repeat it for more.", show_default="all but odin"),
    ] = None,
) -> None:
    """Score new detectors on a finished run, without training."""
    from ucl_fast.experiment import evaluation
    from ucl_fast.learning.novelty import NAMED_DETECTORS

    names = detector or [name for name in NAMED_DETECTORS if name != "odin"]
    terminal.show_results(evaluation.evaluate(folder, names))


@app.command()
def report(
    folders: Annotated[list[Path], Argument(help="One run's folder, or several to compare.")],
    out: Annotated[
        Path | None,
        Option(help="Where it goes.", show_default="the run's folder, or a new one in runs/"),
    ] = None,
) -> None:
    """Write a report on one run, or one that compares several."""
    from ucl_fast.experiment.report import write_report

    default = folders[0] if len(folders) == 1 else _unused(Path("runs", "comparison"))
    print(f"Report: {write_report(folders, out or default)}")


@app.command()
def reproduce(
    data: Data = "cifar100",
    recipe: Annotated[str, Option(help=_RECIPES)] = "paper",
    method: Annotated[
        list[str] | None, Option(help="Repeat it for more.", show_default="distill and lucir")
    ] = None,
    step_size: Annotated[
        list[int] | None, Option(help="Repeat it for more.", show_default="5, 10 and 20")
    ] = None,
    seed: Annotated[list[int] | None, Option(help="Repeat it for more.", show_default="0")] = None,
    tasks: Tasks = None,
    epochs: Epochs = None,
    device: Device = None,
    out: Annotated[Path, Option(help="Holds a folder for each cell.")] = Path("runs/reproduce"),
) -> None:
    """Run the paper's table, skipping finished cells, and print it beside the published one."""
    from ucl_fast.experiment import recipes, reproduction

    settings = recipes.load_recipe(recipe).changed(tasks=tasks, epochs=epochs)
    cells = method or ["distill", "lucir"], step_size or [5, 10, 20], seed or [0]
    rows = reproduction.reproduce(data, settings, *cells, out, device, terminal.training_bars)
    terminal.show_table("Task confidence: AUROC / AUPR / FPR95", rows)
    print("The published figures are for all of CIFAR-100 on the paper's schedule.")


def _unused(folder: Path) -> Path:
    numbered = (folder.with_name(f"{folder.name}-{n}") for n in itertools.count(2))
    return next(path for path in itertools.chain([folder], numbered) if not path.exists())


def main(arguments: list[str] | None = None) -> int:
    try:
        return int(app(arguments, prog_name="ucl-fast", standalone_mode=False) or 0)
    except typer.TyperException as error:
        message, status = error.format_message(), 2
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        message, status = str(error), 1
    if message:
        print("ucl-fast: error:", " ".join(message.split()), file=sys.stderr)
    return status
