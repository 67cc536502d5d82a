"""Reads and writes the files of the last discovery in a learner's folder."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ucl_fast.data.base import Source
from ucl_fast.learner.access import settings_of, snapshot_of
from ucl_fast.learner.labels.spelling import Spelling
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discovery import Discovery
from ucl_fast.learner.persistence import discovery_storage
from ucl_fast.store.checksums import hash_bytes
from ucl_fast.store.documents import FORMATS, read_json
from ucl_fast.store.safe_files import read_file, stage_files, write_atomically
from ucl_fast.store.store import Store
from ucl_fast.workspace.exchange.table_writer import tabulate_discovery
from ucl_fast.workspace.migrations import upgrade_notes
from ucl_fast.workspace.reports.discovery_page import write_discovery_page
from ucl_fast.workspace.reports.spreadsheets import write_csv


class DiscoveryFiles:
    """Gives access to the saved discovery, its HTML page, its CSV table and its notes.

    The notes, in discovery.notes.json, hold the class names that the table was written with, the
    table's checksum, the page's title, the drift marks, and the records of `CorrectionLog`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.page = folder / discovery_storage.PAGE
        self.table = folder / "discovery.csv"
        self._notes_path = folder / "discovery.notes.json"
        self._store = Store(folder, "discovery")

    def exists(self) -> bool:
        """Returns whether the folder holds a discovery."""
        return self._store.exists()

    def load(self) -> Discovery:
        """Loads the discovery as it was found, with none of the edits to it."""
        return discovery_storage.load_discovery(self.folder)

    def write(
        self,
        found: Discovery,
        learner: Learner,
        *,
        source: Source | None,
        drift: Mapping[int, str],
        title: str,
    ) -> None:
        """Replaces the last discovery's files, but only once all the new ones are written."""
        spelling = Spelling([*learner.classes, *found.new_classes], learner.names)
        with stage_files(self.folder, last=self._store.path.name) as stage:
            new = DiscoveryFiles(stage)
            packed = discovery_storage.pack_discovery(
                self.folder, found, snapshot_of(learner).started_state, settings_of(learner)
            )
            new._store.write(*packed)
            write_csv(new.table, tabulate_discovery(found, spelling, self.folder))
            new.update_notes(
                found,
                names=[*learner.names.items()],
                drift=[*drift.items()],
                table=hash_bytes(read_file(new.table)),
                title=title,
            )
            write_discovery_page(new.page, found, learner, source=source, title=title, drift=drift)
        self._store.remove_unused()

    def is_batch_unpooled(self, found: Discovery, learner: Learner) -> bool:
        """Returns whether the discovery is this learner's, and its batch is not in the pool yet."""
        snapshot = snapshot_of(learner)
        return found.token not in snapshot.remembered and discovery_storage.fits_learner(
            self.folder, found, snapshot.started_state, settings_of(learner)
        )

    def read_notes(self, found: Discovery | None = None) -> dict[str, Any]:
        """Returns the notes. They are empty if there are none, or if they are not of `found`."""
        if not self._notes_path.exists():
            return {}
        notes = upgrade_notes(read_json(self._notes_path, FORMATS["discovery_notes"]), self.folder)
        return notes if found is None or notes.get("discovery") == found.token else {}

    def update_notes(self, found: Discovery, **changed: Any) -> None:
        """Sets these keys in the notes of `found`, and keeps its other keys."""
        header = {"format": FORMATS["discovery_notes"], "discovery": found.token}
        notes = self.read_notes(found) | header | changed
        write_atomically(self._notes_path, json.dumps(notes).encode())

    def read_drift_marks(self) -> dict[int, str]:
        """Returns the reason for each proposal that may be drift, by the proposal's id."""
        return dict(self.read_notes().get("drift", ()))

    def read_title(self) -> str:
        """Returns the heading of the discovery's page."""
        return str(self.read_notes().get("title", "New classes"))

    def is_table_changed(self) -> bool:
        """Returns whether the table differs at all from what was written, if only by a remark."""
        if not self.table.exists():
            return False
        return hash_bytes(read_file(self.table)) != self.read_notes().get("table")

    def may_have_edits(self) -> bool:
        """Returns whether the table was changed, or any edits to the discovery were applied."""
        return self.is_table_changed() or bool(self.read_notes().get("applied"))

    def choose_backup_path(self) -> Path:
        """Returns a path for a copy of the table that replaces no earlier copy."""
        numbered = (f"discovery.discarded.{number}.csv" for number in itertools.count(2))
        names = itertools.chain(["discovery.discarded.csv"], numbered)
        return next(path for name in names if not (path := self.folder / name).exists())

    def back_up_table(self) -> None:
        """Copies the table, so that a new discovery can replace it without losing its edits."""
        write_atomically(self.choose_backup_path(), read_file(self.table))
