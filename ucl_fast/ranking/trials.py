"""One split into known and novel rows, and one detector's result on it."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ucl_fast import detectors
from ucl_fast.detectors.core.hooks import HookedModel
from ucl_fast.detectors.core.linear import linear_layer
from ucl_fast.detectors.core.models import Model, evaluating
from ucl_fast.learner.novelty.detectors import Knowledge, lacks_head, prepared, reads_outputs
from ucl_fast.metrics import OODMetrics, ood_metrics
from ucl_fast.models.network import Network, Outputs
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.ranking.rows import Material, Sample, some_of

UNNAMED = ("adascale", "rankfeat")  # they need more of a model than a learner or a run gives
_OWN_LAYERS = ("head", "w", "weight", "text_embeddings")


class Trial(NamedTuple):
    material: Material
    kept: Tensor | None = None
    """Which of the model's logits count, if classes are held out."""


class Result(NamedTuple):
    metrics: OODMetrics
    fit_seconds: float
    seconds_per_row: float
    runs_model: bool


class _Columns(nn.Module):
    def __init__(self, layer: nn.Module, kept: Tensor) -> None:
        super().__init__()
        self.layer, self.kept = layer, kept

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.layer(features)
        return logits[:, self.kept]


def held_out_classes(material: Material, folds: int, seed: int) -> list[np.ndarray]:
    """The classes that are novel in each turn. Two or more are left each time."""
    assert material.known.labels is not None
    fitted = material.classes[material.fit.labels.unique().numpy(force=True)]
    classes = np.intersect1d(material.known.labels, fitted)
    if len(classes) < 3:
        raise ValueError(
            f"known has {len(classes)} classes with rows to fit on and to score; holding classes "
            "out needs 3, so give novel rows"
        )
    count = min(len(classes), max(folds, 3 if len(classes) == 3 else 2))
    return np.array_split(np.random.default_rng(seed).permutation(classes), count)


def can_forget(material: Material) -> bool:
    """Whether the head can be made again, as if some classes had never been learned."""
    is_whole = len(material.fit.labels.unique()) == len(material.classes)
    return isinstance(material.fit.logits, PrototypeHead) and is_whole


def without(material: Material, classes: np.ndarray) -> Trial:
    """These classes lose their logits and their fitted rows, and their scored rows are novel."""
    fit, known, head, model = material.fit, material.known, material.head, material.model
    assert known.labels is not None
    kept = torch.from_numpy(~np.isin(material.classes, classes)).to(fit.labels.device)
    rows = kept[fit.labels]
    features, labels = fit.features[rows], (kept.cumsum(0) - 1)[fit.labels[rows]]
    sizes = [size for part in kept.split(fit.task_sizes) if (size := int(part.sum()))]
    layer: Tensor | nn.Module
    if isinstance(fit.logits, Tensor):
        columns = kept if fit.logits.shape[1] else slice(None)
        layer, logits = fit.logits[rows][:, columns], known.logits[:, columns]
    else:
        assert isinstance(model, Network)
        layer = _Columns(fit.logits, kept)
        if can_forget(material):
            (layer := PrototypeHead()).grow(features, labels, torch.Generator())
        with torch.no_grad():
            logits, model = layer(known.features), nn.Sequential(model.encoder, layer)
    if not isinstance(head, str):
        bias = head.weight.new_zeros(len(kept)) if head.bias is None else head.bias
        head = linear_layer(head.weight[kept], bias[kept])
    inputs = material.fit_inputs
    scored, is_novel = replace(known, logits=logits), np.isin(known.labels, classes)
    fold = Material(
        Knowledge(features, labels, layer, fit.weight_norms[kept], sizes), material.classes,
        scored.only(~is_novel), [scored.only(is_novel)], head, model,
        inputs and some_of(inputs, rows.cpu()),
    )  # fmt: skip
    return Trial(fold, kept)


def measure(detector: Any, trial: Trial) -> Result:
    """Raises a ValueError with the reason, if the detector does not apply."""
    material, start = trial.material, time.perf_counter()
    runs_model = not reads_outputs(detector, None)
    score = _on_inputs(detector, trial) if runs_model else _on_outputs(detector, trial)
    fitted, samples = time.perf_counter(), (material.known, *material.novel)
    known, *novel = (score(sample).cpu() for sample in samples)
    seconds = (time.perf_counter() - fitted) / sum(map(len, samples))
    return Result(ood_metrics(known, torch.cat(novel)), fitted - start, seconds, runs_model)


def _on_outputs(detector: Any, trial: Trial) -> Callable[[Sample], Tensor]:
    material = trial.material
    known, field = material.known, "logits" if hasattr(detector, "predict_logits") else "features"
    if material.unusable_logits and (field == "logits" or lacks_head(detector)):
        raise ValueError(material.unusable_logits)
    if not getattr(known, field).shape[1]:
        hint = "; give the model's last layer as head" * (material.model is not None)
        raise ValueError(f"it reads {field}, and there are none{hint}")
    if trial.kept is not None and any(getattr(detector, n, None) is not None for n in _OWN_LAYERS):
        raise ValueError(
            "it has a last layer of its own, which cannot lose classes; make it with None for "
            "that, or give novel rows"
        )
    if lacks_head(detector):
        (detector := copy.copy(detector)).head = _head(material)
    if isinstance(detector, detectors.TaskConfidence) and isinstance(material.fit.logits, Tensor):
        _head(material)
    score = prepared(detector, material.fit, refit=True)
    score(Outputs(known.features[:8], known.logits[:8])).cpu()  # a first call may prepare more
    return lambda sample: score(Outputs(sample.features, sample.logits))


def _head(material: Material) -> nn.Linear:
    if isinstance(material.head, str):
        raise ValueError(f"it needs a linear last layer, and {material.head}")
    return material.head


def _on_inputs(detector: Any, trial: Trial) -> Callable[[Sample], Tensor]:
    material, model = trial.material, trial.material.model
    if model is None or material.known.inputs is None:
        lacking = "the model" if model is None else "the known images"
        raise ValueError(f"it runs the model on its inputs, so it needs {lacking}")
    if isinstance(detector, detectors.ForModel):
        raise ValueError("ForModel is for a learner or a run; make the detector, and fit it")
    if detector in UNNAMED:
        detector = _made(detector, material)
    elif getattr(detector, "model", model) is None:
        (detector := copy.copy(detector)).model = _with_columns(model, trial.kept)
    elif trial.kept is not None:
        raise ValueError("it has a model of its own, which cannot lose classes; give novel rows")

    def score(sample: Sample) -> Tensor:
        assert sample.inputs is not None
        with evaluating(model.model if isinstance(model, HookedModel) else model):
            return torch.cat([torch.as_tensor(detector(x)).detach() for x in sample.inputs()])

    return score


def _with_columns(model: Model, kept: Tensor | None) -> Model:
    if kept is None or not isinstance(model, HookedModel):  # a learner's has lost them already
        return model
    return _Columns(model, kept)


def _made(name: str, material: Material) -> Any:
    model, inputs = material.model, material.fit_inputs
    if not isinstance(model, HookedModel) or inputs is None:
        raise ValueError("it runs a model of your own, and is not one that a learner can use")
    if model.head is None:
        raise ValueError(
            "it reads features, and there are none; give the model's last layer as head"
        )
    if name == "adascale":

        def batches() -> Iterator[tuple[Tensor, Tensor]]:
            return ((x, torch.zeros(len(x), dtype=torch.int64)) for x in inputs())

        return detectors.AdaSCALE(model.features, _head(material)).fit(batches())
    if model.pooling is None:
        raise ValueError("it reads feature maps, and no average pooling layer gives the features")
    return detectors.RankFeat(model.maps, _head(material))
