"""Implements ASH, activation shaping.

The paper is Djurisic et al., "Extremely Simple Activation Shaping for Out-of-Distribution
Detection" (ICLR 2023):
https://openreview.net/pdf?id=ndYXTEL6cZz

A row's activations below a percentile become zero. With s1 the row's sum before that, and s2 the
sum of the k activations that are kept, each kept activation a becomes:

    ash-p: a
    ash-b: s1 / k
    ash-s: a * exp(s1 / s2)

The score is the energy of the head's logits.
"""

from typing import Any

from torch import Tensor

from ucl_fast.detectors.core.feature_maps import Scorer
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.core.scaling import PercentileDetector
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.shaping import check_fraction

_VARIANTS = {"ash-p": "prune", "ash-b": "binarise", "ash-s": "sharpen"}


@register("ash")
class ASH(PercentileDetector):
    """Sets each row's lowest activations to zero, and scores the resulting logits.

    It is meant for activations after a ReLU, and needs no fitting. A row whose factor is undefined
    or overflows is scored unscaled. Of equal activations the first are kept, where pytorch-ood's
    choice is arbitrary.

    The paper is Djurisic et al. 2023: https://openreview.net/pdf?id=ndYXTEL6cZz

    Args:
        backbone: Maps inputs to feature maps or features. It may be None if those are passed in.
        head: The layers from the activations to the logits. An `nn.Linear` gets the maps' means.
        variant: "ash-p" leaves the kept activations as they are. "ash-b" gives them equal parts of
            the row's sum. "ash-s" multiplies them by exp(the row's sum / their sum).
        percentile: The share of each row's activations that are set to zero.
        detector: Scores the resulting logits. The default is the energy.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: `variant` is unknown, or `percentile` is not from 0 to 1.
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
        return self._apply_rule(maps, _VARIANTS[self.variant])
