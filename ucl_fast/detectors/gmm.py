"""Implements a Gaussian mixture with one component for each class, as in pytorch-ood.

With share[c] the share of the known rows that are of class c, the score of a feature x is:

    -log sum over c of share[c] * Normal(x; mu[c], cov[c] + reg * I)
"""

import math
from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import check_width, class_means
from ucl_fast.detectors.core.blocks import in_blocks
from ucl_fast.detectors.core.features import FeaturesDetector
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import to_float64
from ucl_fast.ops.inputs import Array, check_real

_BLOCK_VALUES = 1 << 23  # This many projections are held in memory at once.


@register("gmm")
class GMM(FeaturesDetector):
    """Scores features by minus the log density of a mixture with one Gaussian for each class.

    Each class is weighted by its share of the rows. The work is in float64.

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        reg: The number that is added to each covariance's diagonal.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: Fitting finds a class whose covariance is singular in spite of `reg`.
    """

    _state_names = ("mu", "axes", "offsets", "levels")
    _keeps_features = False
    mu: Tensor
    axes: Tensor
    """This holds a matrix A (rank, d) for each class, whose precision matrix is A^T A.

    If every class has fewer rows than there are features, the precision is (I - A^T A) / reg
    instead, and the rank is the size of the largest class.
    """
    offsets: Tensor
    """This is A (mu - mu[0]) for each class."""
    levels: Tensor
    """This is the logarithm of each class's weighted density at its own mean."""

    def __init__(
        self,
        encoder: Model | None,
        reg: float = 1e-6,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.reg = check_real(reg, "reg", zero=True)

    def fit_features(self, z: Array, labels: Array) -> Self:
        """Fits the detector on features. The arguments have the names that pytorch-ood gives them.

        Args:
            z: Features (n, d), or maps or tokens that are averaged to that shape.
            labels: Each row's class. Rows with a label below 0 are left out.

        Returns:
            The detector itself.
        """
        return super().fit_features(z, labels)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        mu, index = class_means(features, labels)
        counts, width = index.bincount(), features.shape[1]
        rank = min(int(counts.max()), width)
        check_width(rank)
        axes, log_dets = mu.new_empty(len(mu), rank, width), mu.new_empty(len(mu))
        identity = torch.eye(rank, dtype=mu.dtype, device=mu.device)
        members = index.argsort(stable=True).to(features.device).split(counts.tolist())
        for c, class_rows in enumerate(members):
            rows = (to_float64(features[class_rows]) - mu[c]) / math.sqrt(len(class_rows))
            if rank < width:
                rows = torch.cat([rows, rows.new_zeros(rank - len(class_rows), width)])
            gram = rows @ rows.T if rank < width else rows.T @ rows
            factor, failed = torch.linalg.cholesky_ex(gram + self.reg * identity)
            if failed or (self.reg == 0 and len(class_rows) <= width):
                raise ValueError(
                    f"the covariance of class {int(labels[class_rows[0]])} is singular; "
                    f"expected a reg above {self.reg}"
                )
            right_side = rows if rank < width else identity
            axes[c] = torch.linalg.solve_triangular(factor, right_side, upper=False)
            log_dets[c] = 2 * factor.diagonal().log().sum()
        if rank < width:
            log_dets += (width - rank) * math.log(self.reg)
        shares = counts.to(mu.dtype) / len(index)
        self.mu, self.axes = mu, axes
        self.offsets = (axes @ (mu - mu[0])[:, :, None])[:, :, 0]
        self.levels = shares.log() - (log_dets + width * math.log(2 * math.pi)) / 2

    def score_rows(self, features: Tensor) -> Tensor:
        n_classes, rank, width = self.axes.shape
        means = self.mu - self.mu[0]

        def score(rows: Tensor) -> Tensor:
            x = rows - self.mu[0]
            projections = torch.addmm(-self.offsets.flatten(), x, self.axes.flatten(0, 1).T)
            squares = projections.square_().unflatten(1, (n_classes, rank)).sum(2)
            if rank < width:
                sizes = x.square().sum(1, keepdim=True) + means.square().sum(1)
                squares = (torch.addmm(sizes, x, means.T, alpha=-2) - squares) / self.reg
            scores = -(self.levels - squares / 2).logsumexp(1)
            return torch.where(scores.isfinite(), scores, torch.nan)

        block_rows = min(4096, max(32, _BLOCK_VALUES // (n_classes * rank)))
        return in_blocks(score, features, rows=block_rows)
