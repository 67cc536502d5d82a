"""The places after a draft's steps."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ucl_fast.workspace.draft import Step
from ucl_fast.workspace.places import GROUPS, Homes, Place


def images(count: int) -> str:
    return f"{count:,} image" + "s" * (count != 1)


class Board:
    """Its lists are replaced and never changed, so a step copies only those that it touches."""

    def __init__(self, homes: Homes, steps: Iterable[Step] = ()) -> None:
        self.homes, self.places = homes, dict(homes.places)
        self.moved: dict[int, str] = {}
        """The place of each row that is not at home."""
        self.misfits: list[str] = []
        """The steps that are left out, since the learner has changed under them."""
        self._at_home, self._newcomers = dict(homes.rows), dict[str, list[int]]()
        for step in steps:
            self._take(step)

    def after(self, step: Step) -> "Board":
        """Returns a new board with one more step."""
        board = copy.copy(self)
        vars(board).update({k: copy.copy(v) for k, v in vars(self).items() if k != "homes"})
        board._take(step)
        return board

    def _take(self, step: Step) -> None:
        keys = {*self.places, *(key for verb, key, _ in step.edits if verb == "make"), None}
        if not all(
            key in keys and (verb != "move" or self.homes.of.keys() >= {*value})
            for verb, key, value in step.edits
        ):
            self.misfits.append(step.what)
            return
        for edit in step.edits:
            self.edit(*edit)

    def edit(self, verb: str, key: str | None, value: Any) -> None:
        """Will "make" a group or "set" its fields, or "move" rows to it; to None is home."""
        if verb == "move":
            self._move(value, key)
        elif key is not None:
            old = Place("made", "") if verb == "make" else self.places[key]
            self.places[key] = replace(old, **value)

    def _move(self, rows: list[int], key: str | None) -> None:
        home_of, moving = self.homes.of, {*rows}
        for left in {self.moved.pop(row) for row in moving & self.moved.keys()}:
            self._newcomers[left] = [row for row in self._newcomers[left] if row not in moving]
        if key is not None:
            away = [row for row in rows if home_of[row] != key]
            self.moved |= dict.fromkeys(away, key)
            self._newcomers[key] = self.newcomers(key) + away
        for home in {home_of[row] for row in rows}:
            self._at_home[home] = [row for row in self.homes.rows[home] if row not in self.moved]

    def newcomers(self, key: str) -> list[int]:
        """Returns the rows that were moved to this place."""
        return self._newcomers.get(key, [])

    def count(self, key: str) -> int:
        return len(self._at_home.get(key, ())) + len(self.newcomers(key))

    def rows(self, key: str) -> list[int]:
        """A group has its newcomers last. Elsewhere they come first, where they can be seen."""
        own, new = self._at_home.get(key, []), self.newcomers(key)
        return own + new if self.places[key].kind in GROUPS else new + own

    def groups(self) -> dict[str, Place]:
        """Those that have rows."""
        return {k: p for k, p in self.places.items() if p.kind in GROUPS and self.count(k)}
