"""The factors that detectors scale a row by, where they are undefined or overflow."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ucl_fast.detectors.core.models import can_read
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.shaping import shape


def _seem_finite(values: Tensor) -> bool:
    """Tells whether the values can be read, and their sum shows that all are finite."""
    return can_read(values) and math.isfinite(values.detach().sum())


def positive_ratio(rows: Tensor, kept: int | Tensor, backend: Backend | None) -> Tensor:
    """Returns (n, 1): the sum of each row's positive values over that of its `kept` largest.

    A row with no positive value gets 1, the least that any row can have.
    """
    ratio = shape(rows, kept, "ratio", backend=backend)
    if ratio.is_cpu and _seem_finite(ratio):
        return ratio
    is_finite = rows.sum(1, keepdim=True, dtype=ratio.dtype).isfinite()
    return torch.where(ratio.isnan() & is_finite, 1, ratio)


def or_unscaled(scores: Tensor, activations: Tensor, unscaled: Callable[[], Tensor]) -> Tensor:
    """Returns the scores, with those of `unscaled` for finite rows whose own are not finite.

    The factor is 0 / 0 for a row of zeros, and can overflow where the largest activations sum to
    less than zero. It then says nothing of the row.
    """
    if _seem_finite(scores):
        return scores
    rows = activations.flatten(1)
    is_sound = (rows * 0).sum(1).view(-1, *[1] * (scores.ndim - 1)) == 0
    return torch.where(is_sound & ~scores.isfinite(), unscaled(), scores)
