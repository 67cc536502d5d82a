"""Runs the protocol for each method, step size and class order, and averages over the orders."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

from ucl_fast.data.datasets import Dataset, DataSource, load_dataset
from ucl_fast.experiment.class_order import choose_order, plan_tasks
from ucl_fast.experiment.report import write_sweep_report
from ucl_fast.experiment.run import run
from ucl_fast.experiment.run_folder import RunFolder
from ucl_fast.experiment.sweep_cells import (
    ORDER_SEEDS,
    Cell,
    LearnerMaker,
    Methods,
    copy_for_cell,
    plan_cells,
)
from ucl_fast.experiment.sweep_ranks import JobQueue
from ucl_fast.experiment.sweep_table import SweepTable
from ucl_fast.learner.access import catalogue_of, settings_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.state.refit import compute_quota
from ucl_fast.store.store import Store

Watch: TypeAlias = Callable[[Cell], AbstractContextManager[Mapping[str, Any]]]
"""This returns the context that a cell runs in, which gives more arguments for `run`."""


def sweep(
    methods: Methods,
    data: DataSource,
    *,
    order_seeds: Iterable[int] | None = None,
    step_sizes: Iterable[int] | None = None,
    seeds: Iterable[int] | None = None,
    out: str | os.PathLike[str] | None = None,
    start_from: str | os.PathLike[str] | None = None,
    on_run: Callable[[str], None] | None = None,
    process_group: Any = None,
    **run_options: Any,
) -> SweepTable:
    """Calls `run` for each method, step size and class order, and gives means and deviations.

    With `out`, the same call goes on where it stopped, and one with more methods or orders runs
    only the new ones. A folder is reused only if `run` finds that it holds the very same run. Each
    run gets its own copy of the detectors, and of a method object that several learners share.

    Args:
        methods: Each method's name, with a function from a seed to a new `Learner`. The seed is the
            run's order seed, so that the first weights vary with the order, alike for all methods.
            It also seeds torch while the function runs. That may be called several times a run.
        data: Anything that `run` takes.
        order_seeds: The seeds of the class orders. The default is 1993, 1 and 2. With a
            `class_order` there are none, and those three are the default `seeds`.
        step_sizes: The step sizes, which are averaged apart. The default is `step_size` alone.
        seeds: Seeds to give the functions instead. Each is run with each class order.
        out: A folder for each run's folder, and for table.md, table.tex, table.csv, runs.csv,
            plot.png and report.html. These files describe the latest call's runs.
        start_from: Another sweep's folder. A run that it has too starts from that one's models.
        on_run: Called with the name of a run's folder before that run, and so before its epochs.
        process_group: Its ranks each take whole runs, and all return the whole table. They must
            make the same call, and see the same `out`. An error on one is raised on all.
        **run_options: Arguments of `run`, such as `detectors`, `true_labels` and `on_epoch`.

    Returns:
        The mean and the sample standard deviation of each metric over each method's runs.

    Raises:
        ValueError: If a list is empty or has a number twice, or `run` refuses an argument.
        TypeError: If an argument has the wrong type, or a function returns no `Learner`.
        FileExistsError: If `out` is a run's folder, or holds another run under one of these names.
        BlockingIOError: If another process is writing one of these runs.

    Examples:
        >>> import numpy as np
        >>> import ucl_fast as uf
        >>> y = np.arange(80) % 4
        >>> x = np.eye(4)[y] + np.random.default_rng(0).normal(0, 0.05, (80, 4))
        >>> data = {"x_train": x[:60], "y_train": y[:60], "x_test": x[60:], "y_test": y[60:]}
        >>> methods = {"prototypes": lambda seed: uf.Learner(backbone=None, seed=seed)}
        >>> table = uf.sweep(methods, data, order_seeds=[1, 2], step_size=2, detectors=["knn"])
        >>> print(table.to_markdown(metrics=["auroc"]), end="")
        | Method     | Runs |     knn AUROC |
        | :--------- | ---: | ------------: |
        | prototypes |    2 | 1.000 ± 0.000 |
    """
    if unknown := run_options.keys() - (inspect.signature(run).parameters.keys() - {"learner"}):
        raise TypeError(f"sweep got an unexpected keyword argument {min(unknown)!r}")
    if on_run is not None and not callable(on_run):
        raise TypeError(f"on_run is {on_run!r}; expected a function of a run's name")
    step_sizes = _take_axis(run_options, "step_size", step_sizes)
    order_seeds = _take_axis(run_options, "order_seed", order_seeds)
    if run_options.get("class_order") is None:
        order_seeds = ORDER_SEEDS if order_seeds is None else order_seeds
    elif order_seeds is not None:
        raise ValueError(
            "order_seeds and class_order were both given; expected one, and seeds to repeat a "
            "stated order"
        )
    elif isinstance(run_options["class_order"], Iterator):  # Every run reads it.
        run_options["class_order"] = list(run_options["class_order"])
    cells = plan_cells(methods, [10] if step_sizes is None else step_sizes, order_seeds, seeds)

    @contextlib.contextmanager
    def watch(cell: Cell) -> Iterator[Mapping[str, Any]]:
        if on_run:
            on_run(cell.folder)
        yield {}

    return run_cells(
        cells,
        data,
        run_options,
        out=out,
        start_from=start_from,
        watch=watch,
        process_group=process_group,
    )


def _take_axis(
    run_options: dict[str, Any], name: str, several: Iterable[int] | None
) -> Iterable[int] | None:
    """Removes one of `run`'s arguments, and returns it as a list of one, or else `several`."""
    if (one := run_options.pop(name, None)) is not None and several is not None:
        raise ValueError(f"{name} and {name}s were both given; expected one of them")
    return several if one is None else [one]


def run_cells(
    cells: list[Cell],
    data: DataSource,
    run_options: Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None,
    watch: Watch,
    start_from: str | os.PathLike[str] | None = None,
    process_group: Any = None,
) -> SweepTable:
    """Runs the cells that `out` does not hold finished, and writes the tables. See `sweep`."""
    jobs = JobQueue(process_group)
    folder, start = (Path(p).expanduser() if p is not None else None for p in (out, start_from))
    runner = _CellRunner(cells, run_options, folder, start, watch, jobs.check)
    plans = jobs.on_each(lambda: runner.prepare(data))
    if other := [rank for rank, plan in enumerate(plans) if plan != plans[0]]:
        raise ValueError(f"ranks 0 and {other[0]} differ in their runs or data; expected the same")
    results: dict[int, dict[str, Any]] = {}
    for stage in jobs.on_first(runner.order_cells):
        results |= zip(stage, jobs.map(runner.run, [cells[index] for index in stage]), strict=True)
    groups: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for index, cell in enumerate(cells):
        groups.setdefault((cell.method, cell.step_size), []).append(results[index])
    table = SweepTable(groups)
    if folder is not None:
        named = {cell.folder: results[index] for index, cell in enumerate(cells)}
        jobs.on_first(lambda: write_sweep_report(table, named, folder))
    return table


class _CellRunner:
    """Checks and runs a sweep's cells in this process."""

    dataset: Dataset

    def __init__(
        self,
        cells: list[Cell],
        options: Mapping[str, Any],
        out: Path | None,
        start_from: Path | None,
        watch: Watch,
        check_ranks: Callable[[], None],
    ) -> None:
        self.cells, self.options, self.out, self.start_from = cells, options, out, start_from
        self.watch, self.check_ranks, self.learners = watch, check_ranks, LearnerMaker()

    def prepare(self, data: DataSource) -> tuple[str, list[str]]:
        """Loads the data and checks every cell. Returns what all ranks must agree on."""
        if self.out is not None and _holds_run_or_learner(self.out):
            raise FileExistsError(
                f"out, {self.out}, holds a run or a learner; expected a folder for a sweep's runs"
            )
        if self.start_from is not None and not any(map(self._find_start, self.cells)):
            raise ValueError(
                f"start_from, {self.start_from}, has none of this sweep's runs; expected a sweep's "
                f"folder, with one such as {self.cells[0].folder}"
            )
        self.dataset = load_dataset(data)
        self.learners.check(self.cells, self._check_cell)
        return self.dataset.checksum(), [cell.folder for cell in self.cells]

    def _check_cell(self, cell: Cell, learner: Learner) -> None:
        """Raises if this cell's class order, step size or memory does not suit the data."""
        order = choose_order(self.dataset, cell.order_seed, self.options.get("class_order"))
        division = {key: self.options.get(key) for key in ("first_task", "tasks")}
        split = plan_tasks(self.dataset, {"step_size": cell.step_size, **division, **order})
        learned = len(catalogue_of(learner).learned)
        compute_quota(settings_of(learner), learned + sum(map(len, split)))

    def order_cells(self) -> list[list[int]]:
        """Returns the indices of the finished cells, and then of the begun and the new ones.

        A folder that holds another run is thus refused before a new one is trained.
        """
        finished, begun, new = [], [], []
        for index, cell in enumerate(self.cells):
            if self.out is None or not _holds_run_or_learner(self.out / cell.folder):
                new.append(index)
            elif Store(self.out / cell.folder, "checkpoint").exists():
                begun.append(index)
            else:
                finished.append(index)
        return [finished, begun + new]

    def _find_start(self, cell: Cell) -> Path | None:
        """Returns the other sweep's folder of this cell, if it has finished a task there."""
        if self.start_from is None:
            return None
        folder = RunFolder(self.start_from / cell.folder)
        return folder.path if folder.results_path.exists() else None

    def run(self, cell: Cell) -> dict[str, Any]:
        """Returns the cell's results. It stops at the next training step if another rank fails."""
        try:
            with self.watch(cell) as shown:
                options = {**self.options, **shown, **cell.run_arguments()}
                report = options.get("progress")

                def progress(task: int, done: int, total: int) -> None:
                    self.check_ranks()
                    if report is not None:
                        report(task, done, total)

                options["progress"] = progress
                options["detectors"] = copy_for_cell(options.get("detectors"), "detectors")
                return run(
                    self.learners.make(cell),
                    self.dataset,
                    out=self.out and self.out / cell.folder,
                    start_from=self._find_start(cell),
                    **options,
                )
        except Exception as error:
            error.add_note(f"The sweep stopped in its run {cell.folder}.")
            raise


def _holds_run_or_learner(folder: Path) -> bool:
    stores = (Store(folder, name) for name in ("checkpoint", "learner"))
    return RunFolder(folder).results_path.exists() or any(store.exists() for store in stores)
