"""The review page's work on the last discovery, in the learner's folder."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from json import dumps
from pathlib import Path
from typing import Any, NamedTuple

from ucl_fast.learner.edits import accept as accepting
from ucl_fast.learner.novelty.discover import Discovery
from ucl_fast.learner.persistence import storage
from ucl_fast.learner.persistence.discovery_storage import load_discovery
from ucl_fast.learner.state.history import Timeline
from ucl_fast.store.files import Bundle, check_seal, locked, read_json, sealed, write_whole
from ucl_fast.workspace.places import REMOVED, Kept, Place

FILE = "review.json"
_FORMAT = 2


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
    change: str
    """Its id in the learner's history."""
    table: dict[str, int | str]
    kept: Kept | None = None
    """What the draft had kept before it."""


@dataclass
class Draft:
    token: str
    """The discovery's."""
    steps: list[Step] = field(default_factory=list)
    undone: list[Step] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    table: dict[str, int | str] = field(default_factory=dict)
    """The edits of discovery.csv that have become steps, by row id."""
    kept: Kept | None = None
    """What the last Apply left to wait, or removed. The steps start from that."""
    replaced: list[str] = field(default_factory=list)
    """The ids of the changes that reviews of earlier discoveries made."""

    @property
    def has_work(self) -> bool:
        """Whether it says more than discovery.csv does."""
        return not all(s.from_table for s in self.steps) or any(s.from_table for s in self.undone)

    def save(self, folder: Path) -> None:
        """The caller holds the folder's lock."""
        values = sealed(vars(self) | {"format": _FORMAT}, default=vars)
        write_whole(folder / FILE, dumps(values).encode(), like=folder / "learner.json")

    def follow(self, timeline: Timeline) -> bool:
        """Takes back the rounds that the learner lacks: undone, or never saved. True if any."""
        n_rounds = len(self.rounds)
        while self.rounds and not timeline.has(self.rounds[-1].change):
            last = self.rounds.pop()
            self.steps, self.table = [*last.steps, *self.steps], last.table | self.table
            self.kept = last.kept
        return len(self.rounds) < n_rounds

    def for_another(self, token: str) -> "Draft":
        """Returns an empty draft for another discovery."""
        return Draft(token, replaced=[*self.replaced, *(each.change for each in self.rounds)])


def read(folder: Path) -> Draft | None:
    """Returns the draft as it was saved, which may be behind the learner or of an old discovery."""
    if not (path := folder / FILE).exists():
        return None
    try:
        values = read_json(path, _FORMAT)
        check_seal(values, path)
    except ValueError as error:
        raise ValueError(f"{error}; delete it to begin the review anew") from None

    def steps(listed: list[dict[str, Any]]) -> list[Step]:
        return [Step(**step) for step in listed]

    def kept(listed: dict[str, Any] | None) -> Kept | None:
        if listed is None:
            return None
        return {key: (Place(**place), rows) for key, (place, rows) in listed.items()}

    with storage.trusting(path):
        values = _upgraded(values, folder) if values["format"] == 1 else values
        rounds = [
            Round(steps(each["steps"]), each["change"], each["table"], kept(each["kept"]))
            for each in values["rounds"]
        ]
        return Draft(
            values["token"],
            steps(values["steps"]),
            steps(values["undone"]),
            rounds,
            values["table"],
            kept(values["kept"]),
            values["replaced"],
        )


def _upgraded(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Format 1 gives a change by its text and its time, and keeps nothing across an Apply."""
    timeline = storage.read_timeline(folder)
    rounds = [
        each | {"change": timeline.id_of(*each["change"]), "kept": None}
        for each in values["rounds"]
    ]
    return values | {"rounds": rounds, "kept": None, "replaced": []}


def _current(folder: Path, token: str | None = None) -> Draft | None:
    """Returns the last discovery's draft, without the rounds that the learner lacks."""
    if (draft := read(folder)) is None or token not in (None, draft.token):
        return None
    draft.follow(storage.read_timeline(folder))
    return draft


def has_edits(folder: Path) -> bool:
    """Whether the review page has work on the last discovery that is not applied."""
    draft = _current(folder)
    if draft is None or not draft.has_work or not Bundle(folder, "discovery").exists():
        return False
    return load_discovery(folder).token == draft.token


def replaced_reviews(folder: Path) -> list[str]:
    """Returns the ids of the changes whose reviews can no longer return to the page."""
    return draft.replaced if (draft := read(folder)) else []


def removed_rows(folder: Path, found: Discovery) -> list[int]:
    """Returns the ids of the rows that an Apply has removed from this discovery."""
    draft = _current(folder, found.token)
    return draft.kept[REMOVED][1] if draft and draft.kept else []


class Left(NamedTuple):
    """The arguments of `Learner.accept` that learn the chosen proposals."""

    classes: Iterable[int] | None
    rows: dict[int, int | str]
    names: dict[int | str, str]


def left_to_accept(folder: Path, found: Discovery, classes: Iterable[int] | None) -> Left:
    """After an Apply, a proposal is learned only if it waits and is named, as the page has it."""
    draft = _current(folder, found.token)
    if draft is None or draft.kept is None:
        return Left(classes, {}, {})
    chosen = [] if classes is None else accepting.chosen_classes(found, classes)
    waiting = {place.label: (place, rows) for place, rows in draft.kept.values()}
    if settled := [label for label in chosen if label not in waiting]:
        raise ValueError(f"the review has settled the proposals {settled}; undo it to change that")
    rows: dict[int, int | str] = {row: label for label in chosen for row in waiting[label][1]}
    return Left([], rows, {c: waiting[c][0].name for c in chosen if waiting[c][0].name})


def discard_steps(folder: Path) -> None:
    """Discards the work that was never applied."""
    with locked(folder):
        if draft := _current(folder):
            replace(draft, steps=[], undone=[], table={}).save(folder)


def discard(folder: Path) -> None:
    """Ends the review, as another discovery takes its place."""
    with locked(folder):
        try:
            left = (draft := _current(folder)) and draft.for_another("")
        except ValueError:  # a damaged draft goes too
            left = None
        undoable = {change.id for change in storage.read_timeline(folder).changes}
        if left and (replaced := [change for change in left.replaced if change in undoable]):
            replace(left, replaced=replaced).save(folder)
        else:
            (folder / FILE).unlink(missing_ok=True)
