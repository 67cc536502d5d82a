"""AdaSCALE (Regmi 2025)."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.feature_maps import (
    Scorer,
    ScoresItsHead,
    head_of,
    known_rows,
    logits_of,
    scored,
)
from ucl_fast.detectors.core.models import Model, call_model
from ucl_fast.detectors.core.pooling import doubt_the_channel_axis, pooled
from ucl_fast.detectors.core.scale_factors import or_unscaled, positive_ratio
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import moved, no_autocast
from ucl_fast.ops.inputs import Array, check_finite, check_real, like, result_dtype
from ucl_fast.ops.shaping import check_fraction

_VARIANTS = ("adascale-a", "adascale-l")


class AdaSCALE(ScoresItsHead):
    """SCALE with a percentile for each input: the more known it looks, the higher.

    The input values that matter least to the winning logit take a step along its gradient's sign.
    With a and a' the features before and after, Q = lmbda * sum |a' - a| over the largest share
    `k2` of a, plus sum max(a', 0) over the largest share `k1`. The percentile is high - F(Q) *
    (high - low), where F is the share of the fitted inputs' Q that are no higher. So fit it on
    known inputs that the model was not trained on. It takes its own gradient, and runs the encoder
    twice.

    The formulas, names and defaults were checked against the implementation in OpenOOD, with
    fractions for its percentages. They were not checked against the paper's text, which may name
    `k1` and `k2` the other way round, nor against its published figures.

    Args:
        encoder: Gives features (n, d). Maps (n, d, h, w) are averaged over their pixels.
        variant: With r = the features' sum / the sum of those above the percentile, negative ones
            counted as zero, "adascale-a" multiplies the features by exp(r), and "adascale-l" the
            logits by r squared.
        percentile: (low, high).
        o: The share of the input's values that take the step.
        eps: The length of the step.
        detector: Scores the logits. The default is the energy.
    """

    requires_fit = True
    needs_head = True
    hyperparameter_space = {  # noqa: RUF012
        "percentile": [(low / 100, high / 100) for low in (60, 70, 80) for high in (85, 90, 95, 99)]
    }
    _pytorch_ood_base = "GradientDetector"
    _model_attribute = "encoder"
    _fitted = ("known_shifts",)
    known_shifts: Tensor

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
        self._bounds()

    def fit(self, data_loader: Iterable[Any]) -> Self:
        def shifts(x: Tensor) -> Tensor:
            with torch.inference_mode(False), torch.enable_grad():
                return self._shifts(*self._forward(x))[:, None]

        known = known_rows(*self._gathered(data_loader, shifts))
        check_finite(known, "the encoder's output")
        self.known_shifts = known[:, 0].sort().values
        return self

    def predict(self, x: Array) -> Array:
        with torch.inference_mode(False), torch.enable_grad():
            return like(self._score_from(*self._forward(x)), x)

    def _forward(self, x: Array) -> tuple[Tensor, Tensor]:
        inputs = self._placed(x, "x")
        if not inputs.is_floating_point():
            raise TypeError(f"x has dtype {inputs.dtype}; AdaSCALE expects floating-point inputs")
        inputs = inputs.detach().clone().requires_grad_()
        return inputs, call_model(self._model(), inputs.clone())

    def _score_from(self, inputs: Tensor, output: Tensor) -> Tensor:
        """The scores, given a pass of the encoder that kept its graph."""
        if not self.is_fitted:
            raise pytorch_ood.not_fitted(self)
        shifts, features = self._shifts(inputs, output), pooled(output.detach(), None)
        known, (low, high) = moved(self.known_shifts, shifts.device), self._bounds()
        places = torch.searchsorted(known.to(shifts.dtype), shifts, right=True)
        count, head = features.shape[1], head_of(self)
        shares = torch.arange(len(known) + 1, dtype=torch.float64) / len(known)
        kept_at = count - (count * (high - shares * (high - low))).round().long()
        kept = kept_at.clamp_min(1).to(places.device)[places]
        with torch.no_grad(), no_autocast(features.device):
            ratio = positive_ratio(features, kept, self.backend)
            if self.variant == "adascale-a":
                logits = logits_of(head, (features * ratio.exp()).to(features.dtype))
            else:
                logits = logits_of(head, features.clone()) * ratio.square()
            scores = or_unscaled(
                scored(self, self.detector, logits),
                features,
                lambda: scored(self, self.detector, logits_of(head, features.clone())),
            )
        return scores.to(result_dtype(features.dtype, self.dtype))

    def _shifts(self, inputs: Tensor, output: Tensor) -> Tensor:
        """Q of each input."""
        remedy = "let the encoder return their mean, (n, d)"
        doubt_the_channel_axis(output, remedy, inputs, by_values=not self.is_fitted)
        features, head = pooled(output, None), head_of(self)
        logits = self._checked_output(logits_of(head, features.clone()), head, features)
        if not logits.requires_grad or not output.requires_grad:
            raise ValueError("the logits have no gradient; AdaSCALE needs one by the input")
        (slopes,) = torch.autograd.grad(logits.max(1).values.sum(), inputs, retain_graph=True)
        with torch.no_grad():
            slopes = slopes.flatten(1)
            moving = slopes.abs().topk(_count(slopes, self.o), largest=False, sorted=False).indices
            step = torch.zeros_like(slopes).scatter(1, moving, slopes.gather(1, moving).sign())
            stepped = call_model(self._model(), inputs + self.eps * step.view(inputs.shape))
            real = result_dtype(features.dtype)
            before, after = features.to(real), pooled(stepped, None).to(real)
            many, few = _count(before, self.k1), _count(before, self.k2)
            largest = before.topk(max(many, few)).indices
            before, after = before.gather(1, largest), after.gather(1, largest)
            return after[:, :many].relu().sum(1) + self.lmbda * (after - before)[:, :few].abs().sum(
                1
            )

    def _bounds(self) -> tuple[float, float]:
        pair = self.percentile
        if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] > pair[1]:
            raise ValueError(f"percentile is {pair!r}; expected two fractions, (low, high)")
        return check_fraction(pair[0], "percentile"), check_fraction(pair[1], "percentile")


def _count(rows: Tensor, share: float) -> int:
    """Rounded down, but a share above zero is at least one value."""
    return max(int(share > 0), int(rows.shape[1] * share + 1e-9))
