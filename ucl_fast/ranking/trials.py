"""Splits the rows into known and novel ones, and measures one detector on such a split."""

import copy
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from ucl_fast import detectors
from ucl_fast.detectors.core.hooks import HookedModel
from ucl_fast.detectors.core.linear import linear_layer
from ucl_fast.detectors.core.models import Model, evaluating
from ucl_fast.learner.novelty.detectors import (
    Knowledge,
    lacks_head,
    prepare_detector,
    reads_outputs,
)
from ucl_fast.metrics import OODMetrics, ood_metrics
from ucl_fast.models.network import Network, Outputs
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.ranking.samples import LabelledBatches, RankingData, Sample

# These have no registered name, since they need more of a model than a learner or a run gives.
MODEL_ONLY_DETECTORS = ("adascale", "rankfeat")
# Fewer classes than this cannot be held out, nor show how much classes differ.
MIN_CLASSES = 3
# A detector that has a last layer of its own keeps it in one of these attributes.
_LAYER_ATTRIBUTES = ("head", "w", "weight", "text_embeddings")


class Trial(NamedTuple):
    """Holds one split into known and novel rows."""

    data: RankingData
    kept: Tensor | None = None
    """This marks the model's logits that count, if classes are held out."""


class Result(NamedTuple):
    """Holds one detector's scores, metrics and times on one trial."""

    scores: np.ndarray
    """These are the known rows' scores, and then the novel rows'."""
    metrics: OODMetrics
    fit_seconds: float
    seconds_per_row: float
    runs_model: bool


class _KeptLogits(nn.Module):
    """Runs a layer or a model, and returns only the logits that `kept` marks."""

    def __init__(self, layer: nn.Module, kept: Tensor) -> None:
        super().__init__()
        self.layer, self.kept = layer, kept

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.layer(features)
        return logits[:, self.kept]


class _BatchStream(IterableDataset[tuple[Tensor, Tensor]]):
    """Lets a `DataLoader` give a reader's batches, as often as a detector's `fit` asks."""

    def __init__(self, batches: LabelledBatches) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.batches()


def split_into_folds(data: RankingData, folds: int, seed: int) -> list[np.ndarray]:
    """Returns the classes that are novel in each fold. Every fold leaves two or more known."""
    assert data.known.labels is not None
    fitted = data.classes[data.fit.labels.unique().numpy(force=True)]
    classes = np.intersect1d(data.known.labels, fitted)
    if len(classes) < MIN_CLASSES:
        raise ValueError(
            f"known has {len(classes)} classes with rows to fit on and to score; holding classes "
            f"out needs {MIN_CLASSES}, so give novel rows"
        )
    count = min(len(classes), max(folds, 3 if len(classes) == 3 else 2))
    return np.array_split(np.random.default_rng(seed).permutation(classes), count)


def can_rebuild_head(data: RankingData) -> bool:
    """Tells whether the head can be built again as if some classes had never been learned."""
    has_rows_of_every_class = len(data.fit.labels.unique()) == len(data.classes)
    return isinstance(data.fit.logits, PrototypeHead) and has_rows_of_every_class


def hold_out(data: RankingData, classes: np.ndarray) -> Trial:
    """Returns the trial in which these classes are novel, and lose their logits and fitted rows."""
    fit, known, head, model = data.fit, data.known, data.head, data.model
    assert known.labels is not None
    kept = torch.from_numpy(~np.isin(data.classes, classes)).to(fit.labels.device)
    rows = kept[fit.labels]
    features, labels = fit.features[rows], (kept.cumsum(0) - 1)[fit.labels[rows]]
    sizes = [size for part in kept.split(fit.task_sizes) if (size := int(part.sum()))]
    layer: Tensor | nn.Module
    if isinstance(fit.logits, Tensor):
        columns = kept if fit.logits.shape[1] else slice(None)
        layer, logits = fit.logits[rows][:, columns], known.logits[:, columns]
    else:
        assert isinstance(model, Network)
        layer = _KeptLogits(fit.logits, kept)
        if can_rebuild_head(data):
            layer = PrototypeHead()
            layer.grow(features, labels, torch.Generator())
        with torch.no_grad():
            logits, model = (
                layer(known.features),
                nn.Sequential(OrderedDict(encoder=model.encoder, head=layer)),
            )
    if not isinstance(head, str):
        bias = head.weight.new_zeros(len(kept)) if head.bias is None else head.bias
        head = linear_layer(head.weight[kept], bias[kept])
    inputs = data.fit_inputs
    scored, is_novel = replace(known, logits=logits), np.isin(known.labels, classes)
    fold = RankingData(
        fit=Knowledge(
            features=features,
            labels=labels,
            logits=layer,
            weight_norms=fit.weight_norms[kept],
            task_sizes=sizes,
        ),
        classes=data.classes,
        known=scored.select(~is_novel),
        novel=[scored.select(is_novel)],
        head=head,
        model=model,
        fit_inputs=inputs and _keep_classes(inputs, kept.cpu()),
    )
    return Trial(fold, kept)


def _keep_classes(batches: LabelledBatches, kept: Tensor) -> LabelledBatches:
    """Returns a reader of the rows whose labels `kept` marks, with those numbered anew."""
    numbers = kept.cumsum(0) - 1
    return lambda: ((x[kept[y]], numbers[y[kept[y]]]) for x, y in batches() if kept[y].any())


def measure(detector: Any, trial: Trial) -> Result:
    """Fits and scores a detector, or raises a ValueError that says why it does not apply."""
    data, start = trial.data, time.perf_counter()
    runs_model = not reads_outputs(detector, None)
    score = (
        _scorer_on_inputs(detector, trial) if runs_model else _scorer_on_outputs(detector, trial)
    )
    fitted_at, samples = time.perf_counter(), (data.known, *data.novel)
    known, *novel = (score(sample).cpu() for sample in samples)
    seconds = (time.perf_counter() - fitted_at) / sum(map(len, samples))
    return Result(
        scores=torch.cat([known, *novel]).double().numpy(),
        metrics=ood_metrics(known, torch.cat(novel)),
        fit_seconds=fitted_at - start,
        seconds_per_row=seconds,
        runs_model=runs_model,
    )


def _scorer_on_outputs(detector: Any, trial: Trial) -> Callable[[Sample], Tensor]:
    """Fits a copy of a detector that reads logits or features, and returns its scoring function."""
    data = trial.data
    known = data.known
    field = "logits" if hasattr(detector, "predict_logits") else "features"
    if data.unusable_logits and (field == "logits" or lacks_head(detector)):
        raise ValueError(data.unusable_logits)
    if not getattr(known, field).shape[1]:
        hint = "; give the model's last layer as head" * (data.model is not None)
        raise ValueError(f"it reads {field}, and there are none{hint}")
    if trial.kept is not None and any(
        getattr(detector, n, None) is not None for n in _LAYER_ATTRIBUTES
    ):
        raise ValueError(
            "it has a last layer of its own, which cannot lose classes; make it with None for "
            "that, or give novel rows"
        )
    if lacks_head(detector):
        detector = copy.copy(detector)
        detector.head = _require_head(data)
    if isinstance(detector, detectors.TaskConfidence) and isinstance(data.fit.logits, Tensor):
        _require_head(data)
    score = prepare_detector(detector, data.fit, refit=True)
    # A first call may finish the preparation, which must not count as scoring time.
    score(Outputs(known.features[:8], known.logits[:8])).cpu()
    return lambda sample: score(Outputs(sample.features, sample.logits))


def _require_head(data: RankingData) -> nn.Linear:
    """Returns the linear last layer, or raises a ValueError that says why there is none."""
    if isinstance(data.head, str):
        raise ValueError(f"it needs a linear last layer, and {data.head}")
    return data.head


def _scorer_on_inputs(detector: Any, trial: Trial) -> Callable[[Sample], Tensor]:
    """Returns the scoring function of a detector that runs the model itself."""
    data, model = trial.data, trial.data.model
    if model is None or data.known.inputs is None:
        lacking = "the model" if model is None else "the known images"
        raise ValueError(f"it runs the model on its inputs, so it needs {lacking}")
    if isinstance(detector, detectors.ForModel):
        detector = _make_for_model(detector, trial)
    elif detector in MODEL_ONLY_DETECTORS:
        detector = _make_model_only_detector(detector, data)
    elif getattr(detector, "model", model) is None:
        detector = copy.copy(detector)
        detector.model = _restrict_logits(model, trial.kept)
    elif trial.kept is not None:
        raise ValueError("it has a model of its own, which cannot lose classes; give novel rows")

    def score(sample: Sample) -> Tensor:
        assert sample.inputs is not None
        with evaluating(model.model if isinstance(model, HookedModel) else model):
            return torch.cat([torch.as_tensor(detector(x)).detach() for x in sample.inputs()])

    return score


def _restrict_logits(model: Model, kept: Tensor | None) -> Model:
    """Returns the model without the logits of the held-out classes."""
    if kept is None or not isinstance(model, HookedModel):
        # A learner's model has had the held-out logits removed already.
        return model
    return _KeptLogits(model, kept)


def _make_for_model(detector: detectors.ForModel, trial: Trial) -> Any:
    """Makes a user's detector from the model, less any held-out logits, and fits it."""
    model, inputs = trial.data.model, trial.data.fit_inputs
    if isinstance(model, HookedModel):
        model = model.model
        if not isinstance(model, nn.Module):
            raise ValueError("it is made from a copy of the model, which must be an nn.Module")
        if trial.kept is not None:
            model = _KeptLogits(model, trial.kept)
    assert isinstance(model, nn.Module)

    def loader() -> DataLoader[Any]:
        if inputs is None:
            raise ValueError("it is fitted on inputs, and the learner keeps none as exemplars")
        return DataLoader(_BatchStream(inputs), batch_size=None, generator=torch.Generator())

    try:
        return detector.made(model, loader)
    except AttributeError as error:
        if trial.kept is None:
            raise
        raise ValueError(
            f"it reads a part that the model lacks while classes are held out ({error}); give "
            "novel rows"
        ) from error


def _make_model_only_detector(name: str, data: RankingData) -> Any:
    """Makes AdaSCALE or RankFeat from the model's layers, ready to score."""
    model, inputs = data.model, data.fit_inputs
    if not isinstance(model, HookedModel) or inputs is None:
        raise ValueError("it runs a model of your own, and is not one that a learner can use")
    if model.head is None:
        raise ValueError(
            "it reads features, and there are none; give the model's last layer as head"
        )
    if name == "adascale":
        return detectors.AdaSCALE(model.features, _require_head(data)).fit(inputs())
    if model.pooling is None:
        raise ValueError("it reads feature maps, and no average pooling layer gives the features")
    return detectors.RankFeat(model.maps, _require_head(data))
