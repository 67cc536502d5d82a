"""The commands `sweep`, `report` and `reproduce`, which are about several runs."""

import functools
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ucl_fast.cli import own_code
from ucl_fast.cli.options import Device
from ucl_fast.cli.run import _read_order
from ucl_fast.cli.run_options import (
    METHOD_HELP,
    RECIPE_HELP,
    Backbone,
    Data,
    Detectors,
    Epochs,
    FirstTask,
    ImageSize,
    RecipeName,
    Tasks,
    Tensorboard,
    TrueLabels,
    load_inputs,
    make_learner,
    numbered,
    resumable,
    torchrun_ranks,
    watching,
)
from ucl_fast.experiment import tables, terminal

if TYPE_CHECKING:
    from ucl_fast.experiment.sweep_cells import Cell
    from ucl_fast.experiment.sweep_table import SweepTable
    from ucl_fast.learner.learner import Learner

_TRAINING_METHODS = ("finetune", "distill", "lucir", "icarl", "wa", "bic", "der", "refine")
_REPEAT = "Repeat it for more."


def sweep(
    data: Data = "digits",
    recipe: RecipeName = None,
    method: Annotated[
        list[str] | None,
        Option(
            help=f"{METHOD_HELP} {_REPEAT} 'all' stands for the eight that train.",
            show_default="all; prototypes for embeddings or a pretrained backbone",
        ),
    ] = None,
    backbone: Backbone = None,
    detector: Detectors = None,
    step_size: Annotated[
        list[int] | None,
        Option(help=f"Classes in each task. {_REPEAT}", show_default="the recipe's"),
    ] = None,
    first_task: FirstTask = None,
    tasks: Tasks = None,
    epochs: Epochs = None,
    order_seed: Annotated[
        list[int] | None,
        Option(help=f"Fixes an order of the classes. {_REPEAT}", show_default="1993, 1 and 2"),
    ] = None,
    seed: Annotated[
        list[int] | None,
        Option(
            help=f"Fixes the learner, in every order. {_REPEAT}", show_default="each order's seed"
        ),
    ] = None,
    class_order: Annotated[
        str | None,
        Option(help="All the classes, with commas. The runs then differ only in --seed."),
    ] = None,
    image_size: ImageSize = None,
    device: Device = None,
    out: Annotated[
        Path | None,
        Option(help="The sweep's folder. Runs that it holds go on.", show_default="one in runs/"),
    ] = None,
    true_labels: TrueLabels = False,
    start_from: Annotated[
        Path | None,
        Option(help="Another sweep's folder. Tasks that both share are not trained again."),
    ] = None,
    tensorboard: Tensorboard = False,
) -> None:
    """Run several methods over several class orders, and give the means and deviations."""
    from ucl_fast.experiment.checkpoint import OtherRunError
    from ucl_fast.experiment.recipes import Recipe, load_recipe
    from ucl_fast.experiment.sweep import run_cells
    from ucl_fast.experiment.sweep_cells import ORDER_SEEDS, plan_cells

    with torchrun_ranks(device) as (group, device, is_first), resumable():
        dataset, settings = load_inputs(data, recipe, backbone)
        settings = settings.replace(
            first_task=first_task,
            tasks=tasks,
            epochs=epochs,
            class_order=None
            if class_order is None
            else _read_order(class_order, dataset.class_names),
            image_size=image_size,
            true_labels=true_labels or None,
        )
        # A recipe's own method and seeds hold, unless an option replaces them.
        if settings.method == "prototypes" or (recipe and load_recipe(recipe, "").method):
            method = method or [settings.method]
        orders: Sequence[int] | None = order_seed or None
        if orders is None and settings.order_seed is not None:
            is_default = settings.order_seed == Recipe.order_seed
            orders = ORDER_SEEDS if is_default else [settings.order_seed]
        if settings.seed != Recipe.seed:
            seed = seed or [settings.seed]

        def make(given: str, seed: int) -> "Learner":
            seeded = settings.replace(seed=seed)
            return make_learner(seeded, dataset, method=given, backbone=backbone, device=device)

        makers = {name: functools.partial(make, m) for name, m in _name_methods(method).items()}
        cells = plan_cells(makers, step_size or [settings.step_size], orders, seed or None)
        options = settings.run_arguments() | {
            "detectors": own_code.load_detectors(detector) if detector else None,
            "tensorboard": tensorboard,
        }
        name = f"{Path(dataset.name).stem}-sweep{'-true-labels' * settings.true_labels}"
        for folder in [out] if out else numbered(Path("runs", name)):
            try:
                table = run_cells(
                    cells,
                    dataset,
                    options,
                    out=folder,
                    start_from=start_from,
                    watch=functools.partial(_watch, cells, is_first),
                    process_group=group,
                )
                break
            except OtherRunError:
                if out:
                    raise
    if is_first:
        _show_means(table, each_detector=bool(detector))
        print(f"Tables: {folder / 'table.md'}, .tex and .csv\nReport: {folder / 'report.html'}")


def _name_methods(given: list[str] | None) -> dict[str, str]:
    """Returns each --method under its name in the table."""
    methods: dict[str, str] = {}
    for text in given or ["all"]:
        for one in _TRAINING_METHODS if text == "all" else [text]:
            if methods.setdefault(name := own_code.short_name(one), one) != one:
                raise ValueError(f"two methods are called {name}; expected distinct names")
    return methods


def _watch(cells: list["Cell"], has_bars: bool, cell: "Cell") -> AbstractContextManager[Any]:
    """Names the run that starts. Only one rank draws bars, since all share one terminal."""
    print(f"Run {cells.index(cell) + 1} of {len(cells)}: {cell.folder}", file=sys.stderr)
    return watching(is_shown=has_bars)


def _show_means(table: "SweepTable", *, each_detector: bool = False) -> None:
    """Prints a row for each method, with the main detector's AUROC or with each detector's."""
    main = [table.main_detector] if table.main_detector else []
    has_steps = len({step_size for _, step_size in table.results}) > 1
    is_split = has_steps or (each_detector and len(table.detectors) > 1)
    # No table has more columns than fit into a terminal of 80 characters.
    parts = [table.to_rows(detectors=[] if is_split else main)]
    names = table.detectors if each_detector else main
    for first in range(0, len(names) * is_split, 3):
        parts.append(table.to_rows(metrics=["auroc"], detectors=names[first : first + 3]))
    counts = {len(runs) for runs in table.results.values()}
    title = "Mean ± standard deviation"
    if len(counts) == 1:
        title = f"{title} over {max(counts)} runs" if max(counts) > 1 else "One run each"
        place = 1 + has_steps
        parts = [[row[:place] + row[place + 1 :] for row in rows] for rows in parts]
    if main and not is_split:
        title, parts[0][0][-1] = f"{title}; AUROC of {main[0]}", "AUROC"
    for number, rows in enumerate(parts):
        terminal.show_table("" if number else title, rows)
    for sentence in table.left_out:
        print(sentence)
    if table.has_true_labels:
        print(tables.UPPER_BOUND)


def report(
    folders: Annotated[
        list[Path], Argument(help="One run's folder, several to compare, or a sweep's.")
    ],
    out: Annotated[
        Path | None,
        Option(help="Where it goes.", show_default="the run's folder, or a new one in runs/"),
    ] = None,
) -> None:
    """Report on one run or several. Those that differ only in order and seed are averaged."""
    from ucl_fast.experiment.report import average_repeats, find_runs, read_runs, write_report

    runs = find_runs(folders)
    unused = (path for path in numbered(Path("runs", "comparison")) if not path.exists())
    default = next(iter(runs.values())).path if len(runs) == 1 else next(unused)
    page = write_report(folders, out or default)
    table, repeats = average_repeats(read_runs(runs))
    if table is not None:
        _show_means(table)
        for sentence in repeats.excluded:
            print(sentence)
    print(f"Report: {page}")


def reproduce(
    data: Data = "cifar100",
    recipe: Annotated[str, Option(help=RECIPE_HELP)] = "paper",
    method: Annotated[
        list[str] | None, Option(help=_REPEAT, show_default="distill and lucir")
    ] = None,
    step_size: Annotated[
        list[int] | None, Option(help=_REPEAT, show_default="5, 10 and 20")
    ] = None,
    seed: Annotated[list[int] | None, Option(help=_REPEAT, show_default="0")] = None,
    tasks: Tasks = None,
    epochs: Epochs = None,
    device: Device = None,
    out: Annotated[Path, Option(help="Holds a folder for each cell.")] = Path("runs/reproduce"),
    true_labels: TrueLabels = False,
) -> None:
    """Run the paper's table, skipping finished cells, and print it beside the published one."""
    from ucl_fast.experiment.recipes import load_recipe
    from ucl_fast.experiment.reproduction import compare_with_published, plan_reproduction
    from ucl_fast.experiment.sweep import run_cells

    settings = load_recipe(recipe).replace(
        tasks=tasks, epochs=epochs, true_labels=true_labels or None
    )
    axes = method or ["distill", "lucir"], step_size or [5, 10, 20], seed or [0]
    with torchrun_ranks(device) as (group, device, is_first), resumable():
        cells = plan_reproduction(settings, *axes, device)
        watch = functools.partial(_watch, cells, is_first)
        options = settings.run_arguments()
        table = run_cells(cells, data, options, out=out, watch=watch, process_group=group)
    if is_first:
        terminal.show_table("Task confidence: AUROC / AUPR / FPR95", compare_with_published(table))
        print("The published figures are for all of CIFAR-100 on the paper's schedule.")
        print(f"Report: {out / 'report.html'}")
