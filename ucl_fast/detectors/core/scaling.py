"""Provides what the detectors share that scale a row by its largest activations."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector, needs_pooling, require_head
from ucl_fast.detectors.core.models import can_read
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.shaping import check_fraction, shape_rows


def _seem_finite(values: Tensor) -> bool:
    """Tells whether the values can be read, and their sum shows that all are finite."""
    return can_read(values) and math.isfinite(values.detach().sum())


def positive_ratio(rows: Tensor, kept: int | Tensor, backend: Backend | None) -> Tensor:
    """Returns (n, 1): the sum of each row's positive values over that of its `kept` largest.

    A row with no positive value gets 1, the least that any row can have.
    """
    ratio = shape_rows(rows, kept, "ratio", backend=backend)
    if ratio.is_cpu and _seem_finite(ratio):
        return ratio
    is_finite = rows.sum(1, keepdim=True, dtype=ratio.dtype).isfinite()
    return torch.where(ratio.isnan() & is_finite, 1, ratio)


def fall_back_to_unscaled(
    scores: Tensor, activations: Tensor, unscaled: Callable[[], Tensor]
) -> Tensor:
    """Returns the scores, replacing those that are not finite with the ones from `unscaled`.

    A scale factor is 0 / 0 for a row of zeros, and can overflow where the largest activations sum
    to less than zero. It then says nothing about the row. A row whose activations are not finite
    keeps its score.
    """
    if _seem_finite(scores):
        return scores
    rows = activations.flatten(1)
    is_finite_row = (rows * 0).sum(1).view(-1, *[1] * (scores.ndim - 1)) == 0
    return torch.where(is_finite_row & ~scores.isfinite(), unscaled(), scores)


class PercentileDetector(FeatureMapsDetector):
    """Transforms each row by its activations above `percentile`, as ASH and SCALE do."""

    hyperparameter_space = {"percentile": [0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]}  # noqa: RUF012
    percentile: float

    def score_rows(self, features: Tensor) -> Tensor:
        def unscaled() -> Tensor:
            return self._score_shaped(features.clone(), features.dtype)

        return fall_back_to_unscaled(super().score_rows(features), features, unscaled)

    def _apply_rule(self, maps: Tensor, rule: str) -> Tensor:
        """Applies the `rule` of `ops.shaping.shape` to each row, and pools it for a linear head."""
        count = math.prod(maps.shape[1:])
        kept = count - round(count * check_fraction(self.percentile, "percentile"))
        if kept == 0:
            raise ValueError(
                f"percentile is {self.percentile}, which keeps none of a row's {count} "
                "activations; expected a lower one"
            )
        if needs_pooling(require_head(self), maps):
            pixels = maps.shape[2] * maps.shape[3]
            return shape_rows(maps.flatten(1), kept, rule, pixels=pixels, backend=self.backend)
        return shape_rows(maps.flatten(1), kept, rule, backend=self.backend).view(maps.shape)
