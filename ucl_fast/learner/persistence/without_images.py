"""A learner's state with ids in place of its images. With the images, it can be restored.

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
from ucl_fast.learner.state.ledger import Index, Keyed, Ledger, file_array, keys_of
from ucl_fast.learner.state.state import Reference, State, read_rows
from ucl_fast.store.files import section
from ucl_fast.store.parts import as_bytes, from_bytes

_COLUMNS = "labels", "batches", "roles", "ranks"


def without_images(state: State) -> dict[str, Tensor]:
    """Returns the weights, and the ids and labels of the rows that later tasks and detectors use.

    Those are the rows that the learner stores and, where the backbone trains, the rows that
    detectors are fitted on. docs/reference/formats.md lists the tensors.
    """
    ledger = state.ledger
    stored = np.flatnonzero(ledger.alive & ledger.has_values)
    tensors = {
        "values": as_bytes(versions.values_of(state)),
        **state.model.state_dict(),
        "stored.images": torch.from_numpy(ledger.keys[stored]),
        **{f"stored.{name}": torch.from_numpy(getattr(ledger, name)[stored]) for name in _COLUMNS},
    }
    if not state.keeps_features:
        tensors["reference.images"] = torch.from_numpy(state.reference.keys)
        tensors["reference.labels"] = state.reference.ids.int()
    return tensors


@torch.inference_mode(False)
def with_images(
    tensors: Mapping[str, Tensor], source: Source, settings: Settings, device: torch.device
) -> State:
    """Restores the state that `without_images` described, from a source that has its images."""
    values = from_bytes(tensors["values"])
    framing = versions.framing_of(values)
    like = torch.empty(0, values["width"], device=device)
    encoder, head = section(tensors, "encoder"), section(tensors, "head")
    model = versions.network_of(settings, values, encoder, head, like)
    inputs = torch.cat([rows.values.cpu() for rows in read_rows(source, framing, None)])
    find = Index(keys_of(inputs))

    def rows_with(keys: np.ndarray) -> Rows:
        places = find(keys)
        if missing := int((places < 0).sum()):
            raise ValueError(f"the data lacks {missing} of the images that the learner was given")
        return Rows(inputs[torch.from_numpy(places)], are_features=framing is None)

    keys = tensors["stored.images"].numpy()
    rows, reference = rows_with(keys), None
    if settings.keeps_features:
        rows = Rows(model.encoder.features_of(rows), are_features=True)
    else:
        fitted = tensors["reference.images"].numpy()
        labels = tensors["reference.labels"].to(device, torch.int64)
        reference = Reference(model.encoder.features_of(rows_with(fitted)), labels, fitted)
    ledger = Ledger().added(
        Keyed(rows, keys, file_array(None, len(keys))),
        *(tensors[f"stored.{name}"].numpy() for name in _COLUMNS),
    )
    catalogue = versions.catalogue_of(values)
    return State.of(settings, model, framing, catalogue, ledger, reference, values["is_whole"])
