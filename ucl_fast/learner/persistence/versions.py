"""Converts a learner's state to and from a version, which is what `save` and `undo` keep."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.images.resize import Framing
from ucl_fast.learner.backbones import make_network
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state import refit
from ucl_fast.learner.state.blocks import Block
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.exemplar_fields import ExemplarFields
from ucl_fast.learner.state.fresh_rows import FreshRows
from ucl_fast.learner.state.ledger import GONE, NO_PLACES, Ledger, unpack_roles
from ucl_fast.learner.state.state import Reference, State
from ucl_fast.models.network import Encoder, Network, StoredBackbone, load_weights
from ucl_fast.store.parts import Part
from ucl_fast.store.tensors import select_prefix

_METRIC_TENSORS = ("scatter", "whitening")  # A prototype head measures distances with these.


@dataclass(frozen=True)
class Version:
    """A state as JSON values and unchanging tensors. docs/reference/formats.md lists them."""

    values: dict[str, Any]
    parts: dict[str, Part]
    """This maps each role, such as "head" or "encoder", to its tensors."""
    blocks: tuple[Block, ...]
    """These hold the ledger's rows."""

    @property
    def method(self) -> dict[str, Tensor]:
        """This is the method's state, as `MethodState.capture` returned it."""
        return self.tensors_of("method")

    def tensors_of(self, role: str) -> dict[str, Tensor]:
        """Returns the tensors of a part, or none if the version lacks it."""
        return self.parts[role].tensors if role in self.parts else {}

    def to_json(self, block_parts: Mapping[Block, Part]) -> dict[str, Any]:
        """Returns the values with the names of the parts, given what `serialise_blocks` made."""
        return self.values | {
            "parts": {role: part.name for role, part in self.parts.items()},
            "blocks": [block_parts[block].name for block in self.blocks],
        }

    @staticmethod
    def from_json(
        document: Mapping[str, Any], parts: Mapping[str, Part], blocks: Mapping[str, Block]
    ) -> "Version":
        """Returns the version that `to_json` described, given the parts and blocks by name."""
        return Version(
            {key: value for key, value in document.items() if key not in ("parts", "blocks")},
            {role: parts[name] for role, name in document["parts"].items()},
            tuple(blocks[name] for name in document["blocks"]),
        )


def list_part_names(document: Mapping[str, Any]) -> list[str]:
    """Returns the names of the parts and blocks that a version's JSON refers to."""
    return [*document["parts"].values(), *document["blocks"]]


def serialise_blocks(versions: Iterable[Version], folder: Path | None) -> dict[Block, Part]:
    """Returns each block as it is written, with zeros for the rows that no version holds.

    The paths of images start from `folder`, or are absolute if that is None.
    """
    needed: dict[Block, np.ndarray] = {}
    for version in versions:
        is_alive, start = unpack_roles(version.parts["marks"]) != GONE, 0
        for block in version.blocks:
            needed[block] = is_alive[start : start + len(block)] | needed.get(block, False)
            start += len(block)
    return {block: block.stored(folder, rows) for block, rows in needed.items()}


def describe_state(state: State) -> dict[str, Any]:
    """Returns everything in a state that is not a tensor, as JSON values."""
    catalogue_fields = dataclasses.fields(Catalogue)
    return {
        "framing": state.framing and dataclasses.asdict(state.framing),
        "catalogue": {f.name: getattr(state.catalogue, f.name) for f in catalogue_fields},
        "task_sizes": state.model.head.task_sizes,
        "frozen": [name for name, p in state.model.head.named_parameters() if not p.requires_grad],
        "revision": state.model.encoder.revision,
        "width": state.reference.features.shape[1],
        "is_whole": state.is_whole,
        "accepted": state.accepted,
        "keeps_old_answers": state.keeps_old_answers,
    }


def capture_version(
    state: State, method: Mapping[str, Tensor], *, is_past: bool = False
) -> Version:
    """Returns a version of the state, which later changes to the model leave alone.

    Args:
        state: The learner's state.
        method: The method's state, as `MethodState.capture` returned it.
        is_past: Whether it is for the history. It then leaves out the backbone, and also the
            head's metric if that can be fitted again from the ledger.
    """
    model, reference = state.model, state.reference
    head = dict(model.head.state_dict())
    metric = {name: head.pop(name) for name in _METRIC_TENSORS if name in head}
    parts = {"head": Part.copied(head), "marks": state.ledger.marks()}
    if method:
        parts["method"] = Part(method)
    if fields := state.exemplar_fields.to_tensors():
        parts["fields"] = _share_part(fields)
    if fresh := state.fresh.to_tensors():
        parts["fresh"] = _share_part(fresh)
    if metric and not (is_past and state.is_whole):
        parts["metric"] = _share_part(metric)
    if not is_past:
        parts["encoder"] = copy_encoder(state)
    if not state.keeps_features:
        keys = torch.from_numpy(reference.keys)
        parts["reference"] = _share_part(
            {"features": reference.features, "ids": reference.ids, "keys": keys}
        )
    return Version(describe_state(state), parts, state.ledger.blocks)


def copy_encoder(state: State) -> Part:
    """Returns a copy of the backbone's weights."""
    return Part.copied(state.model.encoder.state_dict())


def _share_part(tensors: Mapping[str, Tensor]) -> Part:
    """Returns a part that shares memory with tensors that are never changed in place."""
    return Part({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def make_blank_version(state: State, method: Mapping[str, Tensor]) -> Version:
    """Returns the version of a learner like this one that has not learned yet."""
    values = {"catalogue": dataclasses.asdict(Catalogue()), "task_sizes": [], "accepted": ""}
    parts = {"head": Part({}), "marks": Ledger().marks()}
    if method:
        parts["method"] = Part(method)
    return Version(describe_state(state) | values | {"is_whole": True}, parts, ())


def read_framing(values: Mapping[str, Any]) -> Framing | None:
    """Returns how a version's images are resized, or None for a learner of embeddings."""
    return values["framing"] and Framing(**_with_tuples(values["framing"]))


def read_catalogue(values: Mapping[str, Any]) -> Catalogue:
    """Returns a version's classes."""
    return Catalogue(**_with_tuples(values["catalogue"]))


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields with their lists, at any depth, as the tuples that JSON lost."""

    def convert(value: Any) -> Any:
        return tuple(map(convert, value)) if isinstance(value, list | tuple) else value

    return {name: convert(value) for name, value in fields.items()}


def build_network(
    settings: Settings,
    values: Mapping[str, Any],
    encoder: Mapping[str, Tensor] | Encoder,
    head: Mapping[str, Tensor],
    device: torch.device,
) -> Network:
    """Returns a version's network, given its head's weights and an encoder or that one's weights.

    Raises:
        ValueError: If the weights do not fit the backbone.
    """
    try:
        if isinstance(encoder, Encoder):
            model = Network(encoder, settings.method.make_head().to(device))
        else:
            model = make_network(settings, read_framing(values), 0, download=False)[0]
            model.encoder.mean, model.encoder.std = encoder["mean"].clone(), encoder["std"].clone()
            load_weights(model.to(device).encoder, encoder)
            model.encoder.revision = values.get("revision")
        model.head.make_room(values["task_sizes"], torch.empty(0, values["width"], device=device))
        if head:
            # A past version may lack the metric, and then keeps the new head's until it is fitted.
            metric = {k: t for k, t in model.head.state_dict().items() if k in _METRIC_TENSORS}
            load_weights(model.head, metric | dict(head))
        if head and "frozen" in values:  # Without that key, the head decides what trains.
            for name, parameter in model.head.named_parameters():
                parameter.requires_grad_(name not in values["frozen"])
    except RuntimeError as error:
        # The first five words of torch's message only say that loading failed.
        reason = " ".join(str(error).split()[5:])[:300]
        raise ValueError(f"the saved weights do not fit the backbone: {reason}") from None
    return model.eval()


def restore_without_backbone(settings: Settings, version: Version, device: torch.device) -> State:
    """Returns the state that a version holds, with an encoder that only holds its weights."""
    parts = dict(version.parts)
    tensors = parts.pop("encoder").tensors
    backbone = StoredBackbone(select_prefix(tensors, "backbone"))
    mean, std = (tensors[name].to(device, copy=True) for name in ("mean", "std"))
    encoder = Encoder(backbone, mean, std, version.values.get("revision"))
    return restore_version(settings, replace(version, parts=parts), device, encoder)


@torch.inference_mode(False)
def restore_version(
    settings: Settings, version: Version, device: torch.device, encoder: Encoder | None = None
) -> State:
    """Returns the state that a version holds. `encoder` is used if the version has no backbone."""
    values, parts = version.values, {role: part.tensors for role, part in version.parts.items()}
    head, backbone = parts["head"] | parts.get("metric", {}), parts.get("encoder") or encoder
    assert backbone is not None
    model, catalogue = (
        build_network(settings, values, backbone, head, device),
        read_catalogue(values),
    )
    ledger, reference = Ledger.from_parts(version.blocks, version.parts["marks"]), None
    if catalogue.learned and values["is_whole"] and "metric" not in parts:
        refit.refit_head(model, catalogue, ledger, NO_PLACES)
    if stored := parts.get("reference"):
        features, ids = (stored[name].to(device, copy=True) for name in ("features", "ids"))
        reference = Reference(features, ids, stored["keys"].numpy())
    fields = ExemplarFields.from_tensors(parts.get("fields", {}))
    state = State.build(
        settings,
        model,
        read_framing(values),
        catalogue,
        ledger,
        reference,
        values["is_whole"],
        fields,
        fresh=FreshRows.from_tensors(parts.get("fresh", {})),
        keeps_old_answers=values.get("keeps_old_answers", True),  # Earlier formats lack the key.
    )
    return replace(state, accepted=values["accepted"])
