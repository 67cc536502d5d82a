"""Tracks which corrections to the last discovery have been applied, and reads the others."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ucl_fast.data.base import shorten_list
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.labels.spelling import Label
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discovery import Discovery, is_pending
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.workspace.discovery_files import DiscoveryFiles
from ucl_fast.workspace.exchange.annotations import Annotations
from ucl_fast.workspace.exchange.table_reader import read_table


@dataclass(kw_only=True)
class Corrections:
    """Holds the new labels that people gave to a discovery's rows, by row id."""

    from_table: dict[int, Label] = field(default_factory=dict)
    """These labels come from discovery.csv."""
    from_annotations: dict[int, Label] = field(default_factory=dict)
    """These labels come from sorted folders or from a tool's export."""
    missing: str | None = None
    """This is the policy for deleted rows, as `Workspace.accept` takes it."""
    tag: str | None = None
    """This identifies the shared folder that the annotations are of."""
    proposal_names: dict[Label, str] = field(default_factory=dict)
    """These proposals keep their ids under the new names that their rows are corrected to."""

    @property
    def labels(self) -> dict[int, Label]:
        """Returns the labels from both sources."""
        return self.from_table | self.from_annotations


class CorrectionLog:
    """Records the corrections that each `accept` applied, in the discovery's notes.

    An applied edit stays in the table or the shared folder. Without the log, the next `accept`
    would apply it again, and overrule what was done to its image in between. A record counts only
    while the learner's history has its change, so `undo` makes its edits unapplied again.
    """

    def __init__(self, files: DiscoveryFiles, found: Discovery, learner: Learner) -> None:
        self._files, self._found, self._learner = files, found, learner

    def read_unapplied(
        self, annotations: Annotations | None = None, missing: str | None = None
    ) -> Corrections:
        """Returns the edits in the table and in `annotations` that have not been applied.

        Raises:
            ValueError: If an edit cannot be honoured, or the two sources disagree on an image.
        """
        found, learner = self._found, self._learner
        applied, created = self._merge_records()
        unapplied = Corrections(missing=missing or applied.missing)
        if self._files.table.exists() and self._files.may_have_edits():
            old_names = dict(self._files.read_notes(found).get("names", learner.names)) | created
            table = read_table(
                self._files.table, found, {*learner.classes}, learner.names, old_names
            )
            # An applied edit that was taken out again corrects its row back to the first label.
            reverted = {e.row: e.label for e in table.entries if e.row in applied.from_table}
            labels = reverted | table.to_corrections(found.new_classes, unapplied.missing)
            unapplied.from_table = _keep_changed(labels, applied.from_table)
        if annotations:
            self._add_annotations(unapplied, annotations, applied, created)
        return unapplied

    def count_unapplied(self) -> int:
        """Counts the table's edits that the learner does not reflect.

        A script may have applied edits through `Learner.accept`, which leaves no record here.
        """
        edits = self.read_unapplied().from_table
        if not edits or is_pending(self._found, snapshot_of(self._learner).started_state):
            return len(edits)
        current, ids = _look_up_labels(self._learner, edits), _index_by_name(self._learner)
        return sum(current[row] != ids.get(label, label) for row, label in edits.items())

    def find_left_out_rows(self) -> dict[int, Label]:
        """Returns -1 for each row that an applied edit left out, and that is still in no class."""
        applied = self._merge_records()[0].labels
        current = _look_up_labels(self._learner, applied) if applied else {}
        return {row: -1 for row, label in current.items() if label == -1 == applied[row]}

    def record(self, edits: Corrections) -> None:
        """Records that the learner's latest change applied these edits. Call it before the save."""
        ids = _index_by_name(self._learner)

        def with_ids(labels: Mapping[int, Label]) -> list[tuple[int, Label]]:
            return [(row, ids.get(label, label)) for row, label in labels.items()]

        record = {
            "change": snapshot_of(self._learner).timeline.latest_id,
            "missing": edits.missing,
            "tag": edits.tag,
            "made": [(ids[name], name) for name in {*edits.labels.values()} if name in ids],
            "table": with_ids(edits.from_table),
            "folders": with_ids(edits.from_annotations),
        }
        self._files.update_notes(self._found, applied=[*self._read_records(), record])

    def _add_annotations(
        self,
        unapplied: Corrections,
        annotations: Annotations,
        applied: Corrections,
        created: Mapping[int, str],
    ) -> None:
        """Adds the annotations' new labels to `unapplied`, which has those of the table."""
        found, learner = self._found, self._learner
        ids = {*learner.classes, *found.new_classes}
        edits = annotations.resolve(ids, learner.names, created, is_current=True)
        unapplied.tag = annotations.manifest.tag
        records = (record for record in self._read_records() if record["tag"] == unapplied.tag)
        corrected_before: set[int] = {row for record in records for row, _ in record["folders"]}
        present = (edits.entries[index] for index in edits.locations)
        reverted = {e.row: e.label for e in present if e.row in corrected_before}
        labels = reverted | edits.to_corrections(found.new_classes, unapplied.missing)
        labels = _substitute_names(labels, edits.proposal_names)
        unapplied.from_annotations = _keep_changed(labels, applied.from_annotations)

        in_table = _substitute_names(unapplied.from_table, edits.proposal_names)
        disputed = {
            row
            for row, label in unapplied.from_annotations.items()
            if in_table.get(row, label) != label
        }
        if files := [entry.file for entry in edits.entries if entry.row in disputed]:
            raise ValueError(
                f"{self._files.table} and {annotations.origin} give different classes to "
                f"{shorten_list(files)}; make them agree"
            )
        self._name_proposals(unapplied, edits.proposal_names, applied)

    def _name_proposals(
        self, unapplied: Corrections, names: Mapping[Label, Label], applied: Corrections
    ) -> None:
        """Corrects each named proposal's rows to its name, so that one name joins two proposals."""
        corrected = applied.labels | unapplied.labels
        for proposal, group in self._found.groups.items():
            if (name := names.get(proposal, proposal)) == proposal:
                continue
            labels = dict.fromkeys(group.rows, proposal) | corrected
            members = [row for row, label in labels.items() if label == proposal]
            unapplied.from_annotations |= dict.fromkeys(members, name)
            if (
                isinstance(name, str)
                and proposal not in self._learner.classes
                and name not in unapplied.proposal_names.values()
                and name in unapplied.from_annotations.values()
            ):
                unapplied.proposal_names[proposal] = name

    def _read_records(self) -> list[Any]:
        """Returns the records of the applied edits that no `undo` has taken back."""
        snapshot = snapshot_of(self._learner)
        if is_pending(self._found, snapshot.started_state):
            return []
        records = self._files.read_notes(self._found).get("applied", ())
        return [record for record in records if snapshot.timeline.has(record["change"])]

    def _merge_records(self) -> tuple[Corrections, dict[int, str]]:
        """Returns all applied edits, and by class id the names that those edits used."""
        applied, created = Corrections(), dict[int, str]()
        for record in self._read_records():
            applied.from_table |= dict(record["table"])
            applied.from_annotations |= dict(record["folders"])
            applied.missing = record["missing"]
            created |= dict(record["made"])
        return applied, created


def _keep_changed(labels: Mapping[int, Label], old: Mapping[int, Label]) -> dict[int, Label]:
    return {row: label for row, label in labels.items() if old.get(row) != label}


def _substitute_names(
    labels: Mapping[int, Label], names: Mapping[Label, Label]
) -> dict[int, Label]:
    return {row: names.get(label, label) for row, label in labels.items()}


def _index_by_name(learner: Learner) -> dict[Label, int]:
    return {name: label for label, name in learner.names.items()}


def _look_up_labels(learner: Learner, rows: Iterable[int]) -> dict[int, int]:
    """Returns the class that the learner has each row in, or JUNK, or -1 for neither."""
    records = learner.records()
    labels = records.label.where(records.status != "junk", JUNK)
    by_row = dict(zip(records.row.tolist(), labels.tolist(), strict=True))
    return {row: by_row.get(row, -1) for row in rows}
