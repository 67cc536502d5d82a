"""The rows that a ranking works on: from a model, from its stored outputs, or from a learner."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ucl_fast.data.arrays import Archive, label_vector
from ucl_fast.data.open import labelled_batches, open_source
from ucl_fast.data.rows import Progress, Rows
from ucl_fast.detectors.core.hooks import HookedModel
from ucl_fast.detectors.core.linear import recovered_head
from ucl_fast.detectors.core.models import Model, device_of
from ucl_fast.learner.access import settings_of, snapshot_of
from ucl_fast.learner.evaluation import true_classes
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.detectors import Knowledge
from ucl_fast.learner.novelty.scoring import passes
from ucl_fast.learner.state.state import read_rows
from ucl_fast.models.network import INFERENCE_BATCH
from ucl_fast.ops.inputs import as_rows, check_finite

Batches: TypeAlias = Callable[[], Iterator[Tensor]]
_KEYS = {"features", "logits", "labels"}
_BINARY = (
    "there is a single logit for two classes, and a detector would take one of them for novel; "
    "for that logit z, give torch.cat([-z, z], 1) / 2"
)


@dataclass(frozen=True)
class Sample:
    """Features or logits that there are none of have no columns."""

    features: Tensor
    logits: Tensor
    labels: np.ndarray | None
    inputs: Batches | None = None
    """Reads the model's inputs again, so that they are not all held."""

    def __len__(self) -> int:
        return len(self.features)

    def only(self, kept: np.ndarray) -> "Sample":
        mask, labels = torch.from_numpy(kept), None if self.labels is None else self.labels[kept]
        inputs = self.inputs and some_of(self.inputs, mask)
        return Sample(self.features[mask], self.logits[mask], labels, inputs)


def some_of(inputs: Batches, kept: Tensor) -> Batches:
    def batches() -> Iterator[Tensor]:
        done = 0
        for x in inputs():
            if (chosen := kept[done : (done := done + len(x))]).any():
                yield x[chosen]

    return batches


@dataclass(frozen=True)
class Material:
    """What detectors are fitted on, and what they are to tell apart."""

    fit: Knowledge
    classes: np.ndarray
    """The class that each of `fit`'s labels stands for. Merged ones share a class."""
    known: Sample
    novel: list[Sample]
    head: nn.Linear | str
    """The last layer, or why there is no linear one."""
    model: Model | None = None
    fit_inputs: Batches | None = None
    notes: list[str] = field(default_factory=list)
    unusable_logits: str = ""
    """Why the model's logits were set aside, if they were."""


def of_model(
    model: Model | None, head: nn.Module | None, given: Mapping[str, Any], labels: Any,
    seed: int, progress: Progress | None,
) -> Material:  # fmt: skip
    """`given` has known, and may have novel and train."""
    tapped = None if model is None else HookedModel(model, head)
    samples = {}
    for name, data in given.items():
        own = labels if name == "known" else None
        samples[name] = _run(tapped, data, own, name) if tapped else _stored(data, own, name)
        _check_like(samples[name], samples["known"], name)
        if progress:
            progress(len(samples), len(given))
    if unusable := _BINARY * _is_binary(samples):
        samples = {name: replace(s, logits=s.logits[:, :0]) for name, s in samples.items()}
    known, train = samples["known"], samples.get("train")
    known, train, n_classes = _numbered(known, train, "novel" in given)
    novel, notes = [samples["novel"]] if "novel" in given else [], []
    if known.labels is not None and (known.labels < 0).any():
        novel, known = [*novel, known.only(known.labels < 0)], known.only(known.labels >= 0)
    if train is None:
        assert known.labels is not None
        is_fitted_on = _half_of_each(known.labels, seed)
        train, known = known.only(is_fitted_on), known.only(~is_fitted_on)
        notes.append("Half of each known class was fitted on, and the other half scored.")
    assert train.labels is not None
    train = train.only(train.labels >= 0)
    if len(train) == 0 or len(known) == 0:
        raise ValueError("no known rows are left to fit on, or to score; expected two of a class")
    if known.labels is not None and known.logits.shape[1]:
        right = (known.logits.argmax(1).numpy(force=True) == known.labels).mean()
        notes.append(f"The largest logit is the label's for {right:.1%} of the scored known rows.")
    layer = unusable or _linear_head(tapped.head if tapped else head, train)
    norms = torch.ones(n_classes) if isinstance(layer, str) else layer.weight.detach().norm(dim=1)
    targets = torch.from_numpy(train.labels).to(train.features.device)
    fit = Knowledge(train.features, targets, train.logits, norms.to(targets.device), [n_classes])
    classes = np.arange(n_classes)
    return Material(fit, classes, known, novel, layer, tapped, train.inputs, notes, unusable)


def _is_binary(samples: Mapping[str, Sample]) -> bool:
    """Tells whether one logit stands for the two classes 0 and 1."""
    labelled = (s.labels for name, s in samples.items() if name != "novel" and s.labels is not None)
    largest = max((y.max() for y in labelled if y.dtype.kind != "U"), default=0)
    return samples["known"].logits.shape[1] == 1 and bool(largest == 1)


def _run(model: HookedModel, data: Any, labels: Any, name: str) -> Sample:
    if isinstance(data, tuple):
        raise TypeError(f"{name} is a tuple; give [(inputs, labels)], or a dataset or a loader")
    parts, seen, device = [], [], device_of(model.model)
    found: list[Any] = []
    for x, y in labelled_batches(data, needs_labels=False):
        with torch.no_grad():
            parts.append([part.clone() for part in model.outputs(x.to(device))])
        seen.append(_mark(x))
        found += [] if y is None else y.tolist() if hasattr(y, "tolist") else y
    if not parts:
        raise ValueError(f"{name} is empty; expected at least one row")

    def again() -> Iterator[Tensor]:
        marks = iter(seen)
        for x, _ in labelled_batches(data, needs_labels=False):
            if _mark(x) != next(marks, None):
                break
            yield x.to(device)
        else:
            if next(marks, None) is None:
                return
        raise ValueError(
            f"it reads the inputs again, and {name} then gave others; give a dataset, or a loader "
            "that neither shuffles nor augments"
        )

    features, logits = map(torch.cat, zip(*parts, strict=True))
    labels = found or None if labels is None else labels
    vector = None if labels is None else label_vector(labels, f"{name}'s labels", len(logits))
    return Sample(features, logits, vector, again)


def _mark(x: Tensor) -> tuple[int, bytes]:
    return len(x), x[0].detach().flatten()[::97].float().numpy(force=True).tobytes()


def _stored(data: Any, labels: Any, name: str) -> Sample:
    if isinstance(data, str | os.PathLike):
        with Archive(Path(data).expanduser()) as archive:
            data = {key: archive[key] for key in archive.keys}
    elif not isinstance(data, Mapping):
        data = {"features": data}
    if not {*data} <= _KEYS or not {*data} - {"labels"}:
        raise ValueError(
            f"{name} holds {', '.join(map(str, data)) or 'nothing'}; with no model, expected "
            "features, logits or both, and labels"
        )
    arrays = {k: as_rows(data[k], f"{name}'s {k}") for k in ("features", "logits") if k in data}
    if len({len(rows) for rows in arrays.values()}) > 1:
        raise ValueError(f"{name} has other numbers of features and logits; expected one row each")
    none = next(iter(arrays.values()))[:, :0]
    labels = data.get("labels") if labels is None else labels
    vector = None if labels is None else label_vector(labels, f"{name}'s labels", len(none))
    return Sample(arrays.get("features", none), arrays.get("logits", none), vector)


def _check_like(sample: Sample, known: Sample, name: str) -> None:
    if len(sample) == 0:
        raise ValueError(f"{name} is empty; expected at least one row")
    for part in ("features", "logits"):
        values, width = getattr(sample, part), getattr(known, part).shape[1]
        if values.shape[1] != width:
            raise ValueError(f"{name} has {values.shape[1]} {part}; expected {width}, as known has")
        if width:
            check_finite(values, f"{name}'s {part}")


def _numbered(
    known: Sample, train: Sample | None, has_novel: bool
) -> tuple[Sample, Sample | None, int]:
    """With labels that count from 0, and the number of classes."""
    if train is not None and train.labels is None:
        raise ValueError("train has no labels; expected one for each row")
    if known.labels is None and (train is None or not has_novel):
        raise ValueError("known has no labels; give labels, or else both train and novel")
    vectors = [s.labels for s in (known, train) if s is not None and s.labels is not None]
    every, n_logits = np.concatenate(vectors), known.logits.shape[1]
    is_text = every.dtype.kind == "U"
    if n_logits:
        if is_text or every.max() >= n_logits:
            raise ValueError(
                f"a label is {every[0] if is_text else every.max()}; expected the place of its "
                f"class's logit, from 0 to {n_logits - 1}"
            )
        return known, train, n_logits
    if len({vector.dtype.kind for vector in vectors}) > 1:
        raise ValueError("of known and train, one has names and one numbers; expected the same")
    classes = np.unique(every if is_text else every[every >= 0])

    def numbered(sample: Sample) -> Sample:
        if (labels := sample.labels) is not None:
            labels = np.where(np.isin(labels, classes), classes.searchsorted(labels), -1)
        return Sample(sample.features, sample.logits, labels, sample.inputs)

    return numbered(known), None if train is None else numbered(train), len(classes)


def _half_of_each(labels: np.ndarray, seed: int) -> np.ndarray:
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    ranks = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return np.isin(np.arange(len(labels)), order[ranks % 2 == 0])


def _linear_head(layer: nn.Module | None, train: Sample) -> nn.Linear | str:
    if not train.logits.shape[1]:
        return "there are no logits"
    if isinstance(layer, nn.Linear):
        return layer
    try:
        return recovered_head(train.features, train.logits)
    except ValueError as error:
        return str(error)


def of_learner(
    learner: Learner, known: Any, novel: Any, labels: Any, progress: Progress | None
) -> Material:
    """Detectors are fitted as the learner fits them. Known rows default to its held-out ones."""
    state, notes = snapshot_of(learner).state, []

    def read(data: Any, name: str) -> Sample:
        source = open_source(data, labelled="train" if name == "known" else None)
        if len(source) == 0:
            raise ValueError(f"{name} is empty; expected at least one row")
        outputs = [out for _, out in passes(state, source, progress)]
        ids = None
        has_own = name == "known" and source.has_labels and source.labels() is not None
        if name == "known" and (labels is not None or has_own or novel is None):
            _, index, found, remarks = true_classes(source, labels, state.catalogue)
            ids = np.array(found)[index]
            notes.extend(remarks)
        features, logits = zip(*((out.features, out.logits) for out in outputs), strict=True)
        inputs = _inputs(lambda: read_rows(source, state.framing, None), features[0].device)
        return Sample(torch.cat(features), torch.cat(logits), ids, inputs)

    if known is not None:
        rows = read(known, "known")
    elif labels is not None:
        raise ValueError("labels were given, and no known rows; expected both or neither")
    elif len(state.held_out) == 0:
        raise ValueError("the learner holds no rows out; give known rows that it has not learned")
    else:
        held = state.stored(state.held_out)
        out, ids = state.model.outputs(held), state.held_out_ids.numpy(force=True)
        has_inputs = not held.are_features or state.framing is None
        inputs = _inputs(lambda: iter([held]), out.features.device) if has_inputs else None
        rows = Sample(out.features, out.logits, state.catalogue.answers_of(ids), inputs)
        notes.append("The known rows are those that the learner holds out for its threshold.")
    others = [] if novel is None else [read(novel, "novel")]
    if rows.labels is not None and (is_unknown := rows.labels < 0).any():
        if is_unknown.all():
            raise ValueError("no label of known is the name or the id of a class of the learner")
        others, rows = [*others, rows.only(is_unknown)], rows.only(~is_unknown)
        notes.append(f"{is_unknown.sum():,} rows of known are of other classes, and so are novel.")
    if isinstance(own := settings_of(learner).detector, str):
        notes.append(f"The learner now uses {own}.")
    try:
        head: nn.Linear | str = state.knowledge.linear_head
    except ValueError as error:
        head = str(error)
    classes = np.array(state.catalogue.answers)
    return Material(state.knowledge, classes, rows, others, head, state.model, None, notes)


def _inputs(parts: Callable[[], Iterator[Rows]], device: torch.device) -> Batches:
    return lambda: (
        Rows(batch.to(device), rows.are_features).as_inputs()
        for rows in parts()
        for batch in rows.values.split(INFERENCE_BATCH)
    )
