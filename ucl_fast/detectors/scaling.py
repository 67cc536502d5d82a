"""Detectors that shape or scale each row by its largest activations. None needs fitting."""

import math
from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor

from ucl_fast.detectors.adapters.pytorch_ood import with_their_keyword
from ucl_fast.detectors.core.feature_maps import (
    FeatureMapsDetector,
    Scorer,
    ScoresItsHead,
    head_of,
    pools,
    scored,
)
from ucl_fast.detectors.core.last_layer import HeadDetector
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.core.scale_factors import or_unscaled, positive_ratio
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array, as_rows, like
from ucl_fast.ops.shaping import check_fraction, shape

_VARIANTS = {"ash-p": "prune", "ash-b": "binarise", "ash-s": "sharpen"}


class _ByPercentile(FeatureMapsDetector):
    hyperparameter_space = {"percentile": [0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]}  # noqa: RUF012
    percentile: float

    def score_rows(self, features: Tensor) -> Tensor:
        def unscaled() -> Tensor:
            return self._score_shaped(features.clone(), features.dtype)

        return or_unscaled(super().score_rows(features), features, unscaled)

    def _by_rule(self, maps: Tensor, rule: str) -> Tensor:
        count = math.prod(maps.shape[1:])
        kept = count - round(count * check_fraction(self.percentile, "percentile"))
        if kept == 0:
            raise ValueError(
                f"percentile is {self.percentile}, which keeps none of a row's {count} "
                "activations; expected a lower one"
            )
        if pools(head_of(self), maps):
            pixels = maps.shape[2] * maps.shape[3]
            return shape(maps.flatten(1), kept, rule, pixels=pixels, backend=self.backend)
        return shape(maps.flatten(1), kept, rule, backend=self.backend).view(maps.shape)


@register("ash")
class ASH(_ByPercentile):
    """Sets the lowest share `percentile` of each row's activations to zero (Djurisic et al. 2023).

    Args:
        variant: "ash-p" leaves the others as they are. "ash-b" gives them equal parts of the row's
            sum. "ash-s" multiplies them by exp(the row's sum / their sum). Of equal activations
            the first are kept, where pytorch-ood's choice is arbitrary.
    """

    variants = _VARIANTS.keys()

    def __init__(
        self,
        backbone: Model | None,
        head: Model | None = None,
        variant: str = "ash-s",
        percentile: float = 0.65,
        detector: Scorer | None = None,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(backbone, head, detector, dtype=dtype, backend=backend)
        if variant not in _VARIANTS:
            raise ValueError(f"variant is {variant!r}; expected one of {', '.join(_VARIANTS)}")
        self.variant, self.percentile = variant, check_fraction(percentile, "percentile")

    def shaped(self, maps: Tensor) -> Tensor:
        return self._by_rule(maps, _VARIANTS[self.variant])


@register("scale")
class SCALE(_ByPercentile):
    """Multiplies a row's activations by exp(their sum / the sum of those above `percentile`)
    (Xu et al. 2024)."""

    def __init__(
        self,
        backbone: Model | None,
        head: Model | None = None,
        percentile: float = 0.65,
        detector: Scorer | None = None,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(backbone, head, detector, dtype=dtype, backend=backend)
        self.percentile = check_fraction(percentile, "percentile")

    def shaped(self, maps: Tensor) -> Tensor:
        return self._by_rule(maps, "scale")


@register("lts")
class LTS(ScoresItsHead, HeadDetector):
    """Multiplies the logits by (the features' sum / the sum of their largest share `p`) squared
    (Djurisic et al. 2024). In both sums a negative feature counts as zero, and a row with no
    positive one keeps its logits.

    `detector` scores those logits; the default is the energy.
    """

    requires_fit = False

    def __init__(
        self,
        encoder: Model | None,
        head: Model | None = None,
        p: float = 0.05,
        detector: Scorer | None = None,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, head, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.p, self.detector = check_fraction(p, "p"), detector

    @staticmethod
    def scaling_factor(z: Array, p: float, *, backend: Backend | None = None) -> Array:
        """What the logits of features `z` (n, d) are multiplied by."""
        rows = as_rows(z, "z")
        count = rows.shape[1]
        kept = max(1, count - round(count * (1 - check_fraction(p, "p"))))
        return like(positive_ratio(rows, kept, backend)[:, 0].square(), z)

    def fit(self, data_loader: Iterable[Any]) -> Self:
        return self

    def fit_features(self, z: Array, y: Array = None) -> Self:
        return self

    fit_features = with_their_keyword("x", fit_features)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        pass

    def score_rows(self, features: Tensor) -> Tensor:
        rows = self._widened(features)
        factor = self.scaling_factor(rows, self.p, backend=self.backend)
        return scored(self, self.detector, self._logits(rows) * factor[:, None])
