"""Shows progress bars and tables in the terminal."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn
from rich.table import Column, Table

from ucl_fast.experiment.run_folder import TRUE_LABELS
from ucl_fast.experiment.tables import UPPER_BOUND, detector_table, explain_left_out, step_table


@contextlib.contextmanager
def training_bars(
    heading: str = "", label: str = "Task {}", unit: str = "step "
) -> Iterator[Callable[[int, int, int], None]]:
    """Yields a progress function for `run`, which draws a bar for each task.

    If stderr is no terminal, it prints a line at each quarter of a task.
    """
    console = Console(stderr=True)
    if heading:
        console.print(heading, markup=False, highlight=False)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    progress = Progress(*columns, console=console)
    bars: dict[int, TaskID] = {}
    quarters: dict[int, int] = {}

    def advance(task: int, done: int, total: int) -> None:
        if not console.is_terminal:
            if 4 * done // total > quarters.get(task, 0):
                quarters[task] = 4 * done // total
                console.print(f"{label.format(task)}: {unit}{done} of {total}")
            return
        if task not in bars:
            progress.start()
            bars[task] = progress.add_task(label.format(task), total=total)
        progress.update(bars[task], completed=done)

    try:
        yield advance
    finally:
        if bars:
            progress.stop()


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
