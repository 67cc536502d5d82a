"""Detectors that fit one Gaussian to each class, with a shared covariance.

Whitened by that covariance, a Mahalanobis distance is a plain one. So scoring is one matrix product
and `assign`, whatever the number of classes. It is in float64, since features' covariances are
often close to singular.
"""

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import check_width, class_means
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.base import FeaturesDetector
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.assign import assign
from ucl_fast.ops.devices import in_float64
from ucl_fast.ops.inputs import unit_rows
from ucl_fast.ops.products import add_gram

_RIDGE = 1e-6
_BLOCK = 4096  # rows held in float64 at once


def _scatter(features: Tensor, means: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """The scatter matrix about each row's mean, with the ridge, and W with W W^T its inverse."""
    scatter = means.new_zeros(features.shape[1], features.shape[1])
    for rows, classes in zip(features.split(_BLOCK), index.split(_BLOCK), strict=True):
        add_gram(scatter, rows.to(means.device) - means[classes])
    identity = torch.eye(len(scatter), dtype=scatter.dtype, device=scatter.device)
    ridged = scatter + _RIDGE * identity
    factor, failed = torch.linalg.cholesky_ex(ridged, upper=True)
    if not failed and (factor.diagonal().square() > 1e-8 * ridged.diagonal()).all():
        return ridged, torch.linalg.solve_triangular(factor, identity, upper=True).contiguous()
    variances, axes = torch.linalg.eigh(scatter)  # slower, but rounding cannot outweigh the ridge
    return ridged, axes * (variances.clamp_min(0) + _RIDGE).rsqrt()


@register("mahalanobis")
class Mahalanobis(FeaturesDetector):
    """Half the squared Mahalanobis distance to the nearest class mean (Lee et al. 2018).

    As in pytorch-ood, `cov` is the scatter matrix, not divided by the number of rows, plus 1e-6.
    """

    _fitted: tuple[str, ...] = ("mu", "cov", "whitening", "white_means")
    _keeps_features = False
    mu: Tensor
    cov: Tensor
    whitening: Tensor
    white_means: Tensor

    @property
    def precision(self) -> Tensor | None:
        return self.whitening @ self.whitening.T if self.is_fitted else None

    @property
    def n_classes(self) -> int:
        if not self.is_fitted:
            raise pytorch_ood.not_fitted(self)
        return len(self.mu)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        check_width(features.shape[1])
        self.mu, index = class_means(features, labels)
        self.cov, self.whitening = _scatter(features, self.mu, index)
        self.white_means = (self.mu - self.mu[0]) @ self.whitening

    def score_rows(self, features: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # a loop would fix the number of rows
            return self._score_block(features)
        return torch.cat([self._score_block(rows) for rows in features.split(_BLOCK)])

    def _score_block(self, features: Tensor) -> Tensor:
        return self._nearest_square(features) / 2

    def _nearest_square(self, features: Tensor) -> Tensor:
        white = (features - self.mu[0]) @ self.whitening
        squares: Tensor = assign(white, self.white_means, backend=self.backend)[1]
        return squares


@register("rmd")
class RMD(Mahalanobis):
    """The squared Mahalanobis distance to the nearest class, less that to one Gaussian over all
    classes (Ren et al. 2021)."""

    _fitted = (*Mahalanobis._fitted, "background_mu", "background_cov", "background_whitening")
    background_mu: Tensor
    background_cov: Tensor
    background_whitening: Tensor

    @property
    def background_precision(self) -> Tensor | None:
        return self.background_whitening @ self.background_whitening.T if self.is_fitted else None

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        super().fit_rows(features, labels)
        mean, index = class_means(features, torch.zeros_like(labels))
        self.background_mu = mean[0]
        self.background_cov, self.background_whitening = _scatter(features, mean, index)

    def _score_block(self, features: Tensor) -> Tensor:
        white = (features - self.background_mu) @ self.background_whitening
        return self._nearest_square(features) - white.square().sum(1)


class _OnUnitRows(Mahalanobis):
    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        blocks = [unit_rows(in_float64(rows)) for rows in features.split(_BLOCK)]
        super().fit_rows(torch.cat(blocks), labels)

    def _score_block(self, features: Tensor) -> Tensor:
        return super()._score_block(unit_rows(features.double()))


@register("mahalanobis_pp")
class MahalanobisPlusPlus(_OnUnitRows):
    """Mahalanobis++: `Mahalanobis` on features scaled to length 1 (Müller and Hein 2025)."""


@register("rmd_pp")
class RMDPlusPlus(_OnUnitRows, RMD):
    """`RMD` on features scaled to length 1 (Müller and Hein 2025)."""
