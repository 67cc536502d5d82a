"""Implements the pNML regret.

The paper is Bibas et al., "Single Layer Predictive Normalized Maximum Likelihood for
Out-of-Distribution Detection" (NeurIPS 2021):
https://arxiv.org/abs/2110.09246

For a feature x scaled to length 1, let p be its softmax, X the known unit features, s = x^T
pinv(X^T X) x and g = s / (1 + s). The score is:

    log sum(p / (p + (1 - p) * p ** g)) / log(the number of classes)
"""

import math
from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import check_width
from ucl_fast.detectors.core.blocks import in_blocks
from ucl_fast.detectors.core.eigen import PINV_CUTOFF, eigendecompose
from ucl_fast.detectors.core.last_layer import HeadDetector
from ucl_fast.detectors.core.logit_checks import Needs, single_logit_error
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array, check_real, unit_rows
from ucl_fast.ops.products import second_moment


@register("pnml", head=None)
class PNML(HeadDetector):
    """Scores features by the regret of a last layer that may learn them under any label.

    The features are scaled to length 1, and the score is from 0 to 1. The head must give at least
    two logits.

    The paper is Bibas et al. 2021: https://arxiv.org/abs/2110.09246

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        head: The layers from the features to the logits.
        eps: Probabilities are kept within [eps, 1 - eps].
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: `eps` is negative, or is 0.5 or more.
    """

    _state_names = ("whitening",)
    _needs = Needs.SOFTMAX
    whitening: Tensor
    """This is a matrix A (axes, d), where A^T A is the pseudo-inverse of the known Gram matrix."""

    def __init__(
        self,
        encoder: Model | None,
        head: Model | None,
        eps: float = 1e-12,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, head, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.eps = check_real(eps, "eps", zero=True)
        if self.eps >= 0.5:
            raise ValueError(f"eps is {eps}; expected less than 0.5")

    def fit_features(self, z: Array, labels: Array = None) -> Self:
        """Fits the detector on features. The arguments have the names that pytorch-ood gives them.

        Args:
            z: Features (n, d), or maps or tokens that are averaged to that shape.
            labels: Each row's class, or None if all rows are known. Rows labelled below 0 are left
                out.

        Returns:
            The detector itself.
        """
        return super().fit_features(z, labels)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        check_width(features.shape[1])
        x = in_blocks(unit_rows, self._widen(features), rows=128)
        values, axes = eigendecompose(second_moment(x) * len(x))
        kept = values > values[-1] * PINV_CUTOFF * len(values)
        whitening = (axes[:, kept] * values[kept].rsqrt()).T
        self.whitening = whitening.to(x.dtype).to(x.device).contiguous()

    def score_rows(self, features: Tensor) -> Tensor:
        x = self._widen(features)
        whitening = self.whitening.to(x)
        min_log_p = math.log(max(self.eps, torch.finfo(x.dtype).tiny))

        def regret(rows: Tensor) -> Tensor:
            units = unit_rows(rows)
            log_p = self._head_logits(units).log_softmax(1).clamp(min_log_p, math.log1p(-self.eps))
            if log_p.shape[1] < 2:
                raise single_logit_error(self)
            spread = (units @ whitening.T).square().sum(1, keepdim=True)
            # With g = s / (1 + s), p / (p + (1 - p) p^g) is 1 / (1 + (1 - p) p^(-1 / (1 + s))).
            odds = (log_p / (-1 - spread)).exp_().mul_(1 - log_p.exp())
            return odds.add_(1).reciprocal_().sum(1).log() / math.log(log_p.shape[1])

        return in_blocks(regret, x)
