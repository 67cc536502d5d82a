"""A state as JSON values and parts: what a save writes, and what `undo` goes back to."""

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
from ucl_fast.learner.edits.relabel import NO_PLACES
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state import refit as upkeep
from ucl_fast.learner.state.blocks import Block
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.ledger import GONE, Ledger, roles_in
from ucl_fast.learner.state.state import Reference, State
from ucl_fast.models.network import Encoder, Network, load_weights
from ucl_fast.store.parts import Part

_METRIC = ("scatter", "whitening")
_CATALOGUE = dataclasses.fields(Catalogue)


@dataclass(frozen=True)
class Version:
    """docs/reference/formats.md lists the values and the parts."""

    values: dict[str, Any]
    parts: dict[str, Part]
    blocks: tuple[Block, ...]

    @property
    def method(self) -> dict[str, Tensor]:
        """What `MethodState.capture` gave."""
        return self.parts["method"].tensors if "method" in self.parts else {}

    def described(self, stored: Mapping[Block, Part]) -> dict[str, Any]:
        parts = {role: part.name for role, part in self.parts.items()}
        return self.values | {"parts": parts, "blocks": [stored[b].name for b in self.blocks]}

    @staticmethod
    def of(
        described: Mapping[str, Any], parts: Mapping[str, Part], blocks: Mapping[str, Block]
    ) -> "Version":
        return Version(
            {key: value for key, value in described.items() if key not in ("parts", "blocks")},
            {role: parts[name] for role, name in described["parts"].items()},
            tuple(blocks[name] for name in described["blocks"]),
        )


def stored_blocks(versions: Iterable[Version], folder: Path | None) -> dict[Block, Part]:
    """Returns each block as it is written, without the rows that none of the versions holds."""
    needed: dict[Block, np.ndarray] = {}
    for version in versions:
        alive, start = roles_in(version.parts["marks"]) != GONE, 0
        for block in version.blocks:
            needed[block] = alive[start : (start := start + len(block))] | needed.get(block, False)
    return {block: block.stored(folder, rows) for block, rows in needed.items()}


def values_of(state: State) -> dict[str, Any]:
    """Returns all of a state that is not a tensor, as JSON values."""
    return {
        "framing": state.framing and dataclasses.asdict(state.framing),
        "catalogue": {f.name: getattr(state.catalogue, f.name) for f in _CATALOGUE},
        "task_sizes": state.model.head.task_sizes,
        "frozen": [name for name, p in state.model.head.named_parameters() if not p.requires_grad],
        "revision": state.model.encoder.revision,
        "width": state.reference.features.shape[1],
        "is_whole": state.is_whole,
        "accepted": state.accepted,
    }


def version_of(state: State, method: Mapping[str, Tensor], *, is_past: bool = False) -> Version:
    """A past one leaves out the backbone, and the metric if the ledger gives that again."""
    model, reference = state.model, state.reference
    head = dict(model.head.state_dict())
    metric = {name: head.pop(name) for name in _METRIC if name in head}
    parts = {"head": Part.copied(head), "marks": state.ledger.marks()}
    if method:
        parts["method"] = Part(method)
    if metric and not (is_past and state.is_whole):
        parts["metric"] = _shared(metric)
    if not is_past:
        parts["encoder"] = encoder_part(state)
    if not state.keeps_features:
        keys = torch.from_numpy(reference.keys)
        parts["reference"] = _shared(
            {"features": reference.features, "ids": reference.ids, "keys": keys}
        )
    return Version(values_of(state), parts, state.ledger.blocks)


def encoder_part(state: State) -> Part:
    return Part.copied(state.model.encoder.state_dict())


def _shared(tensors: Mapping[str, Tensor]) -> Part:
    """For tensors that are replaced and never changed."""
    return Part({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


def blank_version(state: State, method: Mapping[str, Tensor]) -> Version:
    """As before this learner's first task."""
    values = {"catalogue": dataclasses.asdict(Catalogue()), "task_sizes": [], "accepted": ""}
    parts = {"head": Part({}), "marks": Ledger().marks()}
    if method:
        parts["method"] = Part(method)
    return Version(values_of(state) | values | {"is_whole": True}, parts, ())


def framing_of(values: Mapping[str, Any]) -> Framing | None:
    return values["framing"] and Framing(**{k: _frozen(v) for k, v in values["framing"].items()})


def catalogue_of(values: Mapping[str, Any]) -> Catalogue:
    return Catalogue(**{key: _frozen(value) for key, value in values["catalogue"].items()})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def network_of(
    settings: Settings,
    values: Mapping[str, Any],
    encoder: Mapping[str, Tensor] | Encoder,
    head: Mapping[str, Tensor],
    like: Tensor,
) -> Network:
    """On the device of `like`, which is as wide as the features."""
    try:
        if isinstance(encoder, Encoder):
            model = Network(encoder, settings.method.make_head().to(like.device))
        else:
            model = make_network(settings, framing_of(values), 0, download=False)[0]
            model.encoder.mean, model.encoder.std = encoder["mean"].clone(), encoder["std"].clone()
            load_weights(model.to(like.device).encoder, encoder)
            model.encoder.revision = values.get("revision")
        model.head.make_room(values["task_sizes"], like)
        if head:
            own = {name: t for name, t in model.head.state_dict().items() if name in _METRIC}
            load_weights(model.head, own | dict(head))
        if head and "frozen" in values:  # earlier formats leave it to the head
            for name, parameter in model.head.named_parameters():
                parameter.requires_grad_(name not in values["frozen"])
    except RuntimeError as error:
        reason = " ".join(str(error).split()[5:])[:300]
        raise ValueError(f"the saved weights do not fit the backbone: {reason}") from None
    return model.eval()


@torch.inference_mode(False)
def state_of(
    settings: Settings, version: Version, device: torch.device, encoder: Encoder | None = None
) -> State:
    """`encoder` serves if the version has none."""
    values, parts = version.values, {role: part.tensors for role, part in version.parts.items()}
    like = torch.empty(0, values["width"], device=device)
    head, weights = parts["head"] | parts.get("metric", {}), parts.get("encoder") or encoder
    assert weights is not None
    model, catalogue = network_of(settings, values, weights, head, like), catalogue_of(values)
    ledger, reference = Ledger.from_parts(version.blocks, version.parts["marks"]), None
    if catalogue.learned and values["is_whole"] and "metric" not in parts:
        upkeep.refit(model, catalogue, ledger, NO_PLACES)
    if held := parts.get("reference"):
        features, ids = (held[name].to(device, copy=True) for name in ("features", "ids"))
        reference = Reference(features, ids, held["keys"].numpy())
    state = State.of(
        settings, model, framing_of(values), catalogue, ledger, reference, values["is_whole"]
    )
    return replace(state, accepted=values["accepted"])
