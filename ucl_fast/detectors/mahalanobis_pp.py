"""Implements Mahalanobis++ and its relative variant.

The paper is Müller and Hein, "Mahalanobis++: Improving OOD Detection via Feature Normalization"
(ICML 2025):
https://arxiv.org/abs/2505.18032

The scores are those of `Mahalanobis` and `RMD`, with each feature x replaced by x / |x| both in
fitting and in scoring.
"""

import torch
from torch import Tensor

from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.mahalanobis import BLOCK_ROWS, Mahalanobis
from ucl_fast.detectors.rmd import RMD
from ucl_fast.ops.devices import to_float64
from ucl_fast.ops.inputs import unit_rows


class _OnUnitRows(Mahalanobis):
    """Scales features to length 1 before they are fitted or scored."""

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        blocks = [unit_rows(to_float64(rows)) for rows in features.split(BLOCK_ROWS)]
        super().fit_rows(torch.cat(blocks), labels)

    def _score_block(self, features: Tensor) -> Tensor:
        return super()._score_block(unit_rows(features.double()))


@register("mahalanobis_pp")
class MahalanobisPlusPlus(_OnUnitRows):
    """Scores as `Mahalanobis` does, on features that are scaled to length 1.

    The paper is Müller and Hein 2025: https://arxiv.org/abs/2505.18032

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """


@register("rmd_pp")
class RMDPlusPlus(_OnUnitRows, RMD):
    """Scores as `RMD` does, on features that are scaled to length 1.

    The paper is Müller and Hein 2025: https://arxiv.org/abs/2505.18032

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """
