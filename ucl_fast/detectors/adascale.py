"""Implements AdaSCALE.

The paper is Regmi, "AdaSCALE: Adaptive Scaling for OOD Detection" (2025):
https://arxiv.org/abs/2503.08023

The input values that matter least to the winning logit take a step along its gradient's sign. With
a and a' the features before and after the step:

    Q = lmbda * sum |a' - a| over the largest share k2 of a
        + sum max(a', 0) over the largest share k1 of a
    percentile = high - F(Q) * (high - low)

F(Q) is the share of the fitted inputs whose Q is no higher. The row is then scaled as by SCALE or
LTS at that percentile, and the score is the energy.
"""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.feature_maps import (
    Scorer,
    ScoresItsHead,
    apply_head,
    apply_scorer,
    known_rows,
    require_head,
)
from ucl_fast.detectors.core.models import Model, call_model
from ucl_fast.detectors.core.pooling import check_channel_axis, pool_features
from ucl_fast.detectors.core.scaling import fall_back_to_unscaled, positive_ratio
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import move_to, no_autocast
from ucl_fast.ops.inputs import Array, check_finite, check_real, like, result_dtype
from ucl_fast.ops.shaping import check_fraction

_VARIANTS = ("adascale-a", "adascale-l")


class AdaSCALE(ScoresItsHead):
    """Scores as SCALE does, with a percentile that is higher the more known an input looks.

    The percentile comes from how far a small step on the input moves the largest features, compared
    with the fitted inputs. So fit it on known inputs that the model was not trained on. It takes
    its own gradient, and runs the encoder twice.

    The formulas, names and defaults were checked against the implementation in OpenOOD, with
    fractions for its percentages. They were not checked against the paper's text, which may name
    `k1` and `k2` the other way round, nor against its published figures.

    The paper is Regmi 2025: https://arxiv.org/abs/2503.08023

    Args:
        encoder: Maps inputs to features (n, d). Maps (n, d, h, w) are averaged over their pixels.
        head: The layers from the features to the logits.
        variant: Let r be the features' sum over the sum of those above the percentile, with
            negative ones counted as zero. "adascale-a" multiplies the features by exp(r), and
            "adascale-l" the logits by r squared.
        percentile: The lowest and the highest percentile, as two fractions.
        detector: Scores the resulting logits. The default is the energy.
        k1: The share of the largest features whose values after the step are summed.
        k2: The share of the largest features whose changes are summed.
        lmbda: The weight of the summed changes.
        o: The share of the input's values that take the step.
        eps: The length of the step.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: `variant` is unknown, or a share or a percentile is out of range.
    """

    requires_fit = True
    needs_head = True
    hyperparameter_space = {  # noqa: RUF012
        "percentile": [(low / 100, high / 100) for low in (60, 70, 80) for high in (85, 90, 95, 99)]
    }
    _pytorch_ood_base = "GradientDetector"
    _model_attribute = "encoder"
    _state_names = ("known_shifts",)
    known_shifts: Tensor
    """These are the values of Q for the fitted inputs, sorted."""

    def __init__(
        self,
        encoder: Model | None,
        head: Model | None = None,
        variant: str = "adascale-a",
        percentile: tuple[float, float] = (0.75, 0.85),
        detector: Scorer | None = None,
        *,
        k1: float = 0.05,
        k2: float = 0.01,
        lmbda: float = 10.0,
        o: float = 0.05,
        eps: float = 0.5,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(dtype=dtype, backend=backend)
        if variant not in _VARIANTS:
            raise ValueError(f"variant is {variant!r}; expected one of {', '.join(_VARIANTS)}")
        self.encoder, self.head, self.detector = encoder, head, detector
        self.variant, self.percentile = variant, percentile
        self.k1, self.k2 = check_fraction(k1, "k1"), check_fraction(k2, "k2")
        self.lmbda, self.o = check_real(lmbda, "lmbda", zero=True), check_fraction(o, "o")
        self.eps = check_real(eps, "eps", zero=True)
        self._check_percentile()

    def fit(self, data_loader: Iterable[Any]) -> Self:
        def shifts(x: Tensor) -> Tensor:
            with torch.inference_mode(False), torch.enable_grad():
                return self._shifts(*self._forward(x))[:, None]

        known = known_rows(*self._collect_outputs(data_loader, shifts))
        check_finite(known, "the encoder's output")
        self.known_shifts = known[:, 0].sort().values
        return self

    def predict(self, x: Array) -> Array:
        with torch.inference_mode(False), torch.enable_grad():
            return like(self._score_from(*self._forward(x)), x)

    def _forward(self, x: Array) -> tuple[Tensor, Tensor]:
        """Returns a differentiable copy of the inputs, and the encoder's output for it."""
        inputs = self._to_device(x, "x")
        if not inputs.is_floating_point():
            raise TypeError(f"x has dtype {inputs.dtype}; AdaSCALE expects floating-point inputs")
        inputs = inputs.detach().clone().requires_grad_()
        return inputs, call_model(self._require_model(), inputs.clone())

    def _score_from(self, inputs: Tensor, output: Tensor) -> Tensor:
        """Returns the scores, given a pass of the encoder that kept its graph."""
        if not self.is_fitted:
            raise pytorch_ood.not_fitted_error(self)
        shifts, features = self._shifts(inputs, output), pool_features(output.detach(), None)
        known = move_to(self.known_shifts, shifts.device)
        low, high = self._check_percentile()
        ranks = torch.searchsorted(known.to(shifts.dtype), shifts, right=True)
        count, head = features.shape[1], require_head(self)
        shares = torch.arange(len(known) + 1, dtype=torch.float64) / len(known)
        kept_by_rank = count - (count * (high - shares * (high - low))).round().long()
        kept = kept_by_rank.clamp_min(1).to(ranks.device)[ranks]
        with torch.no_grad(), no_autocast(features.device):
            ratio = positive_ratio(features, kept, self.backend)
            if self.variant == "adascale-a":
                logits = apply_head(head, (features * ratio.exp()).to(features.dtype))
            else:
                logits = apply_head(head, features.clone()) * ratio.square()
            scores = fall_back_to_unscaled(
                apply_scorer(self, self.detector, logits),
                features,
                lambda: apply_scorer(self, self.detector, apply_head(head, features.clone())),
            )
        return scores.to(result_dtype(features.dtype, self.dtype))

    def _shifts(self, inputs: Tensor, output: Tensor) -> Tensor:
        """Returns Q for each input, which measures how its largest features respond to the step."""
        remedy = "let the encoder return their mean, (n, d)"
        check_channel_axis(output, remedy, inputs, by_values=not self.is_fitted)
        features, head = pool_features(output, None), require_head(self)
        logits = self._check_output(apply_head(head, features.clone()), head, features)
        if not logits.requires_grad or not output.requires_grad:
            raise ValueError("the logits have no gradient; AdaSCALE needs one by the input")
        (gradient,) = torch.autograd.grad(logits.max(1).values.sum(), inputs, retain_graph=True)
        with torch.no_grad():
            gradient = gradient.flatten(1)
            weakest = (
                gradient.abs()
                .topk(_count_of_share(gradient, self.o), largest=False, sorted=False)
                .indices
            )
            step = torch.zeros_like(gradient).scatter(
                1, weakest, gradient.gather(1, weakest).sign()
            )
            stepped = call_model(self._require_model(), inputs + self.eps * step.view(inputs.shape))
            dtype = result_dtype(features.dtype)
            before, after = features.to(dtype), pool_features(stepped, None).to(dtype)
            n_summed, n_compared = (
                _count_of_share(before, self.k1),
                _count_of_share(before, self.k2),
            )
            largest = before.topk(max(n_summed, n_compared)).indices
            before, after = before.gather(1, largest), after.gather(1, largest)
            change = (after - before)[:, :n_compared].abs().sum(1)
            return after[:, :n_summed].relu().sum(1) + self.lmbda * change

    def _check_percentile(self) -> tuple[float, float]:
        """Returns (low, high) after checking them, since a search may have changed them."""
        pair = self.percentile
        if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] > pair[1]:
            raise ValueError(f"percentile is {pair!r}; expected two fractions, (low, high)")
        return check_fraction(pair[0], "percentile"), check_fraction(pair[1], "percentile")


def _count_of_share(rows: Tensor, share: float) -> int:
    """Returns how many of a row's values a share is: rounded down, but at least one if above 0."""
    return max(int(share > 0), int(rows.shape[1] * share + 1e-9))
