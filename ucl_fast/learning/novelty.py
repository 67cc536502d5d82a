"""Detectors by name, and how any detector is applied to a learner."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ucl_fast import detectors
from ucl_fast.data.images import to_float
from ucl_fast.learning.network import INFERENCE_BATCH, Network, Outputs
from ucl_fast.learning.ranks import ALONE, Ranks
from ucl_fast.ops.devices import has_float64

# The paper's settings are not the classes' defaults. KNN's k suits a class of 20 exemplars.
NAMED_DETECTORS: dict[str, Callable[..., detectors.Detector]] = {
    "max_softmax": detectors.MaxSoftmax,
    "odin": functools.partial(detectors.ODIN, eps=0.001, temperature=1000.0),
    "energy": functools.partial(detectors.EnergyBased, t=1000.0),
    "energy_t1": detectors.EnergyBased,
    "task_confidence": detectors.TaskConfidence,
    "max_logit": detectors.MaxLogit,
    "relative_logit": detectors.RelativeLogit,
    "entropy": detectors.Entropy,
    "gen": detectors.GEN,
    "knn": functools.partial(detectors.KNN, k=10),
    "mahalanobis": detectors.Mahalanobis,
    "rmd": detectors.RMD,
    "nearest_mean": detectors.NearestMean,
    "mean_and_neighbour": detectors.MeanAndNeighbour,
}


def resolve_detector(detector: Any, device: torch.device | None = None) -> Any:
    """The user's own; or a name's, with no model, and in float64 if `device` has that."""
    if not isinstance(detector, str):
        if isinstance(detector, type) or not callable(detector):
            raise TypeError(f"detector is {detector!r}; expected a name or a detector object")
        return detector
    if detector not in NAMED_DETECTORS:
        raise ValueError(f"detector is {detector!r}; expected one of {', '.join(NAMED_DETECTORS)}")
    wide = device is None or has_float64(device)
    return NAMED_DETECTORS[detector](None, dtype=torch.float64 if wide else torch.float32)


@dataclass(frozen=True)
class Knowledge:
    """What a detector may know of a learner.

    The reference rows are the exemplars and the latest task's images, and their labels are the
    learner's own, as indices into the logits.
    """

    reference: Outputs
    reference_labels: Tensor
    weight_norms: Tensor
    task_sizes: list[int]


def reads_outputs(detector: Any, model: Network | None) -> bool:
    """Whether the detector can be given our logits or features, in place of images."""
    if hasattr(detector, "predict_logits"):
        return model is None or getattr(detector, "model", None) in (None, model)
    if hasattr(detector, "predict_features"):
        return model is None or getattr(detector, "encoder", None) in (None, model.encoder)
    return False


def prepared(detector: Any, knowledge: Knowledge, *, refit: bool) -> Callable[[Outputs], Tensor]:
    """The detector as a function of logits and features. Where it needs fitting, a copy is fitted.

    Without `refit`, one that is fitted already is used as it is.
    """
    unfitted = refit or not getattr(detector, "is_fitted", False)
    field = "logits" if hasattr(detector, "predict_logits") else "features"
    if isinstance(detector, detectors.TaskConfidence):
        detector = copy.copy(detector)
        detector.task_sizes, detector.weight_norms = knowledge.task_sizes, knowledge.weight_norms
    elif getattr(detector, "requires_fit", False) and unfitted:
        if len(knowledge.reference_labels) == 0:
            raise ValueError(
                "no rows are left to fit the detector on: memory is 0, and the latest task's "
                "classes were dropped; learn a task, or use a detector that needs no fitting"
            )
        models = (getattr(detector, name, None) for name in ("model", "encoder"))
        detector = copy.deepcopy(detector, {id(model): model for model in models})
        fit = getattr(detector, f"fit_{field}")
        fit(getattr(knowledge.reference, field), knowledge.reference_labels)
    predict = getattr(detector, f"predict_{field}")
    return lambda outputs: torch.as_tensor(predict(getattr(outputs, field))).detach()


def score_images(detector: Any, images: Tensor, model: Network, ranks: Ranks = ALONE) -> Tensor:
    """Scores from a detector that needs the model's inputs, such as ODIN."""
    if getattr(detector, "model", model) is None:
        detector = copy.copy(detector)
        detector.model = model
    device = model.encoder.mean.device

    def score(batch: Tensor) -> Tensor:
        x = batch.to(device) if batch.ndim == 2 else to_float(batch.to(device))
        return torch.as_tensor(detector(x)).detach().to(device)

    return ranks.map(score, images.split(INFERENCE_BATCH))
