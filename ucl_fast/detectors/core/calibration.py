"""From a score to a decision, by split conformal prediction."""

import math
import warnings
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ucl_fast.data.arrays import label_codes
from ucl_fast.data.open import labelled_batches
from ucl_fast.detectors.core.base import Detector
from ucl_fast.detectors.core.models import device_of, owner_of
from ucl_fast.ops.devices import float64_device, in_float64, moved
from ucl_fast.ops.inputs import Array, as_tensor, check_real, like


class Decision(NamedTuple):
    is_novel: Array
    """True above the threshold, and for a NaN score."""
    p_value: Array
    """The share of known rows, this one counted in, that look at least as novel."""
    score: Array


class Calibrated(nn.Module):
    """A detector with a threshold. `calibrate` makes one; an empty one takes a `state_dict`.

    The state holds the threshold, the known scores, what the detector has fitted, and its model.
    """

    known_scores: Tensor
    threshold: Tensor

    def __init__(self, detector: Callable[[Any], Any]) -> None:
        super().__init__()
        if not callable(detector) or isinstance(detector, type):
            raise TypeError(f"detector is {detector!r}; expected a detector object")
        self.detector = detector
        source = getattr(detector, "model", getattr(detector, "encoder", None))
        self.model = None if isinstance(detector, nn.Module) else owner_of(source)
        device = device_of(source) or device_of(detector)
        options: Any = {"dtype": torch.float64, "device": device and float64_device(device)}
        self.register_buffer("known_scores", torch.empty(0, **options))
        self.register_buffer("threshold", torch.tensor(torch.nan, **options))

    def forward(self, x: Array) -> Decision:
        """Decides on the model's inputs; on logits or features if the detector has no model."""
        return Decision(*(like(field, x) for field in self.decide(self._score(x))))

    def decide(self, scores: Array) -> Decision:
        """Decides on scores that the detector has given already."""
        n = len(self.known_scores)
        if n == 0:
            raise ValueError("this module is not calibrated; use calibrate or load_state_dict")
        given = as_tensor(scores, "scores")
        wide = given.detach().to(self.threshold.device).double().contiguous()
        at_least = n - torch.searchsorted(self.known_scores, wide)
        p_value = torch.where(wide.isnan(), torch.nan, (1 + at_least).to(wide.dtype) / (n + 1))
        fields = ~(wide <= self.threshold), p_value, given
        return Decision(*(like(moved(field, given.device), scores) for field in fields))

    def _score(self, x: Array) -> Tensor:
        detector: Any = self.detector
        inputs = as_tensor(x, "x")
        score = detector
        if getattr(detector, "model", getattr(detector, "encoder", detector)) is None:
            score = getattr(
                detector, "predict_logits", getattr(detector, "predict_features", score)
            )
        return as_tensor(score(inputs), "the detector's result")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows a move, but not `.half()`, which would shift the threshold."""
        kept = self.known_scores, self.threshold
        self.known_scores = self.threshold = self.threshold.float()  # which any device can take
        super()._apply(fn, recurse)
        device = self.threshold.device
        self.known_scores, self.threshold = (tensor.to(float64_device(device)) for tensor in kept)
        follows = not isinstance(self.detector, nn.Module) and hasattr(self.detector, "to")
        if follows and device != kept[0].device:
            self.detector.to(device)  # type: ignore[attr-defined]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.detector, Detector):
            for name, value in self.detector.state_dict().items():
                destination[f"{prefix}fitted_{name}"] = value

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (scores := state.get(f"{prefix}known_scores")) is not None:
            self.known_scores = self.known_scores.new_empty(scores.shape)
        keys = [key for key in state if key.startswith(f"{prefix}fitted_")]
        if isinstance(self.detector, Detector) and (keys or scores is not None):
            fitted = {key.removeprefix(f"{prefix}fitted_"): state.pop(key) for key in keys}
            self.detector.load_state_dict(fitted)
        super()._load_from_state_dict(state, prefix, *rest)


def calibrate(detector: Callable[[Any], Any], known: Any, *, accept: float = 0.95) -> Calibrated:
    """Sets the threshold below which a new known input falls with probability `accept` or more.

    Args:
        detector: Ours, pytorch-ood's, or any function whose scores are higher for novel inputs.
        known: Inputs of known classes that neither the model nor the detector was fitted on: an
            array, a dataset, a loader, or a file or table of embeddings. A label below 0 drops
            its row.
    """
    if check_real(accept, "accept") >= 1:
        raise ValueError(f"accept is {accept}; expected a share between 0 and 1")
    module = Calibrated(detector)
    scores = _known_scores(module, known)
    share = Fraction(str(float(accept)))  # 0.95 itself, where the float would ask for a row more
    rank, n = math.ceil((len(scores) + 1) * share), len(scores)
    if rank > n:
        needed = math.ceil(share / (1 - share))
        raise ValueError(f"known has {n} rows; accept={accept} needs at least {needed}")
    if scores.isnan().any():
        raise ValueError(f"row {int(scores.isnan().nonzero()[0])} of known has a NaN score")
    module.known_scores = scores.sort().values
    module.threshold = module.known_scores[rank - 1].clone()
    if (accepted := int((scores <= module.threshold).sum())) > rank + max(2, n // 100):
        warnings.warn(
            f"scores tie at the threshold, so {accepted / n:.1%} of known is accepted; a detector "
            "with dtype=torch.float64 may tell them apart",
            stacklevel=2,
        )
    return module


def _known_scores(module: Calibrated, known: Any) -> Tensor:
    if isinstance(known, tuple):
        raise TypeError("known is a tuple; give the inputs alone, or [(inputs, labels)]")
    scores = []
    for x, labels in labelled_batches(known, needs_labels=False):
        with torch.no_grad():
            values = in_float64(module._score(x).detach())
        if labels is not None:
            if not isinstance(labels, Tensor) and np.ndim(labels) == 1:
                labels = label_codes(labels, "labels", len(x))
            values = values[as_tensor(labels, "labels").to(values.device) >= 0]
        scores.append(values.flatten())
    return torch.cat(scores) if scores else torch.empty(0)
