"""From what a person asks for on the page to a step of the draft, or to a reason why not."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ucl_fast.data.label_text import folded
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.review.draft_view import Board, images
from ucl_fast.workspace.draft import Step
from ucl_fast.workspace.places import GROUPS, JUNKED, REMOVED, Place

Splitter: TypeAlias = Callable[[list[int], int], list[list[int]]]
_LONGEST_NAME = 200
_MOST_PARTS = 20
_VERDICTS = {
    "learn": "Learn {}",
    "later": "Leave {} for later",
    "reject": "Reject {}",
    "junk": "Mark {} as junk",
}


def step_for(board: Board, asked: Mapping[str, Any], splitter: Splitter) -> Step:
    """`asked` has an `action` on a `place`: on its `rows`, or with none on all of it."""
    action, key = asked.get("action"), asked.get("place")
    place = _place(board, key)
    key = str(key)
    if action in ("name", "verdict") and place.kind not in GROUPS:
        raise ValueError(f"{place.shown} is not a group")
    if action == "name":
        name = _name(board, asked.get("name"), key)
        fields = {"name": name} | ({"verdict": "learn"} if name else {})
        what = f"Name {place.title} {name}" if name else f"Take the name from {place.shown}"
        return Step(what, [["set", key, fields]])
    if action == "verdict":
        verdict = str(asked.get("verdict"))
        if verdict not in _VERDICTS:
            raise ValueError(f"verdict is {verdict!r}; expected one of {', '.join(_VERDICTS)}")
        if verdict == "reject" and place.kind != "proposal":
            raise ValueError("only a proposal can be rejected; remove the images, or junk them")
        return Step(_VERDICTS[verdict].format(place.shown), [["set", key, {"verdict": verdict}]])
    rows = _rows(board, key, asked.get("rows"))
    these = images(len(rows)) if len(rows) < board.count(key) else f"all of {place.shown}"
    if action == "move":
        to = _place(board, asked.get("to"))
        if to.kind not in (*GROUPS, "known", REMOVED, JUNKED) or asked["to"] == key:
            raise ValueError(f"images cannot be moved from {place.shown} to {to.shown}")
        bins = {REMOVED: f"Remove {these}", JUNKED: f"Mark {these} as junk"}
        edits: list[list[Any]] = [["move", asked["to"], rows]]
        if place.name and to.kind in GROUPS and not to.name and len(rows) == board.count(key):
            carried = {"name": place.name, "verdict": place.verdict}
            edits += [["set", asked["to"], carried], ["set", key, {"name": ""}]]
        return Step(bins.get(to.kind, f"Move {these} to {to.shown}"), edits)
    if action == "put back":
        if not (rows := [row for row in rows if row in board.moved]):
            raise ValueError("none of these images was moved")
        return Step(f"Put back {images(len(rows))}", [["move", None, rows]])
    if action == "group":
        name = _name(board, asked.get("name", ""), None)
        edits = _new_groups(board, place, [(name, rows)])
        return Step(f"Move {these} to {name or edits[0][2]['title']}", edits)
    if action == "split":
        count = asked.get("parts")
        if type(count) is not int or not 2 <= count <= min(_MOST_PARTS, len(rows)):
            raise ValueError(
                f"{images(len(rows))} cannot be split in {count!r}; expected 2 to {_MOST_PARTS} "
                "parts, and no more parts than images"
            )
        parts = sorted(filter(None, splitter(rows, count)), key=len, reverse=True)
        if len(parts) < 2:
            raise ValueError("these images are too much alike to be split")
        edits = _new_groups(board, place, [("", part) for part in parts[1:]])
        return Step(f"Split {place.shown} in {len(parts)}", edits)
    raise ValueError(f"there is no action {action!r}")


def table_step(board: Board, changed: Mapping[int, int | str | None]) -> Step:
    """For edits to discovery.csv: each row's new label, or None where an edit was taken out."""
    keys: dict[int | str | None, str | None] = {None: None, -1: REMOVED, JUNK: JUNKED}
    for key, place in board.places.items():
        if place.kind in ("proposal", "known"):
            keys[place.label] = key
    keys |= {place.name: key for key, place in board.groups().items() if place.name}
    keys |= {name: f"known-{label}" for label, name in board.homes.names.items()}
    by_label: dict[int | str | None, list[int]] = {}
    for row, label in changed.items():
        by_label.setdefault(label, []).append(row)
    if unknown := [label for label in by_label if label not in keys and not isinstance(label, str)]:
        raise ValueError(f"discovery.csv has the class {unknown[0]}, which does not exist")
    named = [(str(label), rows) for label, rows in by_label.items() if label not in keys]
    edits = [["move", keys[label], rows] for label, rows in by_label.items() if label in keys]
    edits += _new_groups(board, None, named)
    return Step(f"Take the edits to {images(len(changed))} from discovery.csv", edits, True)


def _new_groups(
    board: Board, source: Place | None, parts: Sequence[tuple[str, list[int]]]
) -> list[list[Any]]:
    edits: list[list[Any]] = []
    first = 1 + sum(place.kind == "made" for place in board.places.values())
    for number, (name, rows) in enumerate(parts, first):
        near = (source or board.places[board.homes.of[rows[0]]]).near
        verdict = "later" if source and source.verdict == "later" and not name else "learn"
        key = f"made-{secrets.token_hex(4)}"
        fields = {"title": f"Group {number}", "name": name, "verdict": verdict, "near": near}
        edits += [["make", key, fields], ["move", key, rows]]
    return edits


def _place(board: Board, key: object) -> Place:
    if not isinstance(key, str) or key not in board.places:
        raise ValueError(f"there is no group or class {key!r}")
    return board.places[key]


def _rows(board: Board, key: str, given: object) -> list[int]:
    rows = board.rows(key)
    if given is not None:
        if not isinstance(given, list) or not all(isinstance(row, str) for row in given):
            raise ValueError("rows is not a list of ids as text")
        wanted = {int(row) if row.isdecimal() else row for row in given}
        rows = [row for row in rows if row in wanted]
        if len(rows) < len(wanted):
            raise ValueError(f"some of those images are not in {board.places[key].shown}")
    if not rows:
        raise ValueError("no image was given")
    return rows


def _name(board: Board, given: object, owner: str | None) -> str:
    if not isinstance(given, str):
        raise ValueError(f"name is {given!r}; expected text")
    name = given.strip()
    if len(name) > _LONGEST_NAME:
        raise ValueError(f"the name has {len(name)} characters; expected at most {_LONGEST_NAME}")
    if any(c < " " or "\ud800" <= c <= "\udfff" for c in name):
        raise ValueError("the name has a control character or half a character")
    if name and folded(name) in map(folded, board.homes.names.values()):
        raise ValueError(f"{name} is a known class; move the images to it, or choose another name")
    if name and any(
        p.name and folded(p.name) == folded(name) and key != owner
        for key, p in board.groups().items()
    ):
        raise ValueError(f"another group is called {name}; merge the two, or choose another name")
    return name
