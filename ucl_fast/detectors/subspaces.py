"""Detectors that ask how well the known features' main axes account for a feature."""

import math
import warnings
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import check_width
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.last_layer import HeadDetector, in_blocks, kept_layer, linear_parts
from ucl_fast.detectors.core.logit_checks import Needs, UnsuitableError, one_logit
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import in_float64
from ucl_fast.ops.inputs import (
    Array,
    InputWarning,
    as_rows,
    as_tensor,
    check_count,
    check_real,
    unit_rows,
)
from ucl_fast.ops.products import add_gram, chosen_products, largest_output, second_moment
from ucl_fast.ops.scores import energy

# pytorch-ood's pseudo-inverses drop singular values under this, times the longer side, of the
# largest. Its scores depend on that, so ours drop the same.
_CUT = torch.finfo(torch.float32).eps


def _eigen(matrix: Tensor, top: int | None = None) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues, and their vectors as columns: all, or the `top` largest."""
    size = len(matrix)
    first = 0 if top is None else size - top
    if not matrix.is_cpu or size < 512:
        values, vectors = torch.linalg.eigh(matrix)
    else:  # SciPy's is about twice as quick, and can leave vectors out
        from scipy.linalg import eigh

        if top and top <= size // 4:
            found = eigh(matrix.numpy(), subset_by_index=(first, size - 1))
            return torch.from_numpy(found[0]), torch.from_numpy(found[1])
        values, vectors = map(torch.from_numpy, eigh(matrix.numpy(), driver="evd"))
    return values[first:], vectors[:, first:]


def _origin(weight: Tensor, bias: Tensor) -> Tensor:
    """The shortest feature whose logits are nearest to zero, -pinv(W) b, in float64."""
    w, b = in_float64(weight), in_float64(bias)
    is_wide = w.shape[0] <= w.shape[1]
    gram = w.new_zeros(min(w.shape), min(w.shape))
    add_gram(gram, w.T if is_wide else w)
    cut, side = (_CUT * max(w.shape)) ** 2, (b if is_wide else w.T @ b)[:, None]
    lowered = gram.clone()
    lowered.diagonal().sub_(cut * gram.norm())
    if torch.linalg.cholesky_ex(lowered).info == 0:  # so nothing would be dropped
        solved = torch.cholesky_solve(side, torch.linalg.cholesky(gram))[:, 0]
    else:
        values, axes = _eigen(gram)
        solved = axes @ torch.where(values > cut * values[-1], (axes.T @ side)[:, 0] / values, 0)
    return -(w.T @ solved if is_wide else solved)


@register("vim", d=None, w=None, b=None)
class ViM(HeadDetector):
    """The energy, plus `alpha` times the feature's distance from the known features' principal
    subspace (Wang et al. 2022). Fitting sets `alpha` so that this matches the mean largest logit.

    Args:
        d: The subspace's dimension. None takes 1,000 for 1,500 features or more, 512 for 768 or
            more, and else half; but at most half the number of known rows.
        w: The last layer's weight (classes, features). If `head` is set, it stands for both.
        b: Its bias, or None if it has none.
    """

    hyperparameter_space = {"d": [16, 32, 64, 128, 256, 512]}  # noqa: RUF012
    _fitted = ("weight", "bias", "u", "main_axes", "other_axes", "alpha")
    weight: Tensor
    bias: Tensor
    u: Tensor
    main_axes: Tensor  # of these two, the one that is cheaper to use is kept; the other is empty
    other_axes: Tensor
    alpha: Tensor

    def __init__(
        self,
        encoder: Model | None,
        d: int | None,
        w: Array | None,
        b: Array | None,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, None, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.d = None if d is None else check_count(d, "d", least=0)
        self.w = None if w is None else as_rows(w, "w")
        self.b = None if b is None else as_tensor(b, "b").detach()
        if self.w is not None and self.b is not None and self.b.shape != self.w.shape[:1]:
            raise ValueError(f"b has shape {tuple(self.b.shape)}; expected ({len(self.w)},)")

    def fit_features(self, features: Array, labels: Array = None) -> Self:  # pytorch-ood's names
        return super().fit_features(features, labels)

    def predict_features(self, x: Array) -> Array:
        return super().predict_features(x)

    def _layer(self) -> tuple[Tensor, Tensor]:
        if self.head is not None:
            return linear_parts(self.head)
        if self.w is None:
            raise pytorch_ood.no_head(self, "w and b")
        return self.w, self.w.new_zeros(len(self.w)) if self.b is None else self.b

    def _dimension(self, n_rows: int, width: int) -> int:
        if self.d is None:
            return min(1000 if width >= 1500 else 512 if width >= 768 else width // 2, n_rows // 2)
        d = self.d
        if d > width:
            d = width // 2
            message = f"d is {self.d}, and there are {width} features; ViM takes d = {d}"
            warnings.warn(message, InputWarning, stacklevel=2)
        if d >= min(n_rows, width):
            raise ValueError(
                f"d is {d}; expected less than the {width} features and the {n_rows} known rows, "
                "or nothing lies outside the subspace"
            )
        return d

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        check_width(features.shape[1])
        x, d = self._widened(features), self._dimension(*features.shape)
        weight, bias = kept_layer(*self._layer(), x)
        origin, n_others = _origin(weight, bias), x.shape[1] - d
        by_main = 2 * d < n_others
        axes = _eigen(second_moment(x, origin), d if by_main else None)[1].to(x.dtype).to(x.device)
        main, others = (axes, axes[:, :0]) if by_main else (axes[:, :0], axes[:, :n_others])
        parts = origin.to(x.dtype).to(x.device), main.contiguous(), others.contiguous()
        residual = in_blocks(lambda rows: _residual(rows, *parts), x).mean()
        if residual == 0:
            raise ValueError(f"the known features lie within {d} dimensions; expected a smaller d")
        top = largest_output(x, weight, bias, backend=self.backend)
        level = (chosen_products(x, weight, top) + bias[top]).mean()
        if level <= 0:
            raise UnsuitableError(
                "ViM weighs the distance from the subspace by the known rows' mean largest logit, "
                f"which is {float(level):.3g}, so far rows would count as known; add one constant "
                "to all of the head's biases, which changes no prediction, or use Mahalanobis"
            )
        self.alpha = level / residual
        self.weight, self.bias, (self.u, self.main_axes, self.other_axes) = weight, bias, parts

    def score_rows(self, features: Tensor) -> Tensor:
        x = self._widened(features)
        weight, bias, *parts = (getattr(self, name).to(x) for name in self._fitted[:-1])

        def score(rows: Tensor) -> Tensor:
            energies: Tensor = energy(F.linear(rows, weight, bias), backend=self.backend)
            return energies + self.alpha * _residual(rows, *parts)

        return in_blocks(score, x)


def _residual(rows: Tensor, origin: Tensor, main: Tensor, others: Tensor) -> Tensor:
    centred = rows - origin
    if others.shape[1]:
        outside = centred @ others
    else:
        outside = torch.addmm(centred, centred @ main, main.T, alpha=-1)
    lengths: Tensor = torch.linalg.vector_norm(outside, dim=1)
    return lengths


@register("pnml", head=None)
class PNML(HeadDetector):
    """The regret of a last layer that may learn the unit feature under any label, from 0 to 1
    (Bibas et al. 2021). Probabilities are kept within [eps, 1 - eps]."""

    _fitted = ("whitening",)
    _needs = Needs.SOFTMAX
    whitening: Tensor  # (axes, d): A^T A is the pseudo-inverse of the unit rows' Gram matrix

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

    def fit_features(self, z: Array, labels: Array = None) -> Self:  # pytorch-ood's name
        return super().fit_features(z, labels)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        check_width(features.shape[1])
        x = in_blocks(unit_rows, self._widened(features), rows=128)
        values, axes = _eigen(second_moment(x) * len(x))
        kept = values > values[-1] * _CUT * len(values)
        whitening = (axes[:, kept] * values[kept].rsqrt()).T
        self.whitening = whitening.to(x.dtype).to(x.device).contiguous()

    def score_rows(self, features: Tensor) -> Tensor:
        x = self._widened(features)
        whitening = self.whitening.to(x)
        least = math.log(max(self.eps, torch.finfo(x.dtype).tiny))

        def regret(rows: Tensor) -> Tensor:
            units = unit_rows(rows)
            log_p = self._logits(units).log_softmax(1).clamp(least, math.log1p(-self.eps))
            if log_p.shape[1] < 2:
                raise one_logit(self)
            spread = (units @ whitening.T).square().sum(1, keepdim=True)
            # With g = s / (1 + s), p / (p + (1 - p) p^g) is 1 / (1 + (1 - p) p^(-1 / (1 + s))).
            odds = (log_p / (-1 - spread)).exp_().mul_(1 - log_p.exp())
            return odds.add_(1).reciprocal_().sum(1).log() / math.log(log_p.shape[1])

        return in_blocks(regret, x)
