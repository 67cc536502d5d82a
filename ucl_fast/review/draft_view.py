"""Works out which rows are in which bucket after a draft's steps."""

import copy
from collections.abc import Iterable
from dataclasses import replace

from ucl_fast.review.initial_groups import InitialGroups
from ucl_fast.workspace.buckets import Bucket
from ucl_fast.workspace.draft import Step


def format_images(count: int) -> str:
    """Returns a phrase such as "1 image" or "2,000 images"."""
    return "1 image" if count == 1 else f"{count:,} images"


class DraftView:
    """Shows the buckets as they are after some steps. It does not change once it is built.

    Attributes:
        initial: The buckets before the first step.
        buckets: Each bucket, by its key.
        moved: The key of the bucket of each row that is not in its initial one.
        skipped_steps: The descriptions of the steps that name a row or a class which the learner
            no longer has.
    """

    def __init__(self, initial: InitialGroups, steps: Iterable[Step] = ()) -> None:
        self.initial = initial
        self.buckets = dict(initial.buckets)
        self.moved: dict[int, str] = {}
        self.skipped_steps: list[str] = []
        # The lists in these two are replaced and never changed, so views can share them.
        self._unmoved = dict(initial.rows)
        self._moved_in: dict[str, list[int]] = {}
        for step in steps:
            self._apply(step)

    def with_step(self, step: Step) -> "DraftView":
        """Returns a new view with one more step."""
        view = copy.copy(self)
        view.buckets, view.moved = self.buckets.copy(), self.moved.copy()
        view.skipped_steps = self.skipped_steps.copy()
        view._unmoved, view._moved_in = self._unmoved.copy(), self._moved_in.copy()
        view._apply(step)
        return view

    @property
    def groups(self) -> dict[str, Bucket]:
        """Returns the groups that have any rows, by key."""
        return {key: b for key, b in self.buckets.items() if b.is_group and self.count_rows(key)}

    def list_rows(self, key: str) -> list[int]:
        """Returns a bucket's rows. Those moved in come last in a group, and first elsewhere."""
        unmoved, moved_in = self._unmoved.get(key, []), self.list_moved_in(key)
        return unmoved + moved_in if self.buckets[key].is_group else moved_in + unmoved

    def list_moved_in(self, key: str) -> list[int]:
        """Returns the rows that were moved to this bucket from another."""
        return self._moved_in.get(key, [])

    def count_rows(self, key: str) -> int:
        return len(self._unmoved.get(key, ())) + len(self.list_moved_in(key))

    def _apply(self, step: Step) -> None:
        if not self._fits(step):
            self.skipped_steps.append(step.what)
            return
        for verb, key, value in step.edits:
            if verb == "move":
                self._move(value, key)
            elif key is not None:
                old = Bucket("made", "") if verb == "make" else self.buckets[key]
                self.buckets[key] = replace(old, **value)

    def _fits(self, step: Step) -> bool:
        """Returns whether all the buckets and rows that the step names exist."""
        keys = {*self.buckets, *(key for verb, key, _ in step.edits if verb == "make"), None}
        has_row = self.initial.key_of.__contains__
        return all(
            key in keys and (verb != "move" or all(map(has_row, value)))
            for verb, key, value in step.edits
        )

    def _move(self, rows: list[int], key: str | None) -> None:
        """Moves rows to a bucket, or with no `key` back to their initial ones."""
        initial_key, moved = self.initial.key_of, self.moved
        sources = {moved.pop(row, None) for row in rows}  # None stands for the initial buckets
        for source in filter(None, sources):
            self._moved_in[source] = [*filter(moved.__contains__, self._moved_in[source])]
        arrivals = []
        if key is not None:
            arrivals = [row for row in rows if initial_key[row] != key]
            moved |= dict.fromkeys(arrivals, key)
            self._moved_in[key] = self.list_moved_in(key) + arrivals
        # The initial buckets change only if a row has left one, or has come back to one.
        if None in sources or len(arrivals) < len(rows):
            for first in {initial_key[row] for row in rows}:
                self._unmoved[first] = [row for row in self.initial.rows[first] if row not in moved]
