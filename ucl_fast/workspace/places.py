"""Where each row of a discovery and of its learner stands before a person has moved any."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.edits.accept import without_removed
from ucl_fast.learner.labels.spelling import class_name
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discover import Discovery, gone_rows
from ucl_fast.workspace.listings import confidences

OUTLIERS, REMOVED, JUNKED = "outliers", "removed", "junk"
GROUPS = ("proposal", "made", "watch")
_HELD = ("exemplar", "learned", "held out", "copy")


@dataclass(frozen=True)
class Place:
    """A list of rows that the page shows. Its key is its kind, and for most kinds "-" and an id.

    The kinds: a "proposal", a group that a person "made", one on the "watch" list, a "known"
    class's learned rows, the batch's rows that were "seen" as that class, and the three bins.
    """

    kind: str
    title: str
    label: int | None = None
    """A proposal's or a known class's id."""
    name: str = ""
    """What a person called a group."""
    verdict: str = ""
    """For a group: "learn", "later", "reject" or "junk"."""
    near: int | None = None
    """The nearest known class."""
    reason: str = ""
    drift: str = ""
    confidence: float | None = None
    """A proposal's, as it was proposed."""

    @property
    def shown(self) -> str:
        return self.name or self.title


Kept: TypeAlias = dict[str, tuple[Place, list[int]]]
"""By its key, each place that outlasts an Apply, with its rows."""


class Homes:
    def __init__(
        self, learner: Learner, found: Discovery, drift: Mapping[int, str], kept: Kept | None = None
    ) -> None:
        self.places: dict[str, Place] = {}
        self.rows: dict[str, list[int]] = {}
        self.of: dict[int, str] = {}
        """Each row's place."""
        self.names = learner.names
        catalogue, records = snapshot_of(learner).begun.catalogue, learner.records()
        answer = dict(zip(catalogue.learned, catalogue.answers, strict=True))
        with_file = records[records["file"].notna()]
        self.files: dict[int, str] = dict(
            zip(with_file["row"].tolist(), with_file["file"].tolist(), strict=True)
        ) | dict(found.paths)
        groups = [*found.groups.values(), *found.watch]
        batch, labels = np.asarray(found.rows), np.asarray(found.labels)
        ours = list(dict.fromkeys([*batch.tolist(), *(row for g in groups for row in g.rows)]))
        now = snapshot_of(learner)
        self._gone = {*gone_rows(without_removed(now, found), now.begun).tolist()}
        self.known = {*ours, *records["row"].tolist()}
        """The rows whose images may be served."""

        # A row's first place is its home: what the learner holds comes before what was found.
        classes = sorted({*answer.values()}, key=lambda c: class_name(self.names, c).casefold())
        for label in classes:
            title = self.names.get(label) or f"Class {label}"
            self._add(f"known-{label}", Place("known", title, label), ())
        for status in _HELD:
            for label, rows in records[records["status"] == status].groupby("label")["row"]:
                if label in answer:
                    self._put(f"known-{answer[label]}", rows.tolist())
        bins = (REMOVED, "Removed", "rejected"), (JUNKED, "Junk", "junk")
        for key, title, status in bins:
            rows = records["row"][(records["status"] == status) & records["row"].isin(ours)]
            self._add(key, Place(key, title), rows.tolist())
        for key, (place, rows) in _groups(found, drift, answer).items():
            self._add(key, place, rows if kept is None else ())  # or else an Apply has placed them
        for key, (place, rows) in (kept or {}).items():
            if place.label not in answer:
                self.places[key] = place
                self.rows.setdefault(key, [])
                self._put(key, (row for row in rows if row in self.known))
        order = np.argsort(-np.asarray(found.scores), kind="stable")
        batch, labels = batch[order], labels[order]
        for label in classes:
            place = Place("seen", self.places[f"known-{label}"].title, label, near=label)
            parts = [p for p, to in answer.items() if to == label and p not in found.groups]
            self._add(f"seen-{label}", place, batch[np.isin(labels, parts)].tolist())
        self._add(OUTLIERS, Place(OUTLIERS, "Outliers"), [*batch.tolist(), *ours])

    def _add(self, key: str, place: Place, rows: Iterable[int]) -> None:
        self.places[key], self.rows[key] = place, []
        self._put(key, rows)

    def _put(self, key: str, rows: Iterable[int]) -> None:
        for row in rows:
            if row not in self.of and row not in self._gone:
                self.of[row] = key
                self.rows[key].append(row)


def _groups(found: Discovery, drift: Mapping[int, str], answer: Mapping[int, int]) -> Kept:
    """Returns the proposals that are no class yet, and the watched groups, as they were found."""
    groups, sure = {}, confidences(found)
    for label in found.new_classes:
        if label not in answer:
            place = Place(
                "proposal",
                f"Proposal {label}",
                label,
                verdict="learn",
                near=answer.get(found.groups[label].nearest_known),
                drift=drift.get(label, ""),
                confidence=sure.get(label),
            )
            groups[f"proposal-{label}"] = place, found.groups[label].rows
    for number, group in enumerate(found.watch, 1):
        near = answer.get(group.nearest_known)
        place = Place("watch", f"Watched {number}", verdict="later", near=near, reason=group.reason)
        groups[f"watch-{number}"] = place, group.rows
    return groups
