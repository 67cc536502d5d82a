"""The review page's steps that are not applied yet, in the learner's folder."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from json import dumps
from pathlib import Path
from typing import Any

from ucl_fast.learner import storage
from ucl_fast.learner.discovery_storage import load_discovery
from ucl_fast.learner.history import Change
from ucl_fast.learner.learner import Learner
from ucl_fast.store.files import check_seal, locked, read_json, sealed, write_whole

FILE = "review.json"
_FORMAT = 1


@dataclass
class Step:
    what: str
    edits: list[list[Any]]
    """For `Board.edit`."""
    from_table: bool = False


@dataclass
class Round:
    """Steps that were applied. They are kept, so that they return if the change is undone."""

    steps: list[Step]
    change: list[str]
    """Its `what` and `time` in the learner's history."""
    table: dict[str, int | str]
    is_saved: bool = False
    """False until the learner's save is known to have ended."""


@dataclass
class Draft:
    token: str
    """The discovery's."""
    steps: list[Step] = field(default_factory=list)
    undone: list[Step] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    table: dict[str, int | str] = field(default_factory=dict)
    """The edits of discovery.csv that have become steps, by row id."""

    @property
    def has_work(self) -> bool:
        """Whether it says more than discovery.csv does."""
        return not all(s.from_table for s in self.steps) or any(s.from_table for s in self.undone)

    def save(self, folder: Path) -> None:
        """The caller holds the folder's lock."""
        plain = {"steps": [*map(vars, self.steps)], "undone": [*map(vars, self.undone)]}
        values = vars(self) | plain | {"rounds": [*map(asdict, self.rounds)], "format": _FORMAT}
        write_whole(folder / FILE, dumps(sealed(values)).encode())

    def follow(self, history: Sequence[Change]) -> bool:
        """Takes back the rounds that the learner lacks: undone, or never saved. True if any."""
        changes, n_rounds = [[change.what, change.time] for change in history], len(self.rounds)
        while self.rounds:
            last = self.rounds[-1]
            alike = sum(each.change == last.change for each in self.rounds)  # within one second
            has_aged_out = last.is_saved and changes and last.change[1] < changes[0][1]
            if changes.count(last.change) >= alike or has_aged_out:
                break
            self.steps, self.table = [*last.steps, *self.steps], last.table | self.table
            self.rounds.pop()
        return len(self.rounds) < n_rounds


def read(folder: Path) -> Draft | None:
    if not (path := folder / FILE).exists():
        return None
    try:
        values = read_json(path, _FORMAT)
        check_seal(values, path)
    except ValueError as error:
        raise ValueError(f"{error}; delete it to begin the review anew") from None

    def steps(listed: list[dict[str, Any]]) -> list[Step]:
        return [Step(**step) for step in listed]

    with storage.trusting(path):
        rounds = [Round(**r | {"steps": steps(r["steps"])}) for r in values["rounds"]]
        return Draft(
            values["token"], steps(values["steps"]), steps(values["undone"]),
            rounds, values["table"],
        )  # fmt: skip


def has_edits(folder: Path) -> bool:
    """Whether the review page has work on the last discovery that is not applied."""
    if (draft := read(folder)) is None:
        return False
    if draft.rounds and not draft.rounds[-1].is_saved:
        draft.follow(Learner.load(folder, device="cpu").history)
    try:
        return draft.has_work and load_discovery(folder).token == draft.token
    except FileNotFoundError:
        return False


def discard(folder: Path) -> None:
    with locked(folder):
        (folder / FILE).unlink(missing_ok=True)
