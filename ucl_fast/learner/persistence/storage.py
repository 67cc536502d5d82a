"""A learner in a folder. docs/reference/formats.md describes the files."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.learner.engine import Engine, Seen
from ucl_fast.learner.persistence import migrations as migration
from ucl_fast.learner.persistence.discovery_storage import erase_from_discovery
from ucl_fast.learner.persistence.versions import (
    Version,
    state_of,
    stored_blocks,
    values_of,
    version_of,
)
from ucl_fast.learner.state.blocks import Block
from ucl_fast.learner.state.history import Change, Past, Timeline
from ucl_fast.learner.state.ledger import Ledger
from ucl_fast.learner.state.snapshot import Snapshot
from ucl_fast.learner.state.state import State
from ucl_fast.store.files import Bundle, check_seal, differences, locked, read_json, sealed, section
from ucl_fast.store.parts import Part, Stamps, commit

FORMAT = 4
_FIRST_WITH_PARTS = 3


def flatten(engine: Engine) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the state and the method's for one file of tensors, as in a checkpoint."""
    version = version_of(engine.state, engine.captured_method())
    blocks = stored_blocks([version], None)
    values, parts = version.described(blocks), (*version.parts.values(), *blocks.values())
    return values, {f"{part.name}.{k}": t for part in parts for k, t in part.contents().items()}


def unflatten(engine: Engine, values: Mapping[str, Any], held: Mapping[str, Tensor]) -> None:
    """Gives the engine what `flatten` returned, or returned in an earlier format."""
    settings, device = engine.settings, engine.device
    if "parts" not in values:
        return engine.start_from(Snapshot(migration.old_state(settings, values, held, device)), {})
    parts = {name: Part(section(held, name)) for name in _part_names(values)}
    version = Version.of(values, parts, {name: Block(parts[name]) for name in values["blocks"]})
    engine.start_from(Snapshot(state_of(settings, version, device)), version.method)


def _part_names(described: Mapping[str, Any]) -> list[str]:
    return [*described["parts"].values(), *described["blocks"]]


@contextlib.contextmanager
def trusting(path: Path) -> Iterator[None]:
    """For values whose checksum is right, and which some other program may still have written."""
    try:
        yield
    except (KeyError, IndexError, AttributeError, AssertionError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def learner_bundle(folder: Path) -> Bundle:
    bundle = Bundle(folder, "learner")
    if not bundle.exists():
        raise FileNotFoundError(f"{folder} holds no saved learner: it has no {bundle.path.name}")
    return bundle


def _read_values(path: Path) -> dict[str, Any]:
    values = read_json(path, FORMAT)
    check_seal(values, path)
    return values


@dataclasses.dataclass(frozen=True)
class Saved:
    """What a folder held at one moment. A later save does not disturb it."""

    path: Path
    values: dict[str, Any]
    parts: dict[str, Part]
    tensors: dict[str, Tensor]
    """Of a format before 3."""
    stamps: Stamps

    @staticmethod
    def read(folder: Path) -> "Saved":
        bundle = learner_bundle(folder)
        while True:
            values, stamps = _read_values(bundle.path), Stamps()
            try:
                if values["format"] < _FIRST_WITH_PARTS:
                    values, tensors = bundle.read()
                    return Saved(bundle.path, values, {}, tensors, stamps)
                with trusting(bundle.path):
                    described = [values, *(change["before"] for change in values["history"])]
                    names = {name for each in described for name in _part_names(each)}
                parts = {name: Part.read(folder, name, stamps) for name in names}
                return Saved(bundle.path, values, parts, {}, stamps)
            except (FileNotFoundError, ValueError):
                if _read_values(bundle.path) == values:  # or else a writer came in between
                    raise

    def restore(self, engine: Engine) -> None:
        with trusting(self.path):
            if self.tensors:
                unflatten(engine, self.values, self.tensors)
            else:
                engine.start_from(*self._snapshot(engine))
        engine.seen[self.path.parent.resolve()] = Seen((self.values["checksum"],), self.stamps)

    def _snapshot(self, engine: Engine) -> tuple[Snapshot, dict[str, Tensor]]:
        values = migration.with_history_of_today(self.values)
        folder = None if values["format"] == 3 else self.path.parent  # whose paths are whole
        blocks = {name: Block(part, folder) for name, part in self.parts.items()}
        history = tuple(
            Past(
                Change(past["what"], past["time"], past["id"]),
                Version.of(past["before"], self.parts, blocks),
                tuple(past["remembered"]),
            )
            for past in values["history"]
        )
        version = Version.of(values, self.parts, blocks)
        if folder is None:
            history = migration.with_removed_rows(history, version)
        state = state_of(engine.settings, version, engine.device)
        snapshot = Snapshot(
            state, history, tuple(values["remembered"]), n_changes=values["changes"]
        )
        return snapshot, version.method


def read_timeline(folder: Path) -> Timeline:
    """Returns the changes of a saved learner, without loading it."""
    values = migration.with_history_of_today(_read_values(learner_bundle(folder).path))
    changes = [Change(past["what"], past["time"], past["id"]) for past in values["history"]]
    return Timeline(changes, values["changes"])


def save_learner(folder: Path, engine: Engine, overwrite: bool) -> None:
    """Writes the learner, and erases the rows that neither it nor its history holds any more.

    The caller holds the engine's turn.
    """
    now, bundle = engine.now, Bundle(folder, "learner")
    version = version_of(now.begun, engine.captured_method())
    versions = [version, *(past.version for past in now.history)]
    with locked(folder):
        seen = engine.seen.get(folder.resolve())
        try:
            held = _read_values(bundle.path) if bundle.exists() and not overwrite else None
        except ValueError as error:
            raise ValueError(f"{error}; to replace it, pass overwrite=True") from None
        if held:
            _check_replaceable(folder, held, engine, seen)
        blocks = stored_blocks(versions, folder)
        history = [
            vars(past.change)
            | {"remembered": past.remembered, "before": past.version.described(blocks)}
            for past in now.history
        ]
        values: dict[str, Any] = {"format": FORMAT, "settings": engine.settings.stored()}
        values |= version.described(blocks) | {"remembered": now.remembered}
        values = sealed(values | {"changes": now.n_changes, "history": history})
        stamps, n_erased = (dict(seen.stamps), seen.n_erased) if seen else ({}, 0)
        # Noted first, since a write that fails may have landed.
        checksums = (values["checksum"], *([held["checksum"]] if held else []))
        engine.seen[folder.resolve()] = Seen(checksums, stamps, n_erased)
        if erased := now.erased[n_erased:]:
            kept = [block.tensors["keys"].numpy() for block in blocks.values()]
            keys = np.setdiff1d(np.concatenate(erased), np.concatenate([erased[0][:0], *kept]))
            erase_from_discovery(folder, keys)
            if len(keys):
                (folder / "evaluation.html").unlink(missing_ok=True)  # which may show them
        parts = [part for each in versions for part in each.parts.values()]
        commit(bundle.path, values, [*parts, *blocks.values()], stamps)
        engine.seen[folder.resolve()] = Seen(checksums[:1], stamps, len(now.erased))
        bundle.remove_tensors(but=None)


def _check_replaceable(
    folder: Path, held: Mapping[str, Any], engine: Engine, seen: Seen | None
) -> None:
    """Raises a FileExistsError if a save would lose what the folder holds."""
    known = [seen] if seen else engine.seen.values()  # a folder may have been moved or copied
    if any(held["checksum"] in each.checksums for each in known):
        return
    waived = {} if held["format"] >= _FIRST_WITH_PARTS else {"detector": None}  # a new default
    other = differences(engine.settings.stored() | waived, held["settings"] | waived)
    if not other and not seen and _has_learned_the_same(Saved.read(folder), engine.begun):
        return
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


def _has_learned_the_same(saved: Saved, state: State) -> bool:
    """Returns whether the script that saved there has been run again, in any version."""
    values = saved.values
    if values["catalogue"] != json.loads(json.dumps(values_of(state)["catalogue"])):
        return False
    if saved.tensors:
        head = section(saved.tensors, "model.head")
    else:
        head, blocks = saved.parts[values["parts"]["head"]].tensors, values["blocks"]
        marks = saved.parts[values["parts"]["marks"]]
        ledger = Ledger.from_parts([Block(saved.parts[name]) for name in blocks], marks)
        keys, labels = ledger.keys[ledger.alive], ledger.labels[ledger.alive]
        is_same = len(keys) == state.ledger.alive.sum() and (state.ledger.find(keys) >= 0).all()
        if not is_same or (state.ledger.labels_of(keys) != labels).any():
            return False
    ours = state.model.head.state_dict()
    pairs = [(head.get(name), t.cpu()) for name, t in ours.items() if name.startswith("blocks")]
    return all(a is not None and a.shape == b.shape and torch.allclose(a, b) for a, b in pairs)
