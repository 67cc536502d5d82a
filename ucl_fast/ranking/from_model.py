"""Gathers the rows for a ranking from a classifier or from its stored outputs."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ucl_fast.data.arrays import NpzArchive, label_vector
from ucl_fast.data.open import labelled_batches
from ucl_fast.data.progress import Progress
from ucl_fast.detectors.core.hooks import HookedModel
from ucl_fast.detectors.core.linear import recover_head
from ucl_fast.detectors.core.models import Model, device_of
from ucl_fast.learner.novelty.detectors import Knowledge
from ucl_fast.ops.inputs import as_rows, check_finite
from ucl_fast.ranking.samples import RankingData, Sample, with_labels

_KEYS = {"features", "logits", "labels"}


_BINARY_LOGIT_REASON = (
    "there is a single logit for two classes, and a detector would take one of them for novel; "
    "for that logit z, give torch.cat([-z, z], 1) / 2"
)


def read_model(
    model: Model | None,
    head: nn.Module | None,
    datasets: Mapping[str, Any],
    labels: Any,
    seed: int,
    progress: Progress | None,
) -> RankingData:
    """Returns the rows to rank on, from a model's pass, or from stored outputs if it is None.

    `datasets` has the key "known", and may have "novel" and "train". Without "train", half of each
    known class is fitted on. `labels` belong to the known rows.
    """
    hooked = None if model is None else HookedModel(model, head)
    samples = {}
    for name, data in datasets.items():
        given_labels = labels if name == "known" else None
        if hooked is None:
            samples[name] = _read_stored(data, given_labels, name)
        else:
            samples[name] = _run_model(hooked, data, given_labels, name)
        _check_sample(samples[name], samples["known"], name)
        if progress:
            progress(len(samples), len(datasets))
    unusable = _BINARY_LOGIT_REASON if _is_binary(samples) else ""
    if unusable:
        samples = {name: replace(s, logits=s.logits[:, :0]) for name, s in samples.items()}
    known, train = samples["known"], samples.get("train")
    known, train, n_classes = _number_labels(known, train, "novel" in datasets)
    novel = [samples["novel"]] if "novel" in datasets else []
    notes = []
    if known.labels is not None and (known.labels < 0).any():
        novel, known = [*novel, known.select(known.labels < 0)], known.select(known.labels >= 0)
    if train is None:
        assert known.labels is not None
        is_fitted_on = _choose_half_of_each_class(known.labels, seed)
        train, known = known.select(is_fitted_on), known.select(~is_fitted_on)
        notes.append("Half of each known class was fitted on, and the other half scored.")
    assert train.labels is not None
    train = train.select(train.labels >= 0)
    if len(train) == 0 or len(known) == 0:
        raise ValueError("no known rows are left to fit on, or to score; expected two of a class")
    if known.labels is not None and known.logits.shape[1]:
        accuracy = (known.logits.argmax(1).numpy(force=True) == known.labels).mean()
        notes.append(
            f"The largest logit is the label's for {accuracy:.1%} of the scored known rows."
        )
    layer = unusable or _linear_head(hooked.head if hooked else head, train)
    norms = torch.ones(n_classes) if isinstance(layer, str) else layer.weight.detach().norm(dim=1)
    targets = torch.from_numpy(train.labels).to(train.features.device)
    fit = Knowledge(
        features=train.features,
        labels=targets,
        logits=train.logits,
        weight_norms=norms.to(targets.device),
        task_sizes=[n_classes],
    )
    classes = np.arange(n_classes)
    return RankingData(
        fit=fit,
        classes=classes,
        known=known,
        novel=novel,
        head=layer,
        model=hooked,
        fit_inputs=train.inputs and with_labels(train.inputs, targets),
        notes=notes,
        unusable_logits=unusable,
    )


def _is_binary(samples: Mapping[str, Sample]) -> bool:
    """Tells whether one logit stands for the two classes 0 and 1."""
    labelled = (s.labels for name, s in samples.items() if name != "novel" and s.labels is not None)
    largest = max((y.max() for y in labelled if y.dtype.kind != "U"), default=0)
    return samples["known"].logits.shape[1] == 1 and bool(largest == 1)


def _run_model(model: HookedModel, data: Any, labels: Any, name: str) -> Sample:
    """Runs the model on `data`, and returns its features and logits. Errors call it `name`."""
    if isinstance(data, tuple):
        raise TypeError(f"{name} is a tuple; give [(inputs, labels)], or a dataset or a loader")
    parts, signatures, device = [], [], device_of(model.model)
    batch_labels: list[Any] = []
    for x, y in labelled_batches(data, needs_labels=False):
        with torch.no_grad():
            parts.append([part.clone() for part in model.outputs(x.to(device))])
        signatures.append(_batch_signature(x))
        if y is not None:
            batch_labels += y.tolist() if hasattr(y, "tolist") else y
    if not parts:
        raise ValueError(f"{name} is empty; expected at least one row")

    def read_again() -> Iterator[Tensor]:
        """Yields the same batches again, or raises a ValueError if `data` gives others."""
        expected = iter(signatures)
        for x, _ in labelled_batches(data, needs_labels=False):
            if _batch_signature(x) != next(expected, None):
                break
            yield x.to(device)
        else:
            if next(expected, None) is None:
                return
        raise ValueError(
            f"it reads the inputs again, and {name} then gave others; give a dataset, or a loader "
            "that neither shuffles nor augments"
        )

    features, logits = map(torch.cat, zip(*parts, strict=True))
    if labels is None:
        labels = batch_labels or None
    vector = None if labels is None else label_vector(labels, f"{name}'s labels", len(logits))
    return Sample(features, logits, vector, read_again)


def _batch_signature(x: Tensor) -> tuple[int, bytes]:
    """Returns a batch's size and a few of its values, by which to recognise it later."""
    return len(x), x[0].detach().flatten()[::97].float().numpy(force=True).tobytes()


def _read_stored(data: Any, labels: Any, name: str) -> Sample:
    """Reads stored outputs: an .npz file, a mapping, or an array of features."""
    if isinstance(data, str | os.PathLike):
        with NpzArchive(Path(data).expanduser()) as archive:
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
    no_columns = next(iter(arrays.values()))[:, :0]
    labels = data.get("labels") if labels is None else labels
    vector = None if labels is None else label_vector(labels, f"{name}'s labels", len(no_columns))
    return Sample(arrays.get("features", no_columns), arrays.get("logits", no_columns), vector)


def _check_sample(sample: Sample, known: Sample, name: str) -> None:
    """Raises a ValueError if the sample is empty, not finite, or of another width than `known`."""
    if len(sample) == 0:
        raise ValueError(f"{name} is empty; expected at least one row")
    for part in ("features", "logits"):
        values, width = getattr(sample, part), getattr(known, part).shape[1]
        if values.shape[1] != width:
            raise ValueError(f"{name} has {values.shape[1]} {part}; expected {width}, as known has")
        if width:
            check_finite(values, f"{name}'s {part}")


def _number_labels(
    known: Sample, train: Sample | None, has_novel: bool
) -> tuple[Sample, Sample | None, int]:
    """Returns both samples with labels that count from 0, and the number of classes."""
    if train is not None and train.labels is None:
        raise ValueError("train has no labels; expected one for each row")
    if known.labels is None and (train is None or not has_novel):
        raise ValueError("known has no labels; give labels, or else both train and novel")
    vectors = [s.labels for s in (known, train) if s is not None and s.labels is not None]
    all_labels, n_logits = np.concatenate(vectors), known.logits.shape[1]
    is_text = all_labels.dtype.kind == "U"
    if n_logits:
        if is_text or all_labels.max() >= n_logits:
            raise ValueError(
                f"a label is {all_labels[0] if is_text else all_labels.max()}; expected the "
                f"place of its class's logit, from 0 to {n_logits - 1}"
            )
        return known, train, n_logits
    if len({vector.dtype.kind for vector in vectors}) > 1:
        raise ValueError("of known and train, one has names and one numbers; expected the same")
    classes = np.unique(all_labels if is_text else all_labels[all_labels >= 0])

    def renumber(sample: Sample) -> Sample:
        if (labels := sample.labels) is not None:
            labels = np.where(np.isin(labels, classes), classes.searchsorted(labels), -1)
        return replace(sample, labels=labels)

    return renumber(known), None if train is None else renumber(train), len(classes)


def _choose_half_of_each_class(labels: np.ndarray, seed: int) -> np.ndarray:
    """Returns a mask of a random half of each class's rows, rounded up."""
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    ranks = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return np.isin(np.arange(len(labels)), order[ranks % 2 == 0])


def _linear_head(layer: nn.Module | None, train: Sample) -> nn.Linear | str:
    """Returns the last layer, recovered from the rows if need be, or why there is none."""
    if not train.logits.shape[1]:
        return "there are no logits"
    if isinstance(layer, nn.Linear):
        return layer
    try:
        return recover_head(train.features, train.logits)
    except ValueError as error:
        return str(error)
