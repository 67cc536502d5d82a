"""The last discovery in a learner's folder. docs/reference/formats.md describes the files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ucl_fast.data.rows import Rows
from ucl_fast.learner.novelty.discover import Discovery, Group, completed
from ucl_fast.learner.persistence import migrations as migration
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.ledger import Keyed, file_array, keys_of
from ucl_fast.learner.state.state import State
from ucl_fast.ops.inputs import as_tensor
from ucl_fast.store import paths
from ucl_fast.store.files import Bundle, digest, section

PAGE = "discovery.html"
_ARRAYS = "scores", "rows", "p_values", "runners_up"


def packed_discovery(
    folder: Path, found: Discovery, state: State, settings: Settings
) -> tuple[dict[str, Any], bytes]:
    """Returns what `Bundle.write` takes: the discovery as it was proposed, without any edits."""
    values = {
        "members": list(found.members.items()),
        "groups": [vars(group) for group in found.groups.values()],
        "watch": [vars(group) for group in found.watch],
        "copies": list(found.copies.items()),
        "files": found.files,
        "fineness": found.fineness,
        "learner": found._fingerprint,
        "row_kind": _row_kind(state, settings),
        "erased": found._erased,
        "changes": found._n_changes,
    }
    tensors = {name: as_tensor(getattr(found, name), name) for name in _ARRAYS}
    tensors["labels"] = as_tensor(found._labels, "labels")
    tensors |= {f"search.{name}": tensor for name, tensor in found._search.items()}
    for name, rows in {"batch": found._rows, "earlier": found._earlier}.items():
        assert rows is not None
        values[f"{name}_paths"] = paths.from_folder(rows.files, folder) if any(rows.files) else None
        tensors |= {f"{name}.rows": rows.rows.values, f"{name}.keys": torch.from_numpy(rows.keys)}
    return Bundle(folder, "discovery").prepare(values, tensors)


def _row_kind(state: State, settings: Settings) -> str:
    """Returns a fingerprint of what makes the rows that a learner keeps out of its inputs."""
    made = [
        settings.stored()["backbone"],
        state.keeps_features,
        state.model.encoder.revision,
    ]
    side = state.framing and state.framing.shape
    return digest(json.dumps([*made, side]).encode())[:16]


def is_of_this_learner(folder: Path, found: Discovery, state: State, settings: Settings) -> bool:
    """Returns whether the learner can take the rows of the folder's discovery into its pool."""
    stored, rows = Bundle(folder, "discovery").read_values(), found._rows.rows
    if stored.get("row_kind") not in (None, _row_kind(state, settings)):
        return False
    if not state.keeps_features:
        return state.framing is not None and rows.values.shape[1:] == state.framing.shape
    return rows.are_features and (state.is_blank or rows.values.shape[1] == state.width)


def load_discovery(folder: Path) -> Discovery:
    bundle = Bundle(folder, "discovery")
    if not bundle.exists():
        raise FileNotFoundError(f"{folder} holds no discovery; run discover first")
    values, tensors = bundle.read()
    if values["format"] == 1:
        return migration.old_discovery(values, tensors)

    def held(name: str) -> Keyed:
        rows, keys = tensors[f"{name}.rows"], tensors[f"{name}.keys"].numpy()
        files = (listed := values[f"{name}_paths"]) and paths.whole(listed, folder)
        return Keyed(Rows(rows, rows.ndim == 2), keys, file_array(files, len(keys)))

    labels, members = tensors["labels"].numpy(), dict(values["members"])
    groups = {label: Group(**own) for label, own in zip(members, values["groups"], strict=True)}
    scores, *arrays = (tensors[name].numpy() for name in _ARRAYS)
    found = Discovery(
        labels, (labels < 0) | np.isin(labels, [*members]), scores, [*members], members,
        {label: group.nearest_known for label, group in groups.items()}, values["files"],
        held("batch"), values["learner"], arrays[0], arrays[1], arrays[2], groups,
        [Group(**own) for own in values["watch"]], copies=dict(values["copies"]),
        fineness=values["fineness"], _search=section(tensors, "search"),
        _erased=tuple(values.get("erased", ())), _n_changes=values.get("changes", 0),
    )  # fmt: skip
    return completed(found, labels, held("earlier"))


def erase_from_discovery(folder: Path, keys: np.ndarray) -> None:
    """Overwrites these rows in the folder's discovery. The caller holds the folder's lock.

    The search and the page were made from them, and go too. The rest can still be accepted.
    """
    bundle = Bundle(folder, "discovery")
    if not len(keys) or not bundle.exists():
        return
    try:
        values, tensors = bundle.read()
        # Format 1 has no ids, and holds only rows that were to be learned.
        goes = values["format"] == 1 and bool(np.isin(keys_of(tensors["rows"]), keys).any())
    except (ValueError, FileNotFoundError):  # it is of no use, and may hold those rows
        goes = True
    if goes:
        (folder / PAGE).unlink(missing_ok=True)
        bundle.remove()
    if goes or values["format"] == 1:
        return
    erased: set[int] = set()
    for name in ("batch", "earlier"):
        own = tensors[f"{name}.keys"].numpy()
        tensors[f"{name}.rows"][torch.from_numpy(np.isin(own, keys))] = 0
        erased |= {*np.intersect1d(own, keys).tolist()}
    if erased:
        kept = {name: t for name, t in tensors.items() if not name.startswith("search.")}
        values["erased"] = sorted({*values.get("erased", ()), *erased})
        (folder / PAGE).unlink(missing_ok=True)
        bundle.write(*bundle.prepare(values, kept))
