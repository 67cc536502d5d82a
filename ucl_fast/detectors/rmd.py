"""Implements RMD, the relative Mahalanobis distance.

The paper is Ren et al., "A Simple Fix to Mahalanobis Distance for Improving Near-OOD Detection"
(2021):
https://arxiv.org/pdf/2106.09022.pdf

With D[c] the squared Mahalanobis distance to class c, and D0 that to one Gaussian over all classes,
the score is:

    min over c of D[c] - D0
"""

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import class_means
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.mahalanobis import Mahalanobis, fit_scatter


@register("rmd")
class RMD(Mahalanobis):
    """Scores features by the relative Mahalanobis distance.

    That is the squared distance to the nearest class, less that to one Gaussian over all classes.

    The paper is Ren et al. 2021: https://arxiv.org/pdf/2106.09022.pdf

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    _state_names = (
        *Mahalanobis._state_names,
        "background_mu",
        "background_cov",
        "background_whitening",
    )
    background_mu: Tensor
    background_cov: Tensor
    background_whitening: Tensor

    @property
    def background_precision(self) -> Tensor | None:
        """Returns the inverse of `background_cov`, or None before fitting."""
        return self.background_whitening @ self.background_whitening.T if self.is_fitted else None

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        super().fit_rows(features, labels)
        mean, index = class_means(features, torch.zeros_like(labels))
        self.background_mu = mean[0]
        self.background_cov, self.background_whitening = fit_scatter(features, mean, index)

    def _score_block(self, features: Tensor) -> Tensor:
        white = (features - self.background_mu) @ self.background_whitening
        return self._nearest_square(features) - white.square().sum(1)
