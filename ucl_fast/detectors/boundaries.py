"""Detectors that compare a feature with one vector of its predicted class.

So they need the largest logit's place, and not the logits.
"""

from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import class_means
from ucl_fast.detectors.core.last_layer import HeadDetector, in_blocks, kept_layer, linear_parts
from ucl_fast.detectors.core.logit_checks import UnsuitableError
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import in_float64
from ucl_fast.ops.inputs import Array, check_count, check_real, row_blocks
from ucl_fast.ops.products import chosen_products, largest_output

_CACHED_ROWS = 128


class _FromTheMean(HeadDetector):
    weight: Tensor
    bias: Tensor

    def _fit_layer(self, features: Tensor) -> Tensor:
        """Keeps the head's weights, and gives the features' mean."""
        x = self._widened(features)
        self.weight, self.bias = kept_layer(*linear_parts(self._head()), x)
        return x.mean(0)

    def _ratio(
        self, x: Tensor, mean: Tensor, vectors: Tensor, offsets: Tensor | None = None
    ) -> Tensor:
        """((x - mean) . vectors[p] + offsets[p]) / |x - mean|, for the predicted class p."""
        mean, vectors = mean.to(x), vectors.to(x)

        def ratio(rows: Tensor, predicted: Tensor) -> Tensor:
            centred = rows - mean
            along = chosen_products(centred, vectors, predicted)
            along = along if offsets is None else along + offsets[predicted]
            return along / torch.linalg.vector_norm(centred, dim=1).clamp_min(1e-8)

        predicted = largest_output(x, self.weight.to(x), self.bias.to(x), backend=self.backend)
        return in_blocks(ratio, x, predicted, rows=_CACHED_ROWS)


@register("fdbd", head=None)
class fDBD(_FromTheMean):
    """Minus the mean distance to the predicted class's decision boundaries, over the distance to
    the known features' mean (Liu and Qin 2024). `head` is a `torch.nn.Linear`.

    The distance between classes p and c is (z_p - z_c) / |w_p - w_c|. That is linear in the
    feature, so fitting sums it over c into one vector for each p. Two classes with the same
    weights have no boundary, and add nothing.
    """

    _fitted = ("weight", "bias", "train_mean", "normals", "offsets")
    train_mean: Tensor
    normals: Tensor
    offsets: Tensor

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        if len(linear_parts(self._head())[0]) < 2:
            raise UnsuitableError(
                "head has 1 class, a single logit; expected at least 2, to have a boundary. For a "
                "binary classifier, give a head with the weights (-w, w) / 2"
            )
        self.train_mean = self._fit_layer(features)
        w = in_float64(self.weight)
        w = w - w.mean(0)
        at_mean = w @ in_float64(self.train_mean) + in_float64(self.bias)
        layer, squares, sums = torch.cat([w, at_mean[:, None]], 1), w.square().sum(1), []
        for rows in row_blocks(len(w), len(w)):
            sizes = squares[rows, None] + squares
            gaps = torch.addmm(sizes, w[rows], w.T, alpha=-2)
            inverse = torch.where(gaps > 1e-13 * sizes, gaps.rsqrt(), 0)
            sums.append(inverse.sum(1, keepdim=True) * layer[rows] - inverse @ layer)
        means = (torch.cat(sums) / (len(w) - 1)).to(self.weight.dtype).to(self.weight.device)
        self.normals, self.offsets = means[:, :-1].contiguous(), means[:, -1].contiguous()

    def score_rows(self, features: Tensor) -> Tensor:
        return -self._ratio(self._widened(features), self.train_mean, self.normals, self.offsets)


@register("nci", head=None)
class NCI(_FromTheMean):
    """Minus the length of the predicted class's weights along the centred feature, and minus
    `alpha` times the feature's L1 norm (Liu and Qin 2025). `head` is a `torch.nn.Linear`."""

    hyperparameter_space = {"alpha": [0.0, 0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0]}  # noqa: RUF012
    _fitted = ("weight", "bias", "global_mean")
    global_mean: Tensor

    def __init__(
        self,
        encoder: Model | None,
        head: Model | None,
        alpha: float = 0.0,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, head, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.alpha = check_real(alpha, "alpha", zero=True)

    def predict_features(self, features: Array) -> Array:  # pytorch-ood's name
        return super().predict_features(features)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        self.global_mean = self._fit_layer(features)

    def score_rows(self, features: Tensor) -> Tensor:
        x = self._widened(features)
        scores = -self._ratio(x, self.global_mean, self.weight)
        if self.alpha == 0:
            return scores
        return scores - self.alpha * in_blocks(lambda r: r.abs().sum(1), x, rows=_CACHED_ROWS)


@register("she", head=None)
class SHE(HeadDetector):
    """Minus the inner product with the predicted class's pattern: the mean of the known features
    that the head put in that class rightly (Zhang et al. 2023)."""

    _fitted = ("patterns",)
    patterns: Tensor

    def fit_features(self, z: Array, y: Array, batch_size: int = 1024) -> Self:  # type: ignore[override]
        """`batch_size` is pytorch-ood's bound on memory. The work is in blocks whatever it is."""
        check_count(batch_size, "batch_size")
        if y is None:
            raise TypeError("y is None; expected each row's class")
        return super().fit_features(z, y)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        x = self._widened(features)
        n_classes = self._logits(x[:1]).shape[1]
        if labels.max() >= n_classes:
            raise ValueError(f"y must have labels from 0 to {n_classes - 1}, one for each logit")
        right = self._predicted(x) == labels
        missing = (labels[right].bincount(minlength=n_classes) == 0).nonzero()
        if len(missing):
            raise ValueError(
                f"the head puts no row of class {int(missing[0])} in that class; SHE expects at "
                "least one for each class"
            )
        means = class_means(x, torch.where(right, labels, n_classes))[0]
        self.patterns = means[:n_classes].to(x.dtype).to(x.device)

    def score_rows(self, features: Tensor) -> Tensor:
        x = self._widened(features)
        products = chosen_products(x, self.patterns.to(x), self._predicted(x))
        return torch.where(products.isfinite(), -products, torch.nan)
