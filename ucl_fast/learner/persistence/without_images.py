"""Stores a learner's state with ids in place of its images, and restores it given the images.

An id is a hash of an image's pixels, so the images may come back in any order.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.base import Source
from ucl_fast.data.rows import Rows
from ucl_fast.learner.persistence import versions
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.exemplar_fields import ExemplarFields
from ucl_fast.learner.state.ledger import KeyedRows, KeyIndex, Ledger, file_array, hash_rows
from ucl_fast.learner.state.state import Reference, State, read_rows
from ucl_fast.store.tensors import add_prefix, json_to_tensor, select_prefix, tensor_to_json


def strip_images(state: State) -> dict[str, Tensor]:
    """Returns the weights, and the ids and labels of the rows that later tasks and detectors use.

    Those are the rows that the learner stores and, where the backbone trains, the rows that
    detectors are fitted on. docs/reference/formats.md lists the tensors.
    """
    ledger = state.ledger
    stored = np.flatnonzero(ledger.alive & ledger.has_values)
    tensors = {
        "values": json_to_tensor(versions.describe_state(state)),
        **state.model.state_dict(),
        "stored.images": torch.from_numpy(ledger.keys[stored]),
        "stored.labels": torch.from_numpy(ledger.labels[stored]),
        "stored.batches": torch.from_numpy(ledger.batches[stored]),
        "stored.roles": torch.from_numpy(ledger.roles[stored]),
        "stored.ranks": torch.from_numpy(ledger.ranks[stored]),
        **add_prefix(state.exemplar_fields.to_tensors(), "fields"),
    }
    if not state.keeps_features:
        tensors["reference.images"] = torch.from_numpy(state.reference.keys)
        tensors["reference.labels"] = state.reference.ids.int()
    return tensors


@torch.inference_mode(False)
def restore_with_images(
    tensors: Mapping[str, Tensor], source: Source, settings: Settings, device: torch.device
) -> State:
    """Returns the state that `strip_images` described, from a source that has its images.

    Raises:
        ValueError: If the source lacks some of them.
    """
    values = tensor_to_json(tensors["values"])
    framing = versions.read_framing(values)
    encoder, head = select_prefix(tensors, "encoder"), select_prefix(tensors, "head")
    model = versions.build_network(settings, values, encoder, head, device)
    inputs = torch.cat([rows.values.cpu() for rows in read_rows(source, framing, None)])
    find = KeyIndex(hash_rows(inputs))

    def find_rows(keys: np.ndarray) -> Rows:
        places = find(keys)
        if missing := int((places < 0).sum()):
            raise ValueError(f"the data lacks {missing} of the images that the learner was given")
        return Rows(inputs[torch.from_numpy(places)], are_features=framing is None)

    keys = tensors["stored.images"].numpy()
    rows, reference = find_rows(keys), None
    if settings.keeps_features:
        rows = Rows(model.encoder.features_of(rows), are_features=True)
    else:
        reference_keys = tensors["reference.images"].numpy()
        labels = tensors["reference.labels"].to(device, torch.int64)
        features = model.encoder.features_of(find_rows(reference_keys))
        reference = Reference(features, labels, reference_keys)
    ledger = Ledger().with_rows(
        KeyedRows(rows, keys, file_array(None, len(keys))),
        *(tensors[f"stored.{name}"].numpy() for name in ("labels", "batches", "roles", "ranks")),
    )
    catalogue = versions.read_catalogue(values)
    fields = ExemplarFields.from_tensors(select_prefix(tensors, "fields"))
    return State.build(
        settings, model, framing, catalogue, ledger, reference, values["is_whole"], fields
    )
