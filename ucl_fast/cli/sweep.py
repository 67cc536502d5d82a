"""The commands `report` and `reproduce`, which are about several runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ucl_fast.cli.options import Device
from ucl_fast.cli.run_options import (
    RECIPE_HELP,
    Data,
    Epochs,
    Tasks,
    TrueLabels,
    numbered,
    resumable,
)
from ucl_fast.experiment import terminal


def report(
    folders: Annotated[list[Path], Argument(help="One run's folder, or several to compare.")],
    out: Annotated[
        Path | None,
        Option(help="Where it goes.", show_default="the run's folder, or a new one in runs/"),
    ] = None,
) -> None:
    """Write a report on one run, or one that compares several."""
    from ucl_fast.experiment.report import write_report

    unused = (path for path in numbered(Path("runs", "comparison")) if not path.exists())
    default = folders[0] if len(folders) == 1 else next(unused)
    print(f"Report: {write_report(folders, out or default)}")


def reproduce(
    data: Data = "cifar100",
    recipe: Annotated[str, Option(help=RECIPE_HELP)] = "paper",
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
    true_labels: TrueLabels = False,
) -> None:
    """Run the paper's table, skipping finished cells, and print it beside the published one."""
    from ucl_fast.experiment import recipes, reproduction

    settings = recipes.load_recipe(recipe).replace(
        tasks=tasks, epochs=epochs, true_labels=true_labels or None
    )
    cells = method or ["distill", "lucir"], step_size or [5, 10, 20], seed or [0]
    with resumable():
        rows = reproduction.reproduce(data, settings, *cells, out, device, terminal.training_bars)
    terminal.show_table("Task confidence: AUROC / AUPR / FPR95", rows)
    print("The published figures are for all of CIFAR-100 on the paper's schedule.")
