"""What Apply does. The dialog lists a plan's lines, and the learner is given those very lines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ucl_fast.data.label_text import folded
from ucl_fast.learner.labels.spelling import Label
from ucl_fast.learner.state.ledger import JUNK, POOL, REJECTED
from ucl_fast.review.draft_view import Board, images
from ucl_fast.workspace.places import JUNKED, REMOVED, Kept, Place


class Line(NamedTuple):
    """One sentence of the dialog, with the rows that it changes and what they become."""

    key: str
    text: str
    rows: Sequence[int] = ()
    label: Label = POOL
    """A known or proposed id, a new class's name, POOL, JUNK or REJECTED."""


@dataclass
class Plan:
    lines: list[Line] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    """Of the proposals that are learned."""
    kept: Kept = field(default_factory=dict)
    """What the page goes on showing afterwards: the groups that wait, and the removed rows."""
    problems: list[tuple[str, str]] = field(default_factory=list)
    """What keeps it from being applied: a place's key, and a sentence."""

    @property
    def labels(self) -> dict[int, Label]:
        return {row: line.label for line in self.lines for row in line.rows}


def plan_of(board: Board) -> Plan:
    plan = Plan()
    taken = {folded(name): "a known class" for name in board.homes.names.values()}
    for key, place in board.groups().items():
        rows = board.rows(key)
        if place.verdict == "learn":
            _learn(plan, key, place, rows, taken)
        elif place.verdict == "later":
            _let_wait(plan, board, key)
        else:
            verb, label = ("Reject", REJECTED) if place.verdict == "reject" else ("Junk", JUNK)
            plan.lines.append(Line(key, f"{verb} {place.shown}, {images(len(rows))}", rows, label))
    _remove(plan, board)
    if rows := board.newcomers(JUNKED):
        plan.lines.append(Line(JUNKED, f"Mark {images(len(rows))} as junk", rows, JUNK))
    _change_known_classes(plan, board)
    return plan


def _learn(plan: Plan, key: str, place: Place, rows: list[int], taken: dict[str, str]) -> None:
    if place.name and folded(place.name) in taken:
        plan.problems.append((key, f"{place.name} is the name of {taken[folded(place.name)]}"))
    elif place.name:
        taken[folded(place.name)] = "another group too"
    elif place.label is None:
        plan.problems.append((key, f"{place.title} needs a name to be learned"))
    if place.name and place.label is not None:
        plan.names[place.label] = place.name
    label = place.name if place.label is None else place.label
    plan.lines.append(Line(key, f"Learn {place.shown} from {images(len(rows))}", rows, label))


def _let_wait(plan: Plan, board: Board, key: str) -> None:
    place, rows = board.places[key], board.rows(key)
    plan.kept[key] = place, rows
    if (place, rows) != (board.homes.places.get(key), board.homes.rows.get(key)):
        text = f"Leave {place.shown} for later, {images(len(rows))}"
        plan.lines.append(Line(key, text, board.newcomers(key), POOL))


def _remove(plan: Plan, board: Board) -> None:
    """Rows that are most of their proposal are rejected, or it would be proposed again."""
    homes, rows = board.homes, board.newcomers(REMOVED)
    plan.kept[REMOVED] = board.places[REMOVED], board.rows(REMOVED)
    for key, count in Counter(homes.of[row] for row in rows).items():
        if homes.places[key].kind == "proposal" and 2 * count > len(homes.rows[key]):
            text = f"Reject the {images(count)} removed from {homes.places[key].title}, most of it"
            own = [row for row in rows if homes.of[row] == key]
            plan.lines.append(Line(REMOVED, text, own, REJECTED))
            rows = [row for row in rows if homes.of[row] != key]
    if rows:
        plan.lines.append(Line(REMOVED, f"Remove {images(len(rows))} to the pool", rows, POOL))


def _change_known_classes(plan: Plan, board: Board) -> None:
    known = {key: place for key, place in board.places.items() if place.kind == "known"}
    for key, place in known.items():
        assert place.label is not None
        if rows := board.newcomers(key):
            text = f"Add {images(len(rows))} to {place.title}"
            plan.lines.append(Line(key, text, rows, place.label))
        elif not board.count(key):
            plan.lines.append(Line(key, f"Drop the class {place.title}, since no image is left"))
    is_any_learned = any(place.verdict == "learn" for place in board.groups().values())
    if known and not is_any_learned and not any(board.count(key) for key in known):
        plan.problems.append((next(iter(known)), "No class would be left"))
