"""A detector that gives each class a Gaussian of its own."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import check_width, class_means
from ucl_fast.detectors.core.base import FeaturesDetector
from ucl_fast.detectors.core.last_layer import in_blocks
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import in_float64
from ucl_fast.ops.inputs import Array, check_real

_HELD = 1 << 23  # projections in memory at once


@register("gmm")
class GMM(FeaturesDetector):
    """Minus the log density of a mixture with one Gaussian for each class, weighted by its share
    of the rows. `reg` is added to each covariance's diagonal. The work is in float64.

    If every class has fewer rows than there are features, a precision matrix is kept as
    (I - A^T A) / reg, with as many rows in A as the largest class has. Otherwise it is A^T A.
    """

    _fitted = ("mu", "axes", "offsets", "levels")
    _keeps_features = False
    mu: Tensor
    axes: Tensor  # each class's A: (classes, rank, d)
    offsets: Tensor  # A times the class's mean, as seen from the first class's
    levels: Tensor  # the log of the class's share of the density at its mean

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

    def fit_features(self, z: Array, labels: Array) -> Self:  # pytorch-ood's name
        return super().fit_features(z, labels)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        mu, index = class_means(features, labels)
        counts, width = index.bincount(), features.shape[1]
        rank = min(int(counts.max()), width)
        check_width(rank)
        axes, log_dets = mu.new_empty(len(mu), rank, width), mu.new_empty(len(mu))
        identity = torch.eye(rank, dtype=mu.dtype, device=mu.device)
        members = index.argsort(stable=True).to(features.device).split(counts.tolist())
        for c, at in enumerate(members):
            rows = (in_float64(features[at]) - mu[c]) / math.sqrt(len(at))
            if rank < width:
                rows = torch.cat([rows, rows.new_zeros(rank - len(at), width)])
            gram = rows @ rows.T if rank < width else rows.T @ rows
            factor, failed = torch.linalg.cholesky_ex(gram + self.reg * identity)
            if failed or (self.reg == 0 and len(at) <= width):
                raise ValueError(
                    f"the covariance of class {int(labels[at[0]])} is singular; expected a reg "
                    f"above {self.reg}"
                )
            side = rows if rank < width else identity
            axes[c] = torch.linalg.solve_triangular(factor, side, upper=False)
            log_dets[c] = 2 * factor.diagonal().log().sum()
        if rank < width:
            log_dets += (width - rank) * math.log(self.reg)
        shares = counts.to(mu.dtype) / len(index)
        self.mu, self.axes, self.offsets = mu, axes, (axes @ (mu - mu[0])[:, :, None])[:, :, 0]
        self.levels = shares.log() - (log_dets + width * math.log(2 * math.pi)) / 2

    def score_rows(self, features: Tensor) -> Tensor:
        (n_classes, rank, width), means = self.axes.shape, self.mu - self.mu[0]

        def score(rows: Tensor) -> Tensor:
            x = rows - self.mu[0]
            along = torch.addmm(-self.offsets.flatten(), x, self.axes.flatten(0, 1).T)
            squares = along.square_().unflatten(1, (n_classes, rank)).sum(2)
            if rank < width:
                sizes = x.square().sum(1, keepdim=True) + means.square().sum(1)
                squares = (torch.addmm(sizes, x, means.T, alpha=-2) - squares) / self.reg
            scores = -(self.levels - squares / 2).logsumexp(1)
            return torch.where(scores.isfinite(), scores, torch.nan)

        return in_blocks(score, features, rows=min(4096, max(32, _HELD // (n_classes * rank))))
