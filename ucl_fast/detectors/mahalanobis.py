"""Implements the Mahalanobis detector.

The paper is Lee et al., "A Simple Unified Framework for Detecting Out-of-Distribution Samples and
Adversarial Attacks" (NeurIPS 2018):
https://arxiv.org/abs/1807.03888

With class means mu[c] and one scatter matrix S for all classes, the score of a feature x is:

    min over c of (x - mu[c])^T S^-1 (x - mu[c]) / 2

After whitening by S, this is a Euclidean distance. So scoring is one matrix product and `assign`,
whatever the number of classes. It is in float64, since S is often close to singular.
"""

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import check_width, class_means
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.features import FeaturesDetector
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.assign import assign
from ucl_fast.ops.products import add_gram

_RIDGE = 1e-6
BLOCK_ROWS = 4096  # This many rows are held in float64 at once.


def fit_scatter(features: Tensor, means: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scatter matrix about `means[index]`, plus the ridge, and its whitening matrix.

    The whitening matrix W is such that W W^T is the inverse of the first result.
    """
    scatter = means.new_zeros(features.shape[1], features.shape[1])
    for rows, classes in zip(features.split(BLOCK_ROWS), index.split(BLOCK_ROWS), strict=True):
        add_gram(scatter, rows.to(means.device) - means[classes])
    identity = torch.eye(len(scatter), dtype=scatter.dtype, device=scatter.device)
    ridged = scatter + _RIDGE * identity
    factor, failed = torch.linalg.cholesky_ex(ridged, upper=True)
    if not failed and (factor.diagonal().square() > 1e-8 * ridged.diagonal()).all():
        return ridged, torch.linalg.solve_triangular(factor, identity, upper=True).contiguous()
    # This is slower, but its rounding errors cannot outweigh the ridge.
    variances, axes = torch.linalg.eigh(scatter)
    return ridged, axes * (variances.clamp_min(0) + _RIDGE).rsqrt()


@register("mahalanobis")
class Mahalanobis(FeaturesDetector):
    """Scores features by half the squared Mahalanobis distance to the nearest class mean.

    As in pytorch-ood, `cov` is the scatter matrix, not divided by the number of rows, with 1e-6
    added to its diagonal.

    The paper is Lee et al. 2018: https://arxiv.org/abs/1807.03888

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Examples:
        >>> import torch
        >>> from ucl_fast.detectors import Mahalanobis
        >>> known = torch.tensor([[0.0], [2.0], [10.0], [12.0]])
        >>> detector = Mahalanobis(None).fit_features(known, [0, 0, 1, 1])
        >>> detector.predict_features(torch.tensor([[3.0], [6.0]]))
        tensor([0.5000, 3.1250])
    """

    _state_names: tuple[str, ...] = ("mu", "cov", "whitening", "white_means")
    _keeps_features = False
    mu: Tensor
    cov: Tensor
    whitening: Tensor
    white_means: Tensor

    @property
    def precision(self) -> Tensor | None:
        """Returns the inverse of `cov`, or None before fitting."""
        return self.whitening @ self.whitening.T if self.is_fitted else None

    @property
    def n_classes(self) -> int:
        """Returns the number of fitted classes, or raises a `NotFittedError` before fitting."""
        if not self.is_fitted:
            raise pytorch_ood.not_fitted_error(self)
        return len(self.mu)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        check_width(features.shape[1])
        self.mu, index = class_means(features, labels)
        self.cov, self.whitening = fit_scatter(features, self.mu, index)
        self.white_means = (self.mu - self.mu[0]) @ self.whitening

    def score_rows(self, features: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # A loop would fix the number of rows.
            return self._score_block(features)
        return torch.cat([self._score_block(rows) for rows in features.split(BLOCK_ROWS)])

    def _score_block(self, features: Tensor) -> Tensor:
        return self._nearest_square(features) / 2

    def _nearest_square(self, features: Tensor) -> Tensor:
        """Returns the squared Mahalanobis distance to the nearest class mean."""
        white = (features - self.mu[0]) @ self.whitening
        squares: Tensor = assign(white, self.white_means, backend=self.backend)[1]
        return squares
