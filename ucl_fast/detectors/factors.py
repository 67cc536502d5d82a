"""The factors that detectors scale a row by, where they are undefined or overflow."""

import math

import torch
from torch import Tensor

from ucl_fast.detectors.logit_checks import UnsuitableError
from ucl_fast.detectors.models import can_read
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.shaping import shape


def seem_finite(values: Tensor) -> bool:
    """Tells whether the values can be read, and their sum shows that all are finite."""
    return can_read(values) and math.isfinite(values.detach().sum())


def positive_ratio(rows: Tensor, kept: int | Tensor, backend: Backend | None) -> Tensor:
    """Returns (n, 1): the sum of each row's positive values over that of its `kept` largest.

    A row with no positive value gets 1, the least that any row can have.
    """
    ratio = shape(rows, kept, "ratio", backend=backend)
    if ratio.is_cpu and seem_finite(ratio):
        return ratio
    is_finite = rows.sum(1, keepdim=True, dtype=ratio.dtype).isfinite()
    return torch.where(ratio.isnan() & is_finite, 1, ratio)


def refuse_overflow(detector: object, activations: Tensor, scores: Tensor) -> None:
    """Raises an `UnsuitableError` if a row of finite activations has a score that is not."""
    if not can_read(scores) or seem_finite(scores):
        return
    is_bad = ~scores.isfinite().reshape(len(scores), -1).all(1)
    if (rows := (is_bad & activations.flatten(1).isfinite().all(1)).nonzero()).numel():
        raise UnsuitableError(
            f"the factor that {type(detector).__name__} scales row {int(rows[0])} by overflows. It "
            "is meant for activations after a ReLU, of which a few are large; lower percentile, "
            "keep the head in float32, or use ReAct or a detector on features"
        )
