"""Turns a detector's scores into decisions, by split conformal prediction."""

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
from ucl_fast.ops.devices import float64_device, move_to, to_float64
from ucl_fast.ops.inputs import Array, as_tensor, check_real, like


class Decision(NamedTuple):
    """Holds a calibrated detector's decision for each input."""

    is_novel: Array
    """This is True where the score is above the threshold or is NaN."""
    p_value: Array
    """This is (1 + the number of known scores that are at least as high) / (n + 1)."""
    score: Array
    """This is the detector's score. Higher means more novel."""


class Calibrated(nn.Module):
    """Combines a detector with a threshold, as a module that returns decisions.

    `calibrate` makes one. Its `state_dict` holds the threshold, the known scores, the detector's
    fit and the detector's model. To restore it, load that into `Calibrated(detector)` with a
    detector made from the same arguments. `.to(device)` moves all of it.

    Args:
        detector: A detector object, or any function whose scores are higher for novel inputs.

    Raises:
        TypeError: `detector` is a class or is not callable.
    """

    known_scores: Tensor
    """These are the scores of the calibration rows, sorted and in float64."""
    threshold: Tensor
    """An input counts as novel if its score is above this."""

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
        """Scores a batch and decides which inputs are novel.

        Args:
            x: The model's inputs, or logits or features if the detector has no model.

        Returns:
            A `Decision` of `is_novel`, `p_value` and `score`.

        Raises:
            ValueError: The module has been neither calibrated nor loaded.
        """
        return Decision(*(like(field, x) for field in self.decide(self._score(x))))

    def decide(self, scores: Array) -> Decision:
        """Decides on scores that the detector has given already.

        Args:
            scores: The detector's scores, in any shape.

        Returns:
            A `Decision` of `is_novel`, `p_value` and `score`, each in that shape.

        Raises:
            ValueError: The module has been neither calibrated nor loaded.
        """
        n = len(self.known_scores)
        if n == 0:
            raise ValueError("this module is not calibrated; use calibrate or load_state_dict")
        tensor = as_tensor(scores, "scores")
        scores64 = tensor.detach().to(self.threshold.device).double().contiguous()
        n_as_high = n - torch.searchsorted(self.known_scores, scores64)
        p_value = torch.where(
            scores64.isnan(), torch.nan, (1 + n_as_high).to(scores64.dtype) / (n + 1)
        )
        fields = ~(scores64 <= self.threshold), p_value, tensor
        return Decision(*(like(move_to(field, tensor.device), scores) for field in fields))

    def _score(self, x: Array) -> Tensor:
        """Returns the detector's scores. One without a model is given `x` as logits or features."""
        detector: Any = self.detector
        inputs = as_tensor(x, "x")
        score = detector
        if getattr(detector, "model", getattr(detector, "encoder", detector)) is None:
            score = getattr(
                detector, "predict_logits", getattr(detector, "predict_features", score)
            )
        return as_tensor(score(inputs), "the detector's result")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows a move to another device, but stays in float64 so that the threshold is exact."""
        originals = self.known_scores, self.threshold
        # A float32 stand-in, which every device can hold, shows where `fn` moves tensors.
        self.known_scores = self.threshold = self.threshold.float()
        super()._apply(fn, recurse)
        device = self.threshold.device
        self.known_scores, self.threshold = (
            tensor.to(float64_device(device)) for tensor in originals
        )
        must_be_moved = not isinstance(self.detector, nn.Module) and hasattr(self.detector, "to")
        if must_be_moved and device != originals[0].device:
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
    """Sets a threshold that accepts a new known input with probability `accept` or more.

    The threshold is the ceil((n + 1) * accept)-th lowest of the n known scores. Without ties, the
    probability is at most 1 / (n + 1) above `accept`. Many ties at the threshold give a warning.

    Args:
        detector: Ours, pytorch-ood's, or any function whose scores are higher for novel inputs.
        known: Inputs of known classes that neither the model nor the detector was fitted on: an
            array, a dataset, a loader, or a file or table of embeddings. For a detector with no
            model, give logits or features. Rows with a label below 0 are left out.
        accept: The share of known inputs to accept. It needs accept / (1 - accept) rows, which is
            19 for 0.95. A few hundred make the accepted share steady.

    Returns:
        A module that maps inputs to `is_novel`, `p_value` and `score`.

    Raises:
        TypeError: `detector` is not a detector object, or `known` is a tuple.
        ValueError: `accept` is not between 0 and 1, there are too few rows, or a score is NaN.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> known = torch.arange(1.0, 20.0)[:, None]
        >>> guard = uf.calibrate(lambda x: x[:, 0], known, accept=0.9)
        >>> float(guard.threshold)
        18.0
        >>> guard(torch.tensor([[5.0], [30.0]])).is_novel.tolist()
        [False, True]
    """
    if check_real(accept, "accept") >= 1:
        raise ValueError(f"accept is {accept}; expected a share between 0 and 1")
    module = Calibrated(detector)
    scores = _known_scores(module, known)
    n = len(scores)
    if (rank := threshold_rank(n, accept)) > n:
        share = _exact_share(accept)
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


def threshold_rank(n_scores: int, accept: float) -> int:
    """Returns which of the sorted known scores is the threshold, from 1. It may exceed them."""
    return math.ceil((n_scores + 1) * _exact_share(accept))


def _exact_share(accept: float) -> Fraction:
    """Returns the share as an exact decimal, which keeps rounding from asking for one more row."""
    return Fraction(str(float(accept)))


def _known_scores(module: Calibrated, known: Any) -> Tensor:
    """Returns the scores of the rows of `known` whose label is not below 0, in float64."""
    if isinstance(known, tuple):
        raise TypeError("known is a tuple; give the inputs alone, or [(inputs, labels)]")
    scores = []
    for x, labels in labelled_batches(known, needs_labels=False):
        with torch.no_grad():
            values = to_float64(module._score(x).detach())
        if labels is not None:
            if not isinstance(labels, Tensor) and np.ndim(labels) == 1:
                labels = label_codes(labels, "labels", len(x))
            values = values[as_tensor(labels, "labels").to(values.device) >= 0]
        scores.append(values.flatten())
    return torch.cat(scores) if scores else torch.empty(0)
