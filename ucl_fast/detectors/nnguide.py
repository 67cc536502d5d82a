"""Implements NNGuide.

The paper is Park et al., "Nearest Neighbor Guidance for Out-of-Distribution Detection" (ICCV 2023):
https://arxiv.org/abs/2309.14888

With s(x) the logsumexp of a feature's logits, and y ranging over the known features, the score is:

    -s(x) * the mean of the k largest s(y) * cos(x, y)
"""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.detectors.core.bank import BankDetector
from ucl_fast.detectors.core.blocks import in_blocks
from ucl_fast.detectors.core.last_layer import HeadDetector
from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array, check_count, check_finite, unit_rows
from ucl_fast.ops.products import LIFT_COLUMNS, lift_to_unit_length
from ucl_fast.ops.scores import energy


@register("nnguide", head=None)
class NNGuide(HeadDetector, BankDetector):
    """Scores features by their energy, times their similarity to confident known rows.

    The similarity is the mean of the k largest cosines with known rows, each weighted by the
    logsumexp of that row's logits. The search is exact.

    The paper is Park et al. 2023: https://arxiv.org/abs/2309.14888

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        head: The layers from the features to the logits.
        k: The number of neighbours.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: Fitting finds fewer than `k` known rows, or a median logsumexp that is not above
            0, which would reverse the order.
    """

    _state_names = ("bank", "longest")
    _needs = Needs.ENERGY
    longest: Tensor
    """This is the length of the longest weighted row, which turns distances back into products."""

    def __init__(
        self,
        encoder: Model | None,
        head: Model | None,
        k: int = 10,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, head, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.k = check_count(k, "k")

    @property
    def _n_features(self) -> int:
        return self.bank.shape[1] - LIFT_COLUMNS

    def fit(self, data_loader: Iterable[Any], device: str | torch.device | None = None) -> Self:
        """Fits the detector on known data.

        Args:
            data_loader: Batches of (inputs, labels). Rows with a label below 0 are left out.
            device: If it is given, the detector is moved there first, as in pytorch-ood.

        Returns:
            The detector itself.
        """
        if device is not None:
            self.to(device)
        return super().fit(data_loader)

    def fit_features(self, z: Array, labels: Array = None, batch_size: int = 4096) -> Self:
        """Fits the detector on features that have been computed already.

        Args:
            z: Features (n, d), or maps or tokens that are averaged to that shape.
            labels: Each row's class, or None if all rows are known. Rows labelled below 0 are left
                out.
            batch_size: It is accepted for pytorch-ood's sake. The work is in blocks whatever it is.

        Returns:
            The detector itself.
        """
        check_count(batch_size, "batch_size")
        return super().fit_features(z, labels)

    def predict_features(self, z: Array, batch_size: int = 65536) -> Array:
        """Scores features that have been computed already.

        Args:
            z: Features (n, d), or maps or tokens that are averaged to that shape.
            batch_size: It is accepted for pytorch-ood's sake. The work is in blocks whatever it is.

        Returns:
            The scores (n,). Higher means more novel.
        """
        check_count(batch_size, "batch_size")
        return super().predict_features(z)

    def _confidence(self, x: Tensor) -> Tensor:
        """Returns the logsumexp of each row's logits."""
        return torch.neg(energy(self._head_logits(x), backend=self.backend))

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        if len(features) < self.k:
            raise ValueError(f"k is {self.k}; expected at most the {len(features)} known rows")
        x = self._widen(features)
        confidence = in_blocks(self._confidence, x)[:, None]
        check_finite(confidence, "the head's output")
        if (median := float(confidence.median())) <= 0:
            raise ValueError(
                f"NNGuide weighs each known row by its logits' logsumexp, which is {median:.3g} "
                "for the median row, and a negative weight turns the order round; add one constant "
                "to all of the head's biases, which changes no prediction, or use KNN"
            )
        weighted = in_blocks(lambda rows, weights: unit_rows(rows) * weights, x, confidence)
        self.bank, self.longest = lift_to_unit_length(weighted)

    def score_rows(self, features: Tensor) -> Tensor:
        x = self._widen(features)
        queries = in_blocks(lambda rows: F.pad(unit_rows(rows), (0, LIFT_COLUMNS)), x, rows=128)
        squares = self._distances(queries, self.k).mean(1)
        is_zero = torch.linalg.vector_norm(queries, dim=1) == 0
        guidance = torch.where(is_zero, 0, self.longest * (1 - squares / 2))
        return -guidance * in_blocks(self._confidence, x)
