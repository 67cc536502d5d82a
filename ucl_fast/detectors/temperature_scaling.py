"""Implements temperature scaling.

The paper is Guo et al., "On Calibration of Modern Neural Networks" (ICML 2017):
https://arxiv.org/pdf/1706.04599.pdf

With t fitted to lower the negative log-likelihood of the labels, the score of logits z is:

    -max softmax(z / t)
"""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.detectors.core.logits import FittedOnLogits
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.max_softmax import MaxSoftmax
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import to_float64
from ucl_fast.ops.inputs import Array, check_finite, result_dtype
from ucl_fast.ops.scores import max_softmax, score_logits

_SEARCH_RANGE = 1e-3, 1e3  # The best temperature is looked for between these two.


@register("temperature_scaling")
class TemperatureScaling(FittedOnLogits):
    """Scores logits by minus their largest softmax probability at a fitted temperature `t`.

    Fit it on rows that the model was not trained on.

    The paper is Guo et al. 2017: https://arxiv.org/pdf/1706.04599.pdf

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        converge: Find the best temperature. The default takes pytorch-ood's 50 short steps from 1,
            which stop well before it.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    _state_names = ("t",)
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
        """Fits the temperature to lower the negative log-likelihood of the labels.

        Args:
            logits: An array (n, classes).
            labels: The index of each row's class. Rows with a label below 0 are left out.

        Returns:
            The detector itself.

        Raises:
            ValueError: The labels do not suit the logits, or no temperature above 0 is found.
        """
        z, y = self._select_known(logits, labels)
        label_logits = z.gather(1, y[:, None])
        check_finite(label_logits, "the labels' logits")
        mean_label_logit = to_float64(label_logits).mean()

        def slope(t: float) -> float:
            """Returns the loss's slope, (z_y - E[z]) / t^2, with E[z] = -energy - t * entropy."""
            if not t > 0:
                raise ValueError(
                    f"the steps reached a temperature of {t:.3g}; use converge=True, as in "
                    "TemperatureScaling(None, converge=True)"
                )
            scores = score_logits(z, ["energy", "entropy"], temperature=t, backend=self.backend)
            energies, entropies = (to_float64(values).mean() for values in scores.values())
            return float(mean_label_logit + energies + t * entropies) / t**2

        t = _bisect(slope) if self.converge else _take_short_steps(slope)
        self.t = torch.tensor(t, dtype=result_dtype(z.dtype, self.dtype), device=z.device)
        return self

    def score_rows(self, logits: Tensor) -> Tensor:
        z, options = (
            self._check_for_scoring(logits, None),
            {"dtype": self.dtype, "backend": self.backend},
        )
        if torch.compiler.is_compiling() or not self.t.is_cpu:
            # Reading t as a number would break the graph or wait for the GPU.
            return torch.neg(max_softmax(z / self.t.to(z), **options))
        return torch.neg(max_softmax(z, temperature=float(self.t), **options))


def _take_short_steps(slope: Callable[[float], float]) -> float:
    """Returns t after 50 L-BFGS steps at a rate of 0.01. Here they are secant steps."""
    t, gradient, scale = 1.0, slope(1.0), 1.0
    step = -0.01 * gradient / max(1.0, abs(gradient))
    for _ in range(50):
        if gradient * gradient * scale < 1e-9:
            break
        t, previous = t + step, gradient
        gradient = slope(t)
        if (gradient - previous) * step > 1e-10:
            scale = step / (gradient - previous)
        step = -0.01 * scale * gradient
    return t


def _bisect(slope: Callable[[float], float]) -> float:
    """Returns the t at which the slope is zero. Bisection works, as the loss is convex in 1 / t."""
    low, high = _SEARCH_RANGE
    while high > low * (1 + 1e-6):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if slope(middle) < -1e-6 / middle**2 else (low, middle)
    if low in _SEARCH_RANGE or high in _SEARCH_RANGE:
        raise ValueError(
            f"the loss still falls at a temperature of {high:.3g}; expected its least within "
            f"{_SEARCH_RANGE}, so check that the labels belong to these logits"
        )
    return high
