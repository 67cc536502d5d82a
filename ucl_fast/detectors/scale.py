"""Implements SCALE.

The paper is Xu et al., "Scaling for Training Time and Post-hoc Out-of-distribution Detection
Enhancement" (ICLR 2024):
https://arxiv.org/abs/2310.00227

With r the sum of a row's activations a over the sum of those above a percentile, the score is:

    -logsumexp(head(a * exp(r)))
"""

from typing import Any

from torch import Tensor

from ucl_fast.detectors.core.feature_maps import Scorer
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.core.scaling import PercentileDetector
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.shaping import check_fraction


@register("scale")
class SCALE(PercentileDetector):
    """Scales each row's activations as ASH does, without zeroing any, and scores the logits.

    The factor is exp(the row's sum / the sum of the activations above `percentile`). It is meant
    for activations after a ReLU, and needs no fitting. A row whose factor is undefined or overflows
    is scored unscaled.

    The paper is Xu et al. 2024: https://arxiv.org/abs/2310.00227

    Args:
        backbone: Maps inputs to feature maps or features. It may be None if those are passed in.
        head: The layers from the activations to the logits. An `nn.Linear` gets the maps' means.
        percentile: The share of each row's activations that are left out of the second sum.
        detector: Scores the resulting logits. The default is the energy.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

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
        return self._apply_rule(maps, "scale")
