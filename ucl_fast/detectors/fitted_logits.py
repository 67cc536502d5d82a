"""Detectors on logits that have something learned: a temperature, templates or weights."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.data.arrays import label_vector
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.base import LogitsDetector
from ucl_fast.detectors.core.last_layer import every_row_known, in_blocks
from ucl_fast.detectors.core.logit_checks import Needs, UnsuitableError, check_logits
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.logits import MaxSoftmax
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import float64_device, in_float64, moved, no_autocast
from ucl_fast.ops.inputs import (
    Array,
    as_labels,
    as_logits,
    as_tensor,
    check_finite,
    result_dtype,
    row_blocks,
)
from ucl_fast.ops.scores import energy, max_softmax, score_logits

_TEMPERATURES = 1e-3, 1e3  # where the best one is looked for


class FittedOnLogits(LogitsDetector):
    """Checks what is given for fitting and for scoring."""

    requires_fit = True
    _needs = Needs.SOFTMAX

    def _known(self, logits: Array, y: Array, *, as_classes: bool = True) -> tuple[Tensor, Tensor]:
        """The logits and labels of the rows whose label is 0 or more."""
        z = as_logits(self._placed(logits, "logits")).detach()
        check_logits(self, z, self._needs)
        is_whole = isinstance(y, Tensor) and not y.is_floating_point()
        labels = as_labels(y if is_whole else label_vector(y, "y", len(z)), "y", len(z))
        known = (labels := labels.to(z.device)) >= 0
        if not known.any() or (as_classes and labels.max() >= z.shape[1]):
            raise ValueError(f"y must have labels from 0 to {z.shape[1] - 1}, one for each logit")
        check_finite(torch.where(known, z.amax(1), 0)[:, None], "logits")  # -inf masks a class
        return (z, labels) if known.all() else (z[known], labels[known])

    def _checked(self, logits: Tensor, per_class: Tensor | None) -> Tensor:
        """The logits in the scores' dtype or wider. `per_class` has a column for each."""
        if not self.is_fitted:
            raise pytorch_ood.not_fitted(self)
        z = as_logits(logits)
        if per_class is not None and z.shape[1] != per_class.shape[-1]:
            raise ValueError(f"logits has {z.shape[1]} classes; expected {per_class.shape[-1]}")
        return z.to(torch.promote_types(z.dtype, result_dtype(z.dtype, self.dtype)))


@register("temperature_scaling")
class TemperatureScaling(FittedOnLogits):
    """Minus the largest softmax probability, at a temperature `t` that is fitted to lower the
    labels' negative log-likelihood (Guo et al. 2017). Fit it on rows that the model has not seen.

    Args:
        converge: Find the best temperature. The default takes pytorch-ood's 50 short steps from 1,
            which stop well before it.
    """

    _fitted = ("t",)
    t: Tensor
    score = MaxSoftmax.score

    def __init__(
        self,
        model: Model | None,
        *,
        converge: bool = False,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(model, dtype=dtype, backend=backend)
        self.converge = converge

    def fit_logits(self, logits: Array, labels: Array) -> Self:
        z, y = self._known(logits, labels)
        own = z.gather(1, y[:, None])
        check_finite(own, "the labels' logits")
        mean_own = in_float64(own).mean()

        def slope(t: float) -> float:
            """Of the loss: (z_y - E[z]) / t^2, where E[z] is -energy - t * entropy."""
            if not t > 0:
                raise UnsuitableError(
                    f"the steps reached a temperature of {t:.3g}; use converge=True, as in "
                    "TemperatureScaling(None, converge=True)"
                )
            found = score_logits(z, ["energy", "entropy"], temperature=t, backend=self.backend)
            energies, entropies = (in_float64(values).mean() for values in found.values())
            return float(mean_own + energies + t * entropies) / t**2

        t = _root(slope) if self.converge else _short_steps(slope)
        self.t = torch.tensor(t, dtype=result_dtype(z.dtype, self.dtype), device=z.device)
        return self

    def score_rows(self, logits: Tensor) -> Tensor:
        z, options = self._checked(logits, None), {"dtype": self.dtype, "backend": self.backend}
        if torch.compiler.is_compiling() or not self.t.is_cpu:  # where t cannot be read for free
            return torch.neg(max_softmax(z / self.t.to(z), **options))
        return torch.neg(max_softmax(z, temperature=float(self.t), **options))


def _short_steps(slope: Callable[[float], float]) -> float:
    """L-BFGS at a rate of 0.01, which for one unknown is the secant method."""
    t, now, scale = 1.0, slope(1.0), 1.0
    step = -0.01 * now / max(1.0, abs(now))
    for _ in range(50):
        if now * now * scale < 1e-9:
            break
        t, before = t + step, now
        now = slope(t)
        if (now - before) * step > 1e-10:
            scale = step / (now - before)
        step = -0.01 * scale * now
    return t


def _root(slope: Callable[[float], float]) -> float:
    """By halving, since the loss is convex in 1 / t."""
    low, high = _TEMPERATURES
    while high > low * (1 + 1e-6):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if slope(middle) < -1e-6 / middle**2 else (low, middle)
    if low in _TEMPERATURES or high in _TEMPERATURES:
        raise ValueError(
            f"the loss still falls at a temperature of {high:.3g}; expected its least within "
            f"{_TEMPERATURES}, so check that the labels belong to these logits"
        )
    return high


@register("kl_matching")
class KLMatching(FittedOnLogits):
    """The least KL divergence of the softmax from a template: the mean softmax of the known rows
    that were put in one class (Hendrycks et al. 2022). Fitting needs no labels."""

    _fitted = ("log_templates",)
    log_templates: Tensor  # a row for each class that was predicted

    def fit_logits(self, logits: Array, labels: Array = None) -> Self:
        given = every_row_known(logits) if labels is None else labels
        z = self._known(logits, given, as_classes=False)[0]
        predicted = score_logits(z, ["argmax"], backend=self.backend)["argmax"]
        classes, index = predicted.to(float64_device(z.device)).unique(return_inverse=True)
        sums = index.new_zeros(len(classes), z.shape[1], dtype=torch.float64)
        for rows in row_blocks(*z.shape):
            sums.index_put_((index[rows],), in_float64(z[rows]).softmax(1), accumulate=True)
        logs = (sums / index.bincount()[:, None]).clamp_min(torch.finfo(sums.dtype).tiny).log()
        self.log_templates = logs.to(result_dtype(z.dtype, self.dtype)).to(z.device)
        return self

    def score_rows(self, logits: Tensor) -> Tensor:
        z = self._checked(logits, self.log_templates)
        logs = moved(self.log_templates, z.device).to(z)

        def least(rows: Tensor) -> Tensor:
            entropy: Tensor = score_logits(rows, ["entropy"], backend=self.backend)["entropy"]
            # Subnormal numbers would slow the product many times, and add nothing to it.
            p = torch.threshold(rows.softmax(1), 1e-30, 0.0)
            return -(p @ logs.T).amax(1) - entropy

        with no_autocast(z.device):
            return in_blocks(least, z).to(result_dtype(logits.dtype, self.dtype))


@register("weighted_ebo", weights=None)
class WeightedEBO(LogitsDetector):
    """The energy with a weight for each class, -log sum(relu(weights) * exp(logits)), as VOS
    learns them in training (Du et al. 2022). None weighs every class by 1."""

    _needs = Needs.ENERGY

    def __init__(
        self,
        model: Model | None,
        weights: Array | None,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(model, dtype=dtype, backend=backend)
        self.weights = None if weights is None else as_tensor(weights, "weights")

    @classmethod
    def score(cls, logits: Array, weights: Array) -> Array:
        """The outlier scores of `logits`, with no detector to set up."""
        return cls(None, weights)._score_once(logits)

    def score_rows(self, logits: Tensor) -> Tensor:
        z = as_logits(logits)
        dtype = result_dtype(z.dtype, self.dtype)
        w = z.new_ones(z.shape[1]) if self.weights is None else moved(self.weights, z.device)
        if w.shape not in ((z.shape[1],), (1, z.shape[1])):
            raise ValueError(f"weights has shape {tuple(w.shape)}; expected ({z.shape[1]},)")
        w = w.to(torch.promote_types(z.dtype, dtype))
        logs = w.masked_fill(w <= 0, 1).log().masked_fill(w <= 0, -torch.inf)

        def score(rows: Tensor) -> Tensor:
            scores: Tensor = energy(rows + logs, dtype=dtype, backend=self.backend)
            return scores

        return in_blocks(score, z, rows=max(1, (1 << 18) // z.shape[1]))
