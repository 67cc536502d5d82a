"""Implements ViM, virtual-logit matching.

The paper is Wang et al., "ViM: Out-Of-Distribution with Virtual-logit Matching" (CVPR 2022):
https://arxiv.org/abs/2203.10807

Let u = -pinv(W) b, and let r(x) be the distance of x - u from the span of the known features' d
principal axes about u. The score is:

    alpha * r(x) - logsumexp(W x + b)
"""

import warnings
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import check_width
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.blocks import in_blocks
from ucl_fast.detectors.core.eigen import PINV_CUTOFF, eigendecompose
from ucl_fast.detectors.core.last_layer import HeadDetector, copy_layer, linear_parts
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import to_float64
from ucl_fast.ops.inputs import Array, InputWarning, as_rows, as_tensor, check_count
from ucl_fast.ops.products import add_gram, linear_argmax, products_with_chosen, second_moment
from ucl_fast.ops.scores import energy

_LEAST_SHARE_OUTSIDE = 0.1  # A difference of squares then loses at most one digit.


@register("vim", d=None, w=None, b=None)
class ViM(HeadDetector):
    """Scores features by the energy plus `alpha` times their distance from a principal subspace.

    Fitting finds the known features' subspace, and sets `alpha` so that their mean scaled distance
    equals their mean largest logit.

    The paper is Wang et al. 2022: https://arxiv.org/abs/2203.10807

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        d: The subspace's dimension. None takes 1,000 for 1,500 features or more, 512 for 768 or
            more, and else half of them, but at most half the number of known rows. If `d` is more
            than the number of features, half of them are taken, with a warning.
        w: The last layer's weight (classes, features). If the attribute `head` is set, it stands
            for both `w` and `b`.
        b: The last layer's bias, or None if it has none.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: `b` does not match `w`. In fitting, nothing lies outside the subspace, or the
            known rows' mean largest logit is not above 0, which would reverse the order.
    """

    hyperparameter_space = {"d": [16, 32, 64, 128, 256, 512]}  # noqa: RUF012
    _state_names = ("weight", "bias", "u", "main_axes", "other_axes", "alpha")
    weight: Tensor
    bias: Tensor
    u: Tensor
    main_axes: Tensor
    """These span the subspace. They are left empty if `other_axes` is cheaper to use."""
    other_axes: Tensor
    """These span the subspace's complement. They are left empty if `main_axes` is used."""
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

    def fit_features(self, features: Array, labels: Array = None) -> Self:
        """Fits the detector on features. The arguments have the names that pytorch-ood gives them.

        Args:
            features: Features (n, d), or maps or tokens that are averaged to that shape.
            labels: Each row's class, or None if all rows are known. Rows labelled below 0 are left
                out.

        Returns:
            The detector itself.
        """
        return super().fit_features(features, labels)

    def predict_features(self, x: Array) -> Array:
        """Scores features. The argument has the name that pytorch-ood gives it.

        Args:
            x: Features (n, d), or maps or tokens that are averaged to that shape.

        Returns:
            The scores (n,). Higher means more novel.
        """
        return super().predict_features(x)

    def _weight_and_bias(self) -> tuple[Tensor, Tensor]:
        if self.head is not None:
            return linear_parts(self.head)
        if self.w is None:
            raise pytorch_ood.no_head_error(self, "w and b")
        return self.w, self.w.new_zeros(len(self.w)) if self.b is None else self.b

    def _dimension(self, n_rows: int, width: int) -> int:
        """Returns the subspace's dimension for `n_rows` known rows of `width` features."""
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
        x, d = self._widen(features), self._dimension(*features.shape)
        weight, bias = copy_layer(*self._weight_and_bias(), x)
        origin, n_others = _origin(weight, bias), x.shape[1] - d
        uses_main_axes = 2 * d < n_others
        axes = (
            eigendecompose(second_moment(x, origin), d if uses_main_axes else None)[1]
            .to(x.dtype)
            .to(x.device)
        )
        if uses_main_axes:
            main, others = axes, axes[:, :0]
        else:
            main, others = axes[:, :0], axes[:, :n_others]
        parts = origin.to(x.dtype).to(x.device), main.contiguous(), others.contiguous()
        residual = in_blocks(lambda rows: _residual(rows, *parts), x).mean()
        if residual == 0:
            raise ValueError(f"the known features lie within {d} dimensions; expected a smaller d")
        top = linear_argmax(x, weight, bias, backend=self.backend)
        mean_top_logit = (products_with_chosen(x, weight, top) + bias[top]).mean()
        if mean_top_logit <= 0:
            raise ValueError(
                "ViM weighs the distance from the subspace by the known rows' mean largest logit, "
                f"which is {float(mean_top_logit):.3g}, so far rows would count as known; add "
                "one constant to all of the head's biases, which changes no prediction, or use "
                "Mahalanobis"
            )
        self.alpha = mean_top_logit / residual
        self.weight, self.bias = weight, bias
        self.u, self.main_axes, self.other_axes = parts

    def score_rows(self, features: Tensor) -> Tensor:
        x = self._widen(features)
        weight, bias, *parts = (getattr(self, name).to(x) for name in self._state_names[:-1])

        def score(rows: Tensor) -> Tensor:
            energies: Tensor = energy(F.linear(rows, weight, bias), backend=self.backend)
            return energies + self.alpha * _residual(rows, *parts)

        return in_blocks(score, x)


def _origin(weight: Tensor, bias: Tensor) -> Tensor:
    """Returns the shortest feature whose logits are nearest to zero, -pinv(W) b, in float64."""
    w, b = to_float64(weight), to_float64(bias)
    is_wide = w.shape[0] <= w.shape[1]
    gram = w.new_zeros(min(w.shape), min(w.shape))
    add_gram(gram, w.T if is_wide else w)
    cutoff, right_side = (PINV_CUTOFF * max(w.shape)) ** 2, (b if is_wide else w.T @ b)[:, None]
    lowered = gram.clone()
    lowered.diagonal().sub_(cutoff * gram.norm())
    if torch.linalg.cholesky_ex(lowered).info == 0:  # The pseudo-inverse would drop nothing.
        solved = torch.cholesky_solve(right_side, torch.linalg.cholesky(gram))[:, 0]
    else:
        values, axes = eigendecompose(gram)
        solved = axes @ torch.where(
            values > cutoff * values[-1], (axes.T @ right_side)[:, 0] / values, 0
        )
    return -(w.T @ solved if is_wide else solved)


def _residual(rows: Tensor, origin: Tensor, main: Tensor, others: Tensor) -> Tensor:
    """Returns each row's distance from the subspace, using whichever axes are not empty."""
    centred = rows - origin
    if others.shape[1]:
        return _lengths(centred @ others)
    inside = centred @ main
    if torch.compiler.is_compiling() or not rows.is_cpu or centred.requires_grad:
        return _lengths(torch.addmm(centred, inside, main.T, alpha=-1))
    # Pythagoras saves the second product, but loses digits for a row that is near the subspace.
    whole = _lengths(centred).square()
    squares = whole - _lengths(inside).square()
    lengths, is_near = squares.sqrt(), ~(squares > _LEAST_SHARE_OUTSIDE * whole)
    lengths[is_near] = _lengths(torch.addmm(centred[is_near], inside[is_near], main.T, alpha=-1))
    return lengths


def _lengths(rows: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return lengths
