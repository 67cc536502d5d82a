"""Upgrades learners, checkpoints and discoveries of earlier formats as they are read.

Each function takes what a store held, and returns what today's format would have held. No other
code for learners looks at a format number. docs/reference/formats.md describes each format.

A learner of format 1 keeps its answers: it resizes images as it always has, reads 16-bit files on a
scale of 0 to 65,535, and has a memory of fixed size.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.rows import Rows
from ucl_fast.learner.persistence.versions import Version, list_part_names
from ucl_fast.learner.state.blocks import Block
from ucl_fast.learner.state.ledger import (
    HELD_OUT,
    KeyedRows,
    KeyIndex,
    Ledger,
    file_array,
    hash_rows,
)
from ucl_fast.store.checksums import hash_bytes
from ucl_fast.store.parts import Part
from ucl_fast.store.store import Contents
from ucl_fast.store.tensors import select_prefix


@dataclass(frozen=True)
class StoredLearner:
    """A learner's JSON values and the parts that they name, as in today's format."""

    values: dict[str, Any]
    parts: dict[str, Part]
    has_relative_paths: bool = True
    """Whether the paths of its images start from the learner's folder."""
    has_all_rows: bool = True
    """Whether it records every row that was learned."""


def upgrade_learner(contents: Contents) -> StoredLearner:
    """Returns a saved learner of any format as one of today's."""
    number, values = contents.values["format"], upgrade_history(contents.values)
    if number <= 2:
        values, parts = _split_into_parts(values, contents.tensors)
        return StoredLearner(values, parts, has_all_rows=False)
    if number == 3:
        values, parts = _add_removed_rows(values, contents.parts)
        return StoredLearner(values, parts, has_relative_paths=False)
    return StoredLearner(values, contents.parts)


def upgrade_history(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a learner's JSON with the history of format 4, and needs none of its tensors.

    Earlier formats lack the changes' ids and count, and the discoveries that were remembered.
    """
    if values["format"] >= 4:
        return dict(values)
    history = []
    tokens: dict[str, None] = {}  # These are the accepted discoveries, in order.
    for number, change in enumerate(values.get("history", ()), 1):
        tokens[change["before"]["accepted"]] = None
        change_id = f"{number}-{hash_bytes(json.dumps(change).encode())[:8]}"
        history.append(change | {"id": change_id, "remembered": [*filter(None, tokens)]})
    tokens[values.get("accepted", "")] = None
    added = {"history": history, "changes": len(history), "remembered": [*filter(None, tokens)]}
    return {**values, **added}


def upgrade_checkpoint(values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> StoredLearner:
    """Returns the learner in a checkpoint of any format. Its parts lie in one file there."""
    if values["format"] <= 2:
        upgraded, parts = _split_into_parts(values, tensors)
        return StoredLearner(upgraded, parts, has_relative_paths=False, has_all_rows=False)
    parts = {name: Part(select_prefix(tensors, name)) for name in list_part_names(values)}
    return StoredLearner(dict(values), parts, has_relative_paths=False)


def upgrade_discovery(contents: Contents) -> Contents:
    """Returns a discovery of any format as one of today's.

    Format 2 has absolute paths, which today's format allows too.
    """
    if contents.values["format"] == 1:
        contents = _upgrade_first_discovery(contents.values, contents.tensors)
    defaults: dict[str, Any] = {"row_kind": None, "erased": [], "changes": 0}
    return Contents(defaults | contents.values, contents.tensors)


@torch.inference_mode(False)
def _split_into_parts(
    values: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Part]]:
    """Returns the values and the parts of a learner of format 1 or 2, which had one tensor file.

    Those formats kept only the exemplars, the held-out rows and the latest task's features.
    """
    features = tensors["reference.features"]
    class_ids = np.array(values["catalogue"]["learned"])[tensors["reference.labels"].numpy()]
    if "memory.places" in tensors:
        exemplars = _with_keys(features[tensors["memory.places"]])
    else:
        exemplars = _with_keys(tensors["memory.rows"])
    labels = tensors["memory.ids"].numpy()
    # A class's exemplars are stored together, in the order in which they were picked.
    class_starts = len(labels) - 1 - KeyIndex(labels[::-1])(labels)
    ranks = np.arange(len(labels)) - class_starts
    held_out = _with_keys(tensors["held_out.rows"])

    parts = {role: Part(select_prefix(tensors, f"model.{role}")) for role in ("encoder", "head")}
    ledger = Ledger()
    if exemplars.rows.are_features or held_out.rows.are_features:  # The backbone is frozen.
        latest_task = _with_keys(features)
        ledger = ledger.with_rows(latest_task, class_ids, 1)
        # An exemplar is looked up with its label, since one row may be in two classes.
        places = KeyIndex(latest_task.keys ^ class_ids)(exemplars.keys ^ labels)
        is_older = places < 0
        ledger = ledger.with_marks(places[~is_older], ranks=ranks[~is_older])
        exemplars, labels, ranks = exemplars[is_older], labels[is_older], ranks[is_older]
    else:
        ids, unknown_keys = torch.from_numpy(class_ids), torch.full((len(class_ids),), -1)
        parts["reference"] = Part({"features": features, "ids": ids, "keys": unknown_keys})
    ledger = ledger.with_rows(exemplars, labels, 1, ranks=ranks)
    ledger = ledger.with_rows(held_out, tensors["held_out.ids"].numpy(), 1, HELD_OUT)
    parts["marks"] = ledger.marks()

    # These parts are never written under these names, so the names need not be hashes.
    blocks = {
        f"block-{place}": block.stored(None, np.ones(len(block), bool))
        for place, block in enumerate(ledger.blocks)
    }
    added = {
        "width": features.shape[1],
        "is_whole": False,
        "accepted": "",
        "parts": {role: role for role in parts},
        "blocks": [*blocks],
    }
    return {**values, **added}, parts | blocks


def _add_removed_rows(
    values: Mapping[str, Any], parts: Mapping[str, Part]
) -> tuple[dict[str, Any], dict[str, Part]]:
    """Gives each change of a learner of format 3 a part with the rows that it removed."""
    blocks = {name: Block(part) for name, part in parts.items()}

    def keys_in(document: Mapping[str, Any]) -> np.ndarray:
        version = Version.from_json(document, parts, blocks)
        ledger = Ledger.from_parts(version.blocks, version.parts["marks"])
        return ledger.keys[ledger.alive]

    states = [*(change["before"] for change in values["history"]), values]
    history, added = [], {}
    for change, before, after in zip(values["history"], states, states[1:], strict=False):
        # The rows that these changes lose have only aged out of the pool.
        is_discovery = change["what"].startswith(("accept", "reject"))
        if not is_discovery and len(keys := np.setdiff1d(keys_in(before), keys_in(after))):
            removed = Part({"keys": torch.from_numpy(keys)})
            added[removed.name] = removed
            before = {**before, "parts": before["parts"] | {"removed": removed.name}}
        history.append(change | {"before": before})
    return {**values, "history": history}, {**parts, **added}


def _upgrade_first_discovery(values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Contents:
    """Upgrades a discovery of format 1, which kept only the rows of the proposed classes.

    The batch's other rows get their positions as their ids.
    """
    labels, members = tensors["labels"].numpy(), dict(values["members"])
    proposed_rows, proposed_keys = tensors["rows"], torch.from_numpy(hash_rows(tensors["rows"]))
    keys = np.arange(len(labels))
    keys[np.isin(labels, [*members])] = proposed_keys.numpy()
    nearest_known = dict(values["nearest_known"])
    groups = [
        {"rows": [*dict.fromkeys(keys[places].tolist())], "nearest_known": nearest_known[label]}
        for label, places in members.items()
    ]
    upgraded_values = {
        **{key: values[key] for key in ("members", "files", "learner")},
        "groups": groups,
        "watch": [],
        "copies": [],
        "fineness": 0.0,
        "batch_paths": None,
        "earlier_paths": None,
    }
    upgraded_tensors = {
        "labels": tensors["labels"],
        "scores": tensors["scores"],
        "rows": torch.from_numpy(keys),
        "p_values": torch.full((len(labels),), torch.nan, dtype=torch.float64),
        "runners_up": torch.full((len(labels),), -1),
        "batch.rows": proposed_rows,
        "batch.keys": proposed_keys,
        "earlier.rows": proposed_rows[:0],
        "earlier.keys": proposed_keys[:0],
    }
    return Contents(upgraded_values, upgraded_tensors)


def _with_keys(rows: Tensor) -> KeyedRows:
    """Returns features or images with their ids, and with no files."""
    are_features = rows.ndim == 2
    return KeyedRows(Rows(rows, are_features), hash_rows(rows), file_array(None, len(rows)))
