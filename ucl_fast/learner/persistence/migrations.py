"""Learners, checkpoints and discoveries of earlier formats, as today's objects."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.rows import Rows
from ucl_fast.learner.novelty.discover import Discovery, Group, completed
from ucl_fast.learner.persistence import versions
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.history import Past
from ucl_fast.learner.state.ledger import HELD_OUT, Index, Keyed, Ledger, file_array, keys_of
from ucl_fast.learner.state.state import Reference, State
from ucl_fast.store.files import digest, section


def _keyed(values: Tensor) -> Keyed:
    return Keyed(Rows(values, values.ndim == 2), keys_of(values), file_array(None, len(values)))


@torch.inference_mode(False)
def old_state(
    settings: Settings, values: Mapping[str, Any], held: Mapping[str, Tensor], device: torch.device
) -> State:
    """Those formats kept the exemplars, the held-out rows and the latest task, and no files."""
    catalogue, features = versions.catalogue_of(values), held["reference.features"]
    weights = (section(held, f"model.{half}") for half in ("encoder", "head"))
    model = versions.network_of(settings, values, next(weights), next(weights), features.to(device))
    ids, own_ids = np.array(catalogue.learned)[held["reference.labels"].numpy()], held["memory.ids"]
    own = features[held["memory.places"]] if "memory.places" in held else held["memory.rows"]
    exemplars, labels, ledger, reference = _keyed(own), own_ids.numpy(), Ledger(), None
    turns = np.arange(len(labels)) - (len(labels) - 1 - Index(labels[::-1])(labels))
    if settings.keeps_features:
        ledger = ledger.added(rows := _keyed(features), ids, 1)
        # With its label, since one row may be in two classes.
        places = Index(rows.keys ^ ids)(exemplars.keys ^ labels)
        ledger = ledger.marked(places[places >= 0], ranks=turns[places >= 0])
        exemplars, labels, turns = exemplars[places < 0], labels[places < 0], turns[places < 0]
    else:
        unknown = np.full(len(ids), -1)
        reference = Reference(features.to(device), torch.from_numpy(ids).to(device), unknown)
    ledger = ledger.added(exemplars, labels, 1, ranks=turns)
    ledger = ledger.added(_keyed(held["held_out.rows"]), held["held_out.ids"].numpy(), 1, HELD_OUT)
    return State.of(
        settings, model, versions.framing_of(values), catalogue, ledger, reference, False
    )


def with_history_of_today(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives a learner before format 4 ids for its changes, and the discoveries that it took in."""
    if values["format"] >= 4:
        return values
    history, tokens = [], dict[str, None]()
    for number, past in enumerate(values.get("history", ()), 1):
        tokens[past["before"]["accepted"]] = None
        change_id = f"{number}-{digest(json.dumps(past).encode())[:8]}"
        history.append(past | {"id": change_id, "remembered": [*filter(None, tokens)]})
    tokens[values.get("accepted", "")] = None
    added = {"history": history, "changes": len(history), "remembered": [*filter(None, tokens)]}
    return {**values, **added}


def with_removed_rows(history: tuple[Past, ...], latest: versions.Version) -> tuple[Past, ...]:
    """Gives the changes of format 3 the rows that they removed. An accept only ages rows out."""

    def keys(version: versions.Version) -> np.ndarray:
        ledger = Ledger.from_parts(version.blocks, version.parts["marks"])
        return ledger.keys[ledger.alive]

    return tuple(
        past
        if past.change.what.startswith(("accept", "reject"))
        else past.removing(np.setdiff1d(keys(past.version), keys(after)))
        for past, after in zip(history, [*(p.version for p in history[1:]), latest], strict=False)
    )


def old_discovery(values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Discovery:
    """Only the rows of the proposed classes were kept. The others go by their numbers."""
    labels, members = tensors["labels"].numpy(), dict(values["members"])
    is_new, nearest = np.isin(labels, [*members]), dict(values["nearest_known"])
    rows, keys = _keyed(tensors["rows"]), np.arange(len(labels))
    keys[is_new] = rows.keys
    groups = {
        c: Group([*dict.fromkeys(keys[own].tolist())], nearest[c]) for c, own in members.items()
    }
    found = Discovery(
        labels, is_new | (labels < 0), tensors["scores"].numpy(), [*members], members, nearest,
        values["files"], rows, values["learner"], keys, np.full(len(labels), np.nan),
        np.full(len(labels), -1), groups,
    )  # fmt: skip
    return completed(found, labels, rows[np.empty(0, np.int64)])
