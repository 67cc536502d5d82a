"""Detectors that clip the activations at quantiles of the known ones."""

import math
from typing import Any

import torch
from torch import Tensor

from ucl_fast.detectors.adapters.pytorch_ood import with_their_keyword
from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector, Scorer
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import moved
from ucl_fast.ops.inputs import check_finite
from ucl_fast.ops.shaping import check_fraction, quantiles


def _refuse_unless_finite(bounds: Tensor, maps: Tensor) -> None:
    if not bounds.isfinite().all():  # so good maps need no pass of their own
        check_finite(maps.flatten(1), "z")


@register("react")
class ReAct(FeatureMapsDetector):
    """Clips the activations from above (Sun et al. 2021).

    Args:
        threshold: Where to clip. With one, the detector needs no fitting; fitting replaces it.
        percentile: Fitting sets the threshold to this quantile of all known activations.
    """

    requires_fit = True
    hyperparameter_space = {"percentile": [0.85, 0.9, 0.95, 0.99]}  # noqa: RUF012
    _fitted = ("ceiling",)
    ceiling: Tensor | None

    def __init__(
        self,
        backbone: Model | None,
        head: Model | None = None,
        threshold: float | None = None,
        percentile: float = 0.9,
        detector: Scorer | None = None,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(backbone, head, detector, dtype=dtype, backend=backend)
        self.threshold, self.percentile = threshold, check_fraction(percentile, "percentile")

    @property
    def threshold(self) -> float | None:
        return None if self.ceiling is None else float(self.ceiling)

    @threshold.setter
    def threshold(self, value: float | None) -> None:
        if value is not None and math.isnan(value):
            raise ValueError("threshold is nan; expected a number, or None")
        self.ceiling = None if value is None else torch.tensor(float(value), dtype=torch.float64)

    def fit_maps(self, maps: Tensor) -> None:
        fraction = check_fraction(self.percentile, "percentile")
        ceiling = quantiles(maps.reshape(1, -1), [fraction], backend=self.backend)[0, 0]
        _refuse_unless_finite(ceiling, maps)
        self.ceiling = ceiling

    def shaped(self, maps: Tensor) -> Tensor:
        assert self.ceiling is not None
        return torch.minimum(maps, moved(self.ceiling, maps.device).to(maps.dtype))


@register("vra")
class VRA(FeatureMapsDetector):
    """Clips each activation between two quantiles of its own known values (Xu et al. 2023).

    This is pytorch-ood's form: values below the lower quantile are raised to it.
    """

    requires_fit = True
    hyperparameter_space = {  # noqa: RUF012
        "upper_percentile": [0.85, 0.9, 0.95, 0.99],
        "lower_percentile": [0.01, 0.05, 0.1, 0.15],
    }
    _fitted = ("lower", "upper")
    lower: Tensor
    upper: Tensor

    def __init__(
        self,
        backbone: Model | None,
        head: Model | None = None,
        lower_percentile: float = 0.01,
        upper_percentile: float = 0.99,
        detector: Scorer | None = None,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(backbone, head, detector, dtype=dtype, backend=backend)
        self.lower_percentile, self.upper_percentile = lower_percentile, upper_percentile
        self._fractions()

    def _fractions(self) -> tuple[float, float]:
        low = check_fraction(self.lower_percentile, "lower_percentile")
        high = check_fraction(self.upper_percentile, "upper_percentile")
        if low > high:
            raise ValueError(f"lower_percentile is {low}; expected at most the upper one, {high}")
        return low, high

    fit_feature_maps = with_their_keyword("z", FeatureMapsDetector.fit_feature_maps)

    def fit_maps(self, maps: Tensor) -> None:
        bounds = quantiles(maps.flatten(1).T, self._fractions(), backend=self.backend)
        _refuse_unless_finite(bounds, maps)
        self.lower, self.upper = (side.reshape(maps.shape[1:]).clone() for side in bounds.T)

    def shaped(self, maps: Tensor) -> Tensor:
        if maps.shape[1:] != self.lower.shape:
            raise ValueError(
                f"z has rows of shape {tuple(maps.shape[1:])}; expected "
                f"{tuple(self.lower.shape)}, as in fitting"
            )
        return maps.clamp(moved(self.lower, maps.device), moved(self.upper, maps.device))
