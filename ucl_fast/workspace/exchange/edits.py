"""What a person changed in a table, in sorted folders or in a tool, gathered as corrections."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ucl_fast.data.base import some
from ucl_fast.learner.labels.spelling import Label
from ucl_fast.workspace.listings import Entry

MISSING = ("keep", "leave-out")


@dataclass
class Edits:
    """Entries are given by their place in `entries`."""

    origin: Path
    entries: Sequence[Entry]
    labels: dict[int, Label] = field(default_factory=dict)
    """The entries that were given another label."""
    where: dict[int, str] = field(default_factory=dict)
    """The line or the file of each entry that is still there."""
    names: dict[Label, Label] = field(default_factory=dict)
    """For each proposal that was given a name: that name, or the known class that has it."""
    problems: list[str] = field(default_factory=list)
    remedy: str = "put them back"
    """What a person can do about entries that are missing."""

    @contextlib.contextmanager
    def noting_problems(self, where: str) -> Iterator[None]:
        """Keeps the block's ValueError for `check`, so that a person sees several at once."""
        try:
            yield
        except ValueError as error:
            self.problems.append(f"{where}: {error}")

    def check(self) -> None:
        if self.problems:
            more = f"; and {len(self.problems) - 5} more" * (len(self.problems) > 5)
            raise ValueError(f"{self.origin}, {'; '.join(self.problems[:5])}{more}")

    def missing(self) -> list[Entry]:
        return [entry for place, entry in enumerate(self.entries) if place not in self.where]

    def corrections(self, proposed: Collection[int], missing: str | None) -> dict[int, Label]:
        """By row id. Only a proposal's images are learned, so only those matter if missing."""
        first: dict[int, int] = {}
        for place, label in self.labels.items():
            other = first.setdefault(self._row(self.entries[place]), place)
            if self.labels[other] != label:
                self.problems.append(
                    f"{self.where[place]}: it is the same image as {self.where[other]}, and has "
                    "another class"
                )
        self.check()
        present = {self.entries[place].row for place in self.where}
        gone = [e for e in self.missing() if e.label in proposed and e.row not in present]
        if gone and missing is None:
            raise ValueError(
                f"{self.origin} lacks {len(gone)} of the proposed classes' images "
                f"({some([entry.file for entry in gone], 3)}); {self.remedy}, or accept with "
                "--missing leave-out to learn the classes without them, or --missing keep to "
                "learn them as proposed"
            )
        left_out: dict[int, Label] = {self._row(e): -1 for e in gone if missing == "leave-out"}
        return left_out | {row: self.labels[place] for row, place in first.items()}

    @staticmethod
    def _row(entry: Entry) -> int:
        assert entry.row is not None  # as in every discovery
        return entry.row
