"""Shows progress bars and tables in the terminal."""

import contextlib
import datetime
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    Task,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column, Table

from ucl_fast.experiment.run_folder import TRUE_LABELS
from ucl_fast.experiment.tables import UPPER_BOUND, detector_table, explain_left_out, step_table

if TYPE_CHECKING:
    from ucl_fast.training.epochs import Epoch

_QUIET_SECONDS = 30  # In a log file, an epoch gets a line if there was none for so long.


class TrainingBars:
    """Draws a bar for each task, with its latest loss and its time left.

    The object is the `progress` of `run`, and `show_epoch` is its `on_epoch`. If the console is no
    terminal, it prints lines: at each quarter of a task, and at the end of some epochs.
    """

    def __init__(self, console: Console, label: str, unit: str) -> None:
        self._console, self._label, self._unit = console, label, unit
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=console,
            speed_estimate_period=3600,
        )
        self._bars: dict[int, Task] = {}
        self._losses: dict[int, str] = {}
        self._quarters: dict[int, int] = {}
        self._printed_at = console.get_time()

    def __call__(self, task: int, done: int, total: int) -> None:
        if task not in self._bars:
            if self._console.is_terminal:
                self._progress.start()
            # Steps that a resumed run had done before must not count towards its speed.
            self._progress.add_task(self._label.format(task), completed=done - 1, status="")
            self._bars[task] = self._progress.tasks[-1]
        self._progress.update(self._bars[task].id, completed=done, total=total)
        quarter = 4 * done // max(1, total)
        self._show(task, is_due=quarter > self._quarters.get(task, 0))
        self._quarters[task] = quarter

    def show_epoch(self, epoch: "Epoch") -> None:
        """Shows an epoch's loss beside its task's progress."""
        self._losses[epoch.task] = f"loss {epoch.loss:.4g} in epoch {epoch.epoch}"
        if bar := self._bars.get(epoch.task):
            is_quiet = self._console.get_time() - self._printed_at >= _QUIET_SECONDS
            self._show(epoch.task, is_due=is_quiet or bar.finished)

    def close(self) -> None:
        if self._bars and self._console.is_terminal:
            self._progress.stop()

    def _show(self, task: int, *, is_due: bool) -> None:
        """Updates a bar's text, and prints it as a line if one is due and there is no terminal."""
        bar, status = self._bars[task], [self._losses[task]] if task in self._losses else []
        if seconds := bar.time_remaining:
            status.append(f"{datetime.timedelta(seconds=seconds)} left")
        self._progress.update(bar.id, status=", ".join(status))
        if is_due and not self._console.is_terminal:
            count = f"{bar.description}: {self._unit}{bar.completed} of {bar.total}"
            self._console.out(", ".join([count, *status]), highlight=False)
            self._printed_at = self._console.get_time()


@contextlib.contextmanager
def training_bars(
    heading: str = "", label: str = "Task {}", unit: str = "step "
) -> Iterator[TrainingBars]:
    """Yields the bars of one run, which are drawn on stderr."""
    console = Console(stderr=True)
    if heading:
        console.print(heading, markup=False, highlight=False)
    with contextlib.closing(TrainingBars(console, label, unit)) as bars:
        yield bars


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that draws one bar, given the work done and the work in all."""
    with training_bars(label=label, unit="") as advance:
        yield functools.partial(advance, 0)


def show_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Prints a table whose first row is the header. Cells are never read as markup."""
    first, *others = rows[0]
    columns = [Column(first, overflow="fold"), *(Column(name, justify="right") for name in others)]
    table = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for row in rows[1:]:
        table.add_row(*(cell.encode(errors="backslashreplace").decode() for cell in row))
    Console(markup=False, highlight=False, emoji=False).print(table)


def show_results(results: dict[str, Any]) -> None:
    """Prints a run's tables, and why any detector was left out."""
    show_table("After each task", step_table(results))
    if results["average"]["ood"]:
        show_table("Known against the next task, averaged", detector_table(results))
    for sentence in explain_left_out(results):
        print(sentence)
    if results["config"].get(TRUE_LABELS):
        print(UPPER_BOUND)
