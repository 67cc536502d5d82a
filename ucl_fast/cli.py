"""The `ucl-fast` command. It turns arguments into calls, and errors into one line."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ucl_fast.experiment import terminal

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True)


@app.callback()
def _commands() -> None:
    """Learn classes from unlabelled images, and detect the novel ones."""


@app.command()
def run(
    data: Annotated[
        str, Option(help="digits, cifar100, or an .npz with x_train, y_train, x_test, y_test.")
    ] = "digits",
    recipe: Annotated[
        str | None,
        Option(
            help="digits, short, paper or a TOML file. The options below change it.",
            show_default="digits for digits, else short",
        ),
    ] = None,
    method: Annotated[str | None, Option(help="distill or lucir.")] = None,
    step_size: Annotated[int | None, Option(help="Classes in each task.")] = None,
    first_task: Annotated[int | None, Option(help="Classes in the first, labelled task.")] = None,
    tasks: Annotated[int | None, Option(help="Stop after this many tasks.")] = None,
    epochs: Annotated[int | None, Option(help="Epochs in every task.")] = None,
    seed: Annotated[int | None, Option(help="Fixes the learner.")] = None,
    order_seed: Annotated[int | None, Option(help="Fixes the order of the classes.")] = None,
    device: Annotated[
        str | None, Option(help="cpu, cuda, cuda:1, ...", show_default="cuda if any")
    ] = None,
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
    print(f"Results: {folder / 'results.json'}")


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
