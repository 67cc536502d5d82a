"""The last discovery's files in a learner's folder, and the edits that wait in its table."""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ucl_fast.data.base import Source, some
from ucl_fast.learner.access import settings_of, snapshot_of
from ucl_fast.learner.labels.spelling import Label, Spelling
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty import discover as discovering
from ucl_fast.learner.novelty.discover import Discovery
from ucl_fast.learner.persistence import discovery_storage
from ucl_fast.learner.persistence.storage import read_timeline
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.store.files import Bundle, digest, read_file, read_json, staged, write_whole
from ucl_fast.workspace import listings
from ucl_fast.workspace.exchange.annotations import Annotations
from ucl_fast.workspace.exchange.tables import read_table
from ucl_fast.workspace.reports.contact_sheets import write_contact_sheets
from ucl_fast.workspace.reports.spreadsheets import write_csv

_FORMAT = 2


@dataclass
class Corrections:
    """By row id."""

    table: dict[int, Label] = field(default_factory=dict)
    folders: dict[int, Label] = field(default_factory=dict)
    """Those from sorted folders or from a tool's export."""
    missing: str | None = None
    tag: str | None = None
    """That of the shared folder which they come from."""
    names: dict[Label, str] = field(default_factory=dict)
    """The proposals that keep their ids under the new names which their rows are corrected to."""

    def together(self) -> dict[int, Label]:
        return self.table | self.folders


class DiscoveryFiles:
    """Beside the discovery, its table and its page lie notes: the class names that the table was
    written with, the page's title, the drift marks, and the edits that each `accept` applied.

    An applied edit stays in the table, and must not overrule what was done to its image later.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._notes_path = folder, folder / "discovery.notes.json"
        self.page, self.table = folder / discovery_storage.PAGE, folder / "discovery.csv"

    def load(self) -> Discovery:
        return discovery_storage.load_discovery(self.folder)

    def write(
        self,
        found: Discovery,
        learner: Learner,
        source: Source | None,
        drift: Mapping[int, str],
        title: str,
    ) -> None:
        """Replaces the last discovery's files, and only once all the new ones are written."""
        bundle = Bundle(self.folder, "discovery")
        spelling = Spelling([*learner.classes, *found.new_classes], learner.names)
        with staged(self.folder, last=bundle.path.name) as stage:
            new = DiscoveryFiles(stage)
            packed = discovery_storage.packed_discovery(
                self.folder, found, snapshot_of(learner).begun, settings_of(learner)
            )
            Bundle(stage, "discovery").write(*packed)
            write_csv(new.table, listings.discovery_table(found, spelling, self.folder))
            new._save(
                found,
                names=[*learner.names.items()],
                drift=[*drift.items()],
                table=digest(read_file(new.table)),
                title=title,
            )
            write_contact_sheets(new.page, found, source, learner, title, drift)
        bundle.remove_unused()

    def drift(self) -> dict[int, str]:
        return dict(self._notes().get("drift", ()))

    def title(self) -> str:
        return str(self._notes().get("title", "New classes"))

    def is_changed(self) -> bool:
        """Whether the table differs at all from what was written, if only by a remark."""
        return self.table.exists() and digest(read_file(self.table)) != self._notes().get("table")

    def may_have_edits(self) -> bool:
        return self.is_changed() or bool(self._notes().get("applied"))

    def spare_path(self) -> Path:
        """For a copy of the table, which replaces no earlier copy."""
        names = (f"discovery.discarded{f'.{n}' * (n > 1)}.csv" for n in itertools.count(1))
        return next(path for name in names if not (path := self.folder / name).exists())

    def set_table_aside(self) -> None:
        write_whole(self.spare_path(), read_file(self.table))

    def waiting(
        self,
        found: Discovery,
        learner: Learner,
        shared: Annotations | None = None,
        missing: str | None = None,
    ) -> Corrections:
        """The edits that no `accept` has applied, or that `undo` took back."""
        applied, made = self._applied(found, learner)
        fresh, known = Corrections(missing=missing or applied.missing), {*learner.classes}
        then = dict(self._notes(found).get("names", learner.names)) | made

        def new(edits: Mapping[int, Label], old: Mapping[int, Label]) -> dict[int, Label]:
            return {row: label for row, label in edits.items() if old.get(row) != label}

        if self.table.exists() and self.may_have_edits():
            table = read_table(self.table, found, known, learner.names, then)
            put_back = {e.row: e.label for e in table.entries if e.row in applied.table}
            edits = put_back | table.corrections(found.new_classes, fresh.missing)
            fresh.table = new(edits, applied.table)
        if shared:
            read = shared.read(known | {*found.new_classes}, learner.names, made, is_current=True)
            fresh.tag = shared.manifest.tag
            earlier = self._rows_corrected_from(fresh.tag, found, learner)
            present = (read.entries[place] for place in read.where)
            put_back = {e.row: e.label for e in present if e.row in earlier}
            edits = put_back | read.corrections(found.new_classes, fresh.missing)
            fresh.folders = new(_with_names(edits, read.names), applied.folders)
            in_table = _with_names(fresh.table, read.names)
            differing = {row for row, to in fresh.folders.items() if in_table.get(row, to) != to}
            if files := [entry.file for entry in read.entries if entry.row in differing]:
                raise ValueError(
                    f"{self.table} and {shared.origin} give different classes to {some(files)}; "
                    "make them agree"
                )
            _name_proposals(fresh, read.names, found, learner, applied)
        return fresh

    def settled(self, found: Discovery, learner: Learner) -> dict[int, Label]:
        """The rows that applied edits left out, which a later `accept` must leave out too."""
        applied = self._applied(found, learner)[0].together()
        held = _held(learner, applied) if applied else {}
        return {row: -1 for row, label in held.items() if label == -1 == applied[row]}

    def note_applied(self, found: Discovery, learner: Learner, edits: Corrections) -> None:
        """Between the change and its save. A note counts only while the history has its change."""
        timeline, ids = snapshot_of(learner).timeline, _ids(learner)
        record = {
            "change": timeline.latest_id,
            "missing": edits.missing,
            "tag": edits.tag,
            "made": [(ids[name], name) for name in {*edits.together().values()} if name in ids],
            "table": [(row, ids.get(to, to)) for row, to in edits.table.items()],
            "folders": [(row, ids.get(to, to)) for row, to in edits.folders.items()],
        }
        self._save(found, applied=[*self._standing(found, learner), record])

    def count_unapplied(self, found: Discovery, learner: Learner) -> int:
        """A script may have applied edits itself, so those that the learner shows do not count."""
        edits = self.waiting(found, learner).table
        if not edits or discovering.is_pending(found, snapshot_of(learner).begun):
            return len(edits)
        held, ids = _held(learner, edits), _ids(learner)
        return sum(held[row] != ids.get(to, to) for row, to in edits.items())

    def is_unremembered(self, found: Discovery, learner: Learner) -> bool:
        """Returns whether the discovery's batch has yet to join this learner's pool."""
        return found.token not in snapshot_of(
            learner
        ).remembered and discovery_storage.is_of_this_learner(
            self.folder, found, snapshot_of(learner).begun, settings_of(learner)
        )

    def _standing(self, found: Discovery, learner: Learner) -> list[Any]:
        """Returns the records of the applied edits that no `undo` has taken back."""
        now = snapshot_of(learner)
        if discovering.is_pending(found, now.begun):
            return []
        return [r for r in self._notes(found).get("applied", ()) if now.timeline.has(r["change"])]

    def _rows_corrected_from(self, tag: str, found: Discovery, learner: Learner) -> set[int]:
        """Returns the rows whose corrections in this shared folder have been applied."""
        records = (r for r in self._standing(found, learner) if r.get("tag") == tag)
        return {row for record in records for row, _ in record["folders"]}

    def _applied(self, found: Discovery, learner: Learner) -> tuple[Corrections, dict[int, str]]:
        """With the classes that they made, by the names that the edits have for them."""
        applied, made = Corrections(), dict[int, str]()
        for record in self._standing(found, learner):
            applied.table |= dict(record["table"])
            applied.folders |= dict(record["folders"])
            applied.missing = record["missing"]
            made |= dict(record["made"])
        return applied, made

    def _notes(self, found: Discovery | None = None) -> dict[str, Any]:
        """Empty for a discovery of the first release."""
        notes = read_json(self._notes_path, _FORMAT) if self._notes_path.exists() else {}
        for record in notes.get("applied", ()) if notes.get("format") == 1 else ():
            time, what = record["change"]
            record["change"] = read_timeline(self.folder).id_of(what, time)
        return notes if found is None or notes.get("discovery") == found.token else {}

    def _save(self, found: Discovery, **changed: Any) -> None:
        notes = {**self._notes(found), "format": _FORMAT, "discovery": found.token, **changed}
        write_whole(self._notes_path, json.dumps(notes).encode())


def _with_names(labels: Mapping[int, Label], names: Mapping[Label, Label]) -> dict[int, Label]:
    return {row: names.get(label, label) for row, label in labels.items()}


def _name_proposals(
    fresh: Corrections,
    names: Mapping[Label, Label],
    found: Discovery,
    learner: Learner,
    applied: Corrections,
) -> None:
    """Corrects the other rows of each named proposal to its name, so that a name can join two."""
    decided = applied.together() | fresh.together()
    for label, group in found.groups.items():
        if (name := names.get(label, label)) == label:
            continue
        labels = dict.fromkeys(group.rows, label) | decided
        fresh.folders |= {row: name for row, own in labels.items() if own == label}
        is_free = label not in learner.classes and name not in fresh.names.values()
        if isinstance(name, str) and is_free and name in fresh.folders.values():
            fresh.names[label] = name


def _ids(learner: Learner) -> dict[Label, int]:
    return {name: label for label, name in learner.names.items()}


def _held(learner: Learner, rows: Iterable[int]) -> dict[int, int]:
    """Each row's class, or JUNK, or -1."""
    records = learner.records()
    labels = records.label.where(records.status != "junk", JUNK)
    held = dict(zip(records.row.tolist(), labels.tolist(), strict=True))
    return {row: held.get(row, -1) for row in rows}
