"""The commands `run`, `report` and `reproduce`, for the paper's protocol."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ucl_fast.cli.options import Device
from ucl_fast.experiment import terminal

Data = Annotated[
    str, Option(help="digits, cifar100, or an .npz with x_train, y_train, x_test, y_test.")
]
Tasks = Annotated[int | None, Option(help="Stop after this many tasks.")]
Epochs = Annotated[int | None, Option(help="Epochs in every task.")]
TrueLabels = Annotated[
    bool, Option("--true-labels", help="Learn every task from its true labels: an upper bound.")
]
_RECIPES = "digits, short, paper or a TOML file. The other options change it."


def run(
    data: Data = "digits",
    recipe: Annotated[
        str | None, Option(help=_RECIPES, show_default="digits for digits, else short")
    ] = None,
    method: Annotated[
        str | None, Option(help="distill, lucir or refine; prototypes for embeddings.")
    ] = None,
    step_size: Annotated[int | None, Option(help="Classes in each task.")] = None,
    first_task: Annotated[int | None, Option(help="Classes in the first, labelled task.")] = None,
    tasks: Tasks = None,
    epochs: Epochs = None,
    seed: Annotated[int | None, Option(help="Fixes the learner.")] = None,
    order_seed: Annotated[int | None, Option(help="Fixes the order of the classes.")] = None,
    device: Device = None,
    out: Annotated[
        Path | None,
        Option(help="The run's folder. A run that it holds goes on.", show_default="one in runs/"),
    ] = None,
    true_labels: TrueLabels = False,
    start_from: Annotated[
        Path | None,
        Option(help="Another run's folder. Tasks that both runs share are not trained again."),
    ] = None,
) -> None:
    """Learn task after task, and report how well each detector tells known from novel."""
    from ucl_fast.data.datasets import load_dataset
    from ucl_fast.experiment import recipes
    from ucl_fast.experiment.checkpoint import OtherRunError
    from ucl_fast.experiment.run import run as run_protocol

    recipe = recipe or ("digits" if data == "digits" else "short")
    recipes.load_recipe(recipe)  # so that a mistake in it shows before a download
    with _ranks(device) as (group, device, is_first), _resumable():
        dataset, more = load_dataset(data), {"process_group": group}
        if is_embedded := dataset.x_train.ndim == 2:
            more |= {"backbone": None, "augment": False}
        settings = recipes.load_recipe(recipe, "prototypes" if is_embedded else None).replace(
            method=method,
            step_size=step_size,
            first_task=first_task,
            tasks=tasks,
            epochs=epochs,
            seed=seed,
            order_seed=order_seed,
            true_labels=true_labels or None,
        )
        name = f"{Path(data).stem}-{settings.method}{'-true-labels' * settings.true_labels}"
        folders = [out] if out else _numbered(Path("runs", name))
        for folder in folders:
            try:
                with terminal.training_bars() as progress:
                    results = run_protocol(
                        settings.make_learner(device, **more),
                        dataset,
                        **settings.run_arguments(),
                        out=folder,
                        start_from=start_from,
                        progress=progress if is_first else None,
                    )
                break
            except OtherRunError:
                if out:
                    raise
    if is_first:
        terminal.show_results(results)
        print(f"Results: {folder / 'results.json'}\nReport:  {folder / 'report.html'}")


@contextlib.contextmanager
def _ranks(device: str | None) -> Iterator[tuple[Any, str | None, bool]]:
    """Yields torchrun's process group, this rank's device, and whether it is the first rank."""
    if "LOCAL_RANK" not in os.environ:
        yield None, device, True
        return
    import torch
    import torch.distributed as dist

    on_gpu = torch.cuda.is_available() and device != "cpu"
    if on_gpu:
        torch.cuda.set_device(device := f"cuda:{os.environ['LOCAL_RANK']}")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield dist.group.WORLD, device, dist.get_rank() == 0
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _resumable() -> Iterator[None]:
    """Adds to any error or interrupt the note that the same command resumes the run."""
    try:
        yield
    except BaseException as stop:
        stop.add_note("the same command goes on from the last checkpoint")
        raise


def report(
    folders: Annotated[list[Path], Argument(help="One run's folder, or several to compare.")],
    out: Annotated[
        Path | None,
        Option(help="Where it goes.", show_default="the run's folder, or a new one in runs/"),
    ] = None,
) -> None:
    """Write a report on one run, or one that compares several."""
    from ucl_fast.experiment.report import write_report

    unused = (path for path in _numbered(Path("runs", "comparison")) if not path.exists())
    default = folders[0] if len(folders) == 1 else next(unused)
    print(f"Report: {write_report(folders, out or default)}")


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
    true_labels: TrueLabels = False,
) -> None:
    """Run the paper's table, skipping finished cells, and print it beside the published one."""
    from ucl_fast.experiment import recipes, reproduction

    settings = recipes.load_recipe(recipe).replace(
        tasks=tasks, epochs=epochs, true_labels=true_labels or None
    )
    cells = method or ["distill", "lucir"], step_size or [5, 10, 20], seed or [0]
    with _resumable():
        rows = reproduction.reproduce(data, settings, *cells, out, device, terminal.training_bars)
    terminal.show_table("Task confidence: AUROC / AUPR / FPR95", rows)
    print("The published figures are for all of CIFAR-100 on the paper's schedule.")


def _numbered(folder: Path) -> Iterator[Path]:
    """Yields the folder, and then the same name with -2, -3 and so on."""
    yield folder
    yield from (folder.with_name(f"{folder.name}-{n}") for n in itertools.count(2))
