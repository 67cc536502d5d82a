"""Defines the callback through which a long job reports its progress."""

from collections.abc import Callable
from typing import TypeAlias

# A progress callback is called with the work done and the work in all.
Progress: TypeAlias = Callable[[int, int], None]


def stage_progress(progress: Progress | None, start: float, end: float) -> Progress:
    """Returns the callback for a stage that runs from `start` to `end` of a job, as shares of 1.

    It reports to `progress` in thousandths of the whole job.
    """

    def report(done: int, total: int) -> None:
        if progress:
            progress(int(1000 * (start + (end - start) * done / total)), 1000)

    return report
