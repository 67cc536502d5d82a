"""A learner's state, and a discovery, as JSON values and tensors. docs/formats.md lists them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ucl_fast.data.framing import Framing
from ucl_fast.learner.backbones import make_network
from ucl_fast.learner.catalogue import Catalogue
from ucl_fast.learner.discovering import Discovery
from ucl_fast.learner.memory import ExemplarMemory
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state import State, knowledge_of
from ucl_fast.models.network import Network, load_weights
from ucl_fast.ops.inputs import as_tensor
from ucl_fast.store.files import Bundle, differences, locked, section


def flatten(state: State) -> tuple[dict[str, Any], dict[str, Tensor]]:
    values = {
        "framing": state.framing and dataclasses.asdict(state.framing),
        "catalogue": dataclasses.asdict(state.catalogue),
        "task_sizes": state.model.head.task_sizes,
        "revision": state.model.encoder.revision,
    }
    return values, {
        **state.model.state_dict(prefix="model."),
        **_exemplars(state),
        "memory.ids": state.memory.labels,
        "held_out.rows": state.held_out,
        "held_out.ids": state.held_out_ids,
        "reference.features": state.knowledge.features,
        "reference.labels": state.knowledge.labels,
    }


def _exemplars(state: State) -> dict[str, Tensor]:
    """Features that are among the reference rows are stored as their places there."""
    rows = state.memory.images
    if state.keeps_features and len(rows):
        known = {
            row.tobytes(): i for i, row in enumerate(state.knowledge.features.numpy(force=True))
        }
        places = [known.get(row.tobytes(), -1) for row in rows.numpy(force=True)]
        if min(places) >= 0:
            return {"memory.places": torch.tensor(places)}
    return {"memory.rows": rows}


@torch.inference_mode(False)
def rebuild(
    settings: Settings, values: Mapping[str, Any], held: Mapping[str, Tensor], device: torch.device
) -> State:
    unread = "reference.logits"  # format 1 has them; the head gives them again
    tensors = {name: t.to(device, copy=True) for name, t in held.items() if name != unread}
    framing = values["framing"] and Framing(**{k: _frozen(v) for k, v in values["framing"].items()})
    catalogue = Catalogue(**{key: _frozen(value) for key, value in values["catalogue"].items()})
    features = tensors["reference.features"]
    model = make_network(settings, framing, 0, download=False)[0].to(device).eval()
    _load_weights(model, section(tensors, "model"), values["task_sizes"], features)
    model.encoder.revision = values.get("revision")
    rows = features[tensors["memory.places"]] if "memory.places" in held else tensors["memory.rows"]
    memory = ExemplarMemory(settings.capacity(len(catalogue.learned)))
    return State(
        settings.keeps_features, model, framing, catalogue,
        memory.holding(rows, tensors["memory.ids"], list(catalogue.learned)),
        tensors["held_out.rows"], tensors["held_out.ids"],
        knowledge_of(model, features, tensors["reference.labels"]),
    )  # fmt: skip


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _load_weights(
    model: Network, weights: dict[str, Tensor], task_sizes: list[int], features: Tensor
) -> None:
    model.head.make_room(task_sizes, features)
    try:
        model.encoder.mean, model.encoder.std = weights["encoder.mean"], weights["encoder.std"]
        load_weights(model, weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split()[5:])[:300]
        raise ValueError(f"the saved weights do not fit the backbone: {reason}") from None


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


def save_learner(
    folder: Path, settings: Settings, state: State, ancestors: set[str], overwrite: bool
) -> None:
    """Replaces only a state whose checksum is among `ancestors`, which it adds this one's to."""
    bundle, (values, tensors) = Bundle(folder, "learner"), flatten(state)
    values, content = bundle.prepare({"settings": settings.stored(), **values}, tensors)
    with locked(folder):
        if not overwrite and bundle.exists():
            theirs = bundle.read_values()
            if theirs["checksum"] not in (*ancestors, values["checksum"]):
                other = differences(values["settings"], theirs["settings"])
                what = f"another {other}" if other else "other classes or weights"
                raise FileExistsError(
                    f"{folder} holds a learner with {what}, which this one was not loaded from; "
                    "choose another folder, or pass overwrite=True"
                )
        ancestors.add(values["checksum"])  # first, since a write that fails may have landed
        bundle.write(values, content)


def save_discovery(folder: Path, found: Discovery) -> None:
    bundle = Bundle(folder, "discovery")
    values = {
        "members": list(found.members.items()),
        "nearest_known": list(found.nearest_known.items()),
        "files": found.files,
        "learner": found._fingerprint,
    }
    tensors = {name: as_tensor(getattr(found, name), name) for name in ("labels", "scores")}
    with locked(folder):
        bundle.write(*bundle.prepare(values, {**tensors, "rows": found._rows}))


def load_discovery(folder: Path) -> Discovery:
    bundle = Bundle(folder, "discovery")
    if not bundle.exists():
        raise FileNotFoundError(f"{folder} holds no discovery; run discover first")
    values, tensors = bundle.read()
    labels, members = tensors["labels"], dict(values["members"])
    is_novel = (labels < 0) | torch.isin(labels, labels.new_tensor(list(members)))
    return Discovery(
        labels.numpy(), is_novel.numpy(), tensors["scores"].numpy(), list(members), members,
        dict(values["nearest_known"]), values["files"], tensors["rows"], values["learner"],
    )  # fmt: skip
