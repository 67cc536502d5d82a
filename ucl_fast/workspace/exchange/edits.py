"""Gathers what a person changed in a table, in sorted folders or in a tool."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ucl_fast.data.base import shorten_list
from ucl_fast.learner.labels.spelling import Label
from ucl_fast.workspace.entries import Entry

_MAX_PROBLEMS_SHOWN = 5


def check_missing_policy(missing: str | None) -> None:
    """Raises `ValueError` unless `missing` is a known policy for deleted rows."""
    if missing not in (None, "keep", "leave-out"):
        raise ValueError(f"missing is {missing!r}; expected 'keep' or 'leave-out'")


@dataclass
class Edits:
    """Holds the changes to a list of entries, by each entry's index in that list."""

    origin: Path
    entries: Sequence[Entry]
    labels: dict[int, Label] = field(default_factory=dict)
    """These entries were given another label."""
    locations: dict[int, str] = field(default_factory=dict)
    """This gives the line, file or task of each entry that was not deleted."""
    proposal_names: dict[Label, Label] = field(default_factory=dict)
    """This maps each named proposal to its name, or to the known class that has that name."""
    problems: list[str] = field(default_factory=list)
    remedy: str = "put them back"
    """This tells a person what to do about entries that are missing."""

    @contextlib.contextmanager
    def collecting_problems(self, location: str) -> Iterator[None]:
        """Keeps the block's `ValueError` for `raise_problems`, which reports several at once."""
        try:
            yield
        except ValueError as error:
            self.problems.append(f"{location}: {error}")

    def raise_problems(self) -> None:
        """Raises a `ValueError` that lists the first few problems, if there are any."""
        if self.problems:
            shown = self.problems[:_MAX_PROBLEMS_SHOWN]
            n_more = len(self.problems) - len(shown)
            more = f"; and {n_more} more" if n_more else ""
            raise ValueError(f"{self.origin}, {'; '.join(shown)}{more}")

    def find_missing(self) -> list[Entry]:
        """Returns the entries that were deleted, or never annotated."""
        return [entry for index, entry in enumerate(self.entries) if index not in self.locations]

    def to_corrections(self, proposed: Collection[int], missing: str | None) -> dict[int, Label]:
        """Returns a discovery's new labels by row id.

        A missing image matters only if it is in one of the `proposed` classes, since no other would
        be learned. It may mean "this is wrong" or "I filtered the list", so `missing` must say.

        Raises:
            ValueError: If one image has two labels, or images are missing and `missing` is None.
        """
        first_index: dict[int, int] = {}
        for index, label in self.labels.items():
            other = first_index.setdefault(_row_id(self.entries[index]), index)
            if self.labels[other] != label:
                self.problems.append(
                    f"{self.locations[index]}: it is the same image as {self.locations[other]}, "
                    "and has another class"
                )
        self.raise_problems()
        present = {self.entries[index].row for index in self.locations}
        gone = [e for e in self.find_missing() if e.label in proposed and e.row not in present]
        if gone and missing is None:
            raise ValueError(
                f"{self.origin} lacks {len(gone)} of the proposed classes' images "
                f"({shorten_list([entry.file for entry in gone], 3)}); {self.remedy}, or accept "
                "with --missing leave-out to learn the classes without them, or --missing keep to "
                "learn them as proposed"
            )
        left_out: dict[int, Label] = {_row_id(e): -1 for e in gone if missing == "leave-out"}
        return left_out | {row: self.labels[index] for row, index in first_index.items()}


def _row_id(entry: Entry) -> int:
    assert entry.row is not None  # every entry of a discovery has one
    return entry.row
