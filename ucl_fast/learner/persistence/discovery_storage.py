"""Stores the last discovery in a learner's folder. docs/reference/formats.md lists the files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.rows import Rows
from ucl_fast.learner.novelty.discovery import Discovery, Group, finish_discovery
from ucl_fast.learner.persistence.migrations import upgrade_discovery
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.ledger import KeyedRows, file_array
from ucl_fast.learner.state.state import State
from ucl_fast.ops.inputs import as_tensor
from ucl_fast.store import paths
from ucl_fast.store.checksums import hash_bytes
from ucl_fast.store.store import Store
from ucl_fast.store.tensors import add_prefix, select_prefix

PAGE = "discovery.html"


def pack_discovery(
    folder: Path, found: Discovery, state: State, settings: Settings
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the values and tensors of the discovery as it was proposed, without any edits.

    Its paths start from `folder`. `state` and `settings` are those of the learner that made it.
    """
    values = {
        "members": list(found.members.items()),
        "groups": [vars(group) for group in found.groups.values()],
        "watch": [vars(group) for group in found.watch],
        "copies": list(found.copies.items()),
        "files": found.files,
        "fineness": found.fineness,
        "learner": found._fingerprint,
        "row_kind": _hash_row_kind(state, settings),
        "erased": found._erased,
        "changes": found._n_changes,
    }
    arrays = {
        "scores": found.scores,
        "rows": found.rows,
        "p_values": found.p_values,
        "runners_up": found.runners_up,
        "labels": found._proposed_labels,
    }
    tensors = {name: as_tensor(array, name) for name, array in arrays.items()}
    tensors |= add_prefix(found._search, "search")
    for name, rows in {"batch": found._batch, "earlier": found._pool_rows}.items():
        assert rows is not None
        values[f"{name}_paths"] = (
            paths.make_relative(rows.files, folder) if any(rows.files) else None
        )
        tensors |= {f"{name}.rows": rows.rows.values, f"{name}.keys": torch.from_numpy(rows.keys)}
    return values, tensors


def load_discovery(folder: Path) -> Discovery:
    """Returns the folder's last discovery, or raises a FileNotFoundError if there is none."""
    store = Store(folder, "discovery")
    if not store.exists():
        raise FileNotFoundError(f"{folder} holds no discovery; run discover first")
    contents = upgrade_discovery(store.read())
    values, tensors = contents.values, contents.tensors

    def stored_rows(name: str) -> KeyedRows:
        rows, keys = tensors[f"{name}.rows"], tensors[f"{name}.keys"].numpy()
        relative_paths = values[f"{name}_paths"]
        files = relative_paths and paths.make_absolute(relative_paths, folder)
        return KeyedRows(Rows(rows, rows.ndim == 2), keys, file_array(files, len(keys)))

    labels, members = tensors["labels"].numpy(), dict(values["members"])
    groups = {label: Group(**group) for label, group in zip(members, values["groups"], strict=True)}
    found = Discovery(
        labels=labels,
        is_novel=(labels < 0) | np.isin(labels, [*members]),
        scores=tensors["scores"].numpy(),
        new_classes=[*members],
        members=members,
        nearest_known={label: group.nearest_known for label, group in groups.items()},
        files=values["files"],
        rows=tensors["rows"].numpy(),
        p_values=tensors["p_values"].numpy(),
        runners_up=tensors["runners_up"].numpy(),
        groups=groups,
        watch=[Group(**group) for group in values["watch"]],
        copies=dict(values["copies"]),
        fineness=values["fineness"],
        _batch=stored_rows("batch"),
        _fingerprint=values["learner"],
        _search=select_prefix(tensors, "search"),
        _erased=tuple(values["erased"]),
        _n_changes=values["changes"],
    )
    return finish_discovery(found, labels, stored_rows("earlier"))


def fits_learner(folder: Path, found: Discovery, state: State, settings: Settings) -> bool:
    """Returns whether the rows of the folder's discovery are of the kind that the learner keeps."""
    row_kind, rows = Store(folder, "discovery").read_values().get("row_kind"), found._batch.rows
    if row_kind not in (None, _hash_row_kind(state, settings)):
        return False
    if not state.keeps_features:
        return state.framing is not None and rows.values.shape[1:] == state.framing.shape
    return rows.are_features and (state.is_blank or rows.values.shape[1] == state.width)


def _hash_row_kind(state: State, settings: Settings) -> str:
    """Returns a hash of the settings that turn a learner's inputs into the rows that it keeps."""
    deciding = [
        settings.to_json()["backbone"],
        state.keeps_features,
        state.model.encoder.revision,
        state.framing and state.framing.shape,
    ]
    return hash_bytes(json.dumps(deciding).encode())[:16]


def erase_from_discovery(folder: Path, keys: np.ndarray) -> None:
    """Overwrites these rows in the folder's discovery with zeros. The caller holds the lock.

    The neighbour search and the page were made from those rows, and are deleted. The rest of the
    discovery can still be accepted.
    """
    store = Store(folder, "discovery")
    if not len(keys) or not store.exists():
        return
    try:
        contents = upgrade_discovery(store.read())
    except (ValueError, FileNotFoundError):  # A damaged one is useless, and may hold those rows.
        (folder / PAGE).unlink(missing_ok=True)
        store.remove()
        return
    values, tensors = contents.values, contents.tensors
    erased: set[int] = set()
    for name in ("batch", "earlier"):
        stored_keys = tensors[f"{name}.keys"].numpy()
        is_erased = np.isin(stored_keys, keys)
        tensors[f"{name}.rows"][torch.from_numpy(is_erased)] = 0
        erased.update(stored_keys[is_erased].tolist())
    if erased:
        kept = {name: t for name, t in tensors.items() if not name.startswith("search.")}
        (folder / PAGE).unlink(missing_ok=True)
        store.write(values | {"erased": sorted({*values["erased"], *erased})}, kept)
