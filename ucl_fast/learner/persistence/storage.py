"""Saves a learner to a folder and reads it back. docs/reference/formats.md lists the files."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.learner.engine import Engine, FolderRecord
from ucl_fast.learner.persistence import migrations
from ucl_fast.learner.persistence.discovery_storage import erase_from_discovery
from ucl_fast.learner.persistence.versions import (
    Version,
    capture_version,
    describe_state,
    list_part_names,
    restore_version,
    restore_without_backbone,
    serialise_blocks,
)
from ucl_fast.learner.state.blocks import Block
from ucl_fast.learner.state.folds import hold_out
from ucl_fast.learner.state.fresh_rows import FreshRows
from ucl_fast.learner.state.history import Change, HistoryEntry, Timeline
from ucl_fast.learner.state.ledger import HELD_OUT, USED, Ledger, hash_rows
from ucl_fast.learner.state.snapshot import Snapshot
from ucl_fast.learner.state.state import State
from ucl_fast.models.heads import Head
from ucl_fast.store.documents import describe_differences, report_as_damaged
from ucl_fast.store.lock import lock_folder
from ucl_fast.store.parts import Part
from ucl_fast.store.store import Stamps, Store
from ucl_fast.store.tensors import add_prefix


def find_learner_store(folder: Path) -> Store:
    """Returns the store of the folder's learner, or raises a FileNotFoundError if it has none."""
    store = Store(folder, "learner")
    if not store.exists():
        raise FileNotFoundError(f"{folder} holds no saved learner: it has no {store.path.name}")
    return store


@dataclasses.dataclass(frozen=True)
class SavedLearner:
    """The learner that a folder held at one moment. A later save does not disturb it."""

    path: Path
    """This is the folder's learner.json."""
    stored: migrations.StoredLearner
    stamps: Stamps

    @staticmethod
    def read(folder: Path) -> "SavedLearner":
        """Reads the folder's learner, and upgrades it if it has an earlier format."""
        store = find_learner_store(folder)
        contents = store.read(_list_parts_with_history)
        with report_as_damaged(store.path):
            return SavedLearner(store.path, migrations.upgrade_learner(contents), contents.stamps)

    @property
    def values(self) -> dict[str, Any]:
        return self.stored.values

    def restore(self, engine: Engine, needs_backbone: bool = True) -> None:
        """Replaces the engine's state, history and method state with the saved ones.

        Without `needs_backbone`, a pretrained backbone is not built, which takes seconds.
        """
        values, parts, folder = self.values, self.stored.parts, self.path.parent.resolve()
        paths_start = folder if self.stored.has_relative_paths else None
        with report_as_damaged(self.path):
            blocks = {name: Block(part, paths_start) for name, part in parts.items()}
            history = tuple(
                HistoryEntry(
                    _read_change(entry),
                    Version.from_json(entry["before"], parts, blocks),
                    tuple(entry["remembered"]),
                )
                for entry in values["history"]
            )
            version = Version.from_json(values, parts, blocks)
            is_held = engine.settings.is_pretrained and not needs_backbone
            restore = restore_without_backbone if is_held else restore_version
            state = restore(engine.settings, version, engine.device)
            remembered = tuple(values["remembered"])
            snapshot = Snapshot(state, history, remembered, n_changes=values["changes"])
            engine.start_from(snapshot, version.method)
        engine.folder_records[folder] = FolderRecord((values["checksum"],), self.stamps)


def _list_parts_with_history(values: Mapping[str, Any]) -> list[str]:
    versions = [values, *(entry["before"] for entry in values["history"])]
    return [name for version in versions for name in list_part_names(version)]


def _read_change(entry: Mapping[str, Any]) -> Change:
    return Change(entry["what"], entry["time"], entry["id"])


def read_timeline(folder: Path) -> Timeline:
    """Returns the changes of a saved learner, without reading its tensors."""
    values = migrations.upgrade_history(find_learner_store(folder).read_values())
    return Timeline([*map(_read_change, values["history"])], values["changes"])


def save_learner(folder: Path, engine: Engine, overwrite: bool) -> None:
    """Writes the learner, and erases the rows that neither it nor its history holds any more.

    The caller holds the engine's lock.

    Raises:
        FileExistsError: If the folder holds a learner that would be lost, unless `overwrite`.
        ValueError: If the folder's learner is damaged, unless `overwrite`.
        BlockingIOError: If another writer holds the folder.
    """
    snapshot, store = engine.snapshot, Store(folder, "learner")
    current = capture_version(snapshot.started_state, engine.captured_method())
    versions = [current, *(past.version for past in snapshot.history)]
    with lock_folder(folder):
        seen = engine.folder_records.get(folder.resolve())
        replaced = () if overwrite or not store.exists() else (_check_replaceable(store, engine),)
        blocks = serialise_blocks(versions, folder.resolve())
        history = [
            vars(past.change)
            | {"remembered": past.remembered, "before": past.version.to_json(blocks)}
            for past in snapshot.history
        ]
        document = store.make_document(
            {
                "settings": engine.settings.to_json(),
                **current.to_json(blocks),
                "remembered": snapshot.remembered,
                "changes": snapshot.n_changes,
                "history": history,
            }
        )
        stamps, n_erased = (dict(seen.stamps), seen.n_erased) if seen else ({}, 0)
        # A write that fails may or may not have landed, so both checksums count until it is done.
        engine.folder_records[folder.resolve()] = FolderRecord(
            (document["checksum"], *replaced), stamps, n_erased
        )
        _erase_from_other_files(folder, snapshot.erased[n_erased:], blocks.values())
        parts = [part for version in versions for part in version.parts.values()]
        store.write_parts(document, [*parts, *blocks.values()], stamps)
        engine.folder_records[folder.resolve()] = FolderRecord(
            (document["checksum"],), stamps, len(snapshot.erased)
        )


def _erase_from_other_files(
    folder: Path, erased: Sequence[np.ndarray], blocks: Iterable[Part]
) -> None:
    """Erases the rows with these ids from the files beside the learner, unless a block has them."""
    if not erased:
        return
    kept = [np.empty(0, np.int64), *(block.tensors["keys"].numpy() for block in blocks)]
    keys = np.setdiff1d(np.concatenate(erased), np.concatenate(kept))
    erase_from_discovery(folder, keys)
    if len(keys):
        (folder / "evaluation.html").unlink(missing_ok=True)  # It may show their images.


def _check_replaceable(store: Store, engine: Engine) -> str:
    """Returns the checksum of the folder's learner, or raises if a save would lose something.

    A learner may replace what it last read or wrote. A script that is run again may also replace
    its own result, which has the same settings, classes, rows and head.
    """
    folder = store.folder
    try:
        theirs = store.read_values()
    except ValueError as error:
        raise ValueError(f"{error}; to replace it, pass overwrite=True") from None
    checksum: str = theirs["checksum"]
    seen = engine.folder_records.get(folder.resolve())
    # A folder that is new to the learner may be a moved or copied one that it has seen.
    known = [seen] if seen else engine.folder_records.values()
    if any(checksum in each.checksums for each in known):
        return checksum
    other = describe_differences(engine.settings.to_json(), theirs["settings"])
    if (
        not other
        and not seen
        and _has_learned_the_same(SavedLearner.read(folder).stored, engine.started_state)
    ):
        return checksum
    what = f"another {other}" if other else "other classes or weights, or another history"
    if seen:
        raise FileExistsError(
            f"{folder} has changed since this learner last saw it, and holds one with {what}; load "
            "it again, choose another folder, or pass overwrite=True"
        )
    raise FileExistsError(
        f"{folder} holds a learner with {what}, which this one was not loaded from; choose another "
        "folder, or pass overwrite=True"
    )


def _has_learned_the_same(stored: migrations.StoredLearner, state: State) -> bool:
    """Returns whether both have the same classes and rows, and a head that is nearly the same."""
    if stored.values["catalogue"] != json.loads(json.dumps(describe_state(state)["catalogue"])):
        return False
    version = _current_version(stored)
    if not torch.equal(FreshRows.from_tensors(version.tensors_of("fresh")).keys, state.fresh.keys):
        return False
    ledger = Ledger.from_parts(version.blocks, version.parts["marks"])
    if stored.has_all_rows:
        keys, labels = ledger.keys[ledger.alive], ledger.labels[ledger.alive]
        if len(keys) != state.ledger.alive.sum() or (state.ledger.find(keys) < 0).any():
            return False
        if (state.ledger.labels_of(keys) != labels).any():
            return False
    their_head = version.parts["head"].tensors
    return all(
        name in their_head
        and their_head[name].shape == weights.shape
        and torch.allclose(their_head[name], weights.cpu())
        for name, weights in _head_without_held_out(state, ledger).state_dict().items()
        if name.startswith("blocks")
    )


def _head_without_held_out(state: State, theirs: Ledger) -> Head:
    """Returns the state's head as it would be if it held out the rows that another ledger does.

    Earlier releases held rows out of a prototype head too. Rows are matched by their features,
    since the first formats have no ids.
    """
    held_out = np.flatnonzero(theirs.roles == HELD_OUT)
    if not state.is_cross_validated or not len(held_out):
        return state.model.head
    used = state.ledger.places(state.catalogue.learned, USED)
    is_theirs = np.isin(hash_rows(state.ledger.values(used)), hash_rows(theirs.values(held_out)))
    return hold_out(state, used[is_theirs]).model.head


def _current_version(stored: migrations.StoredLearner) -> Version:
    """Returns the version without the history. Its blocks' paths are taken as they are stored."""
    blocks = {name: Block(stored.parts[name]) for name in stored.values["blocks"]}
    return Version.from_json(stored.values, stored.parts, blocks)


def pack_checkpoint(engine: Engine) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the learner's state and its method's for a checkpoint, which has one tensor file."""
    version = capture_version(engine.state, engine.captured_method())
    blocks = serialise_blocks([version], None)
    values = version.to_json(blocks)
    tensors: dict[str, Tensor] = {}
    for part in (*version.parts.values(), *blocks.values()):
        tensors |= add_prefix(part.contents(), part.name)
    return values, tensors


def unpack_checkpoint(
    engine: Engine, values: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Replaces the engine's state with the one in a checkpoint of any format."""
    version = _current_version(migrations.upgrade_checkpoint(values, tensors))
    state = restore_version(engine.settings, version, engine.device)
    engine.start_from(Snapshot(state), version.method)
