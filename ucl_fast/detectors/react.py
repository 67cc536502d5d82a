"""Implements ReAct, rectified activations.

The paper is Sun et al., "ReAct: Out-of-distribution Detection With Rectified Activations" (NeurIPS
2021):
https://arxiv.org/abs/2111.12797

With the threshold a quantile of all known activations, the score of activations a is:

    -logsumexp(head(min(a, threshold)))
"""

import math
from typing import Any

import torch
from torch import Tensor

from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector, Scorer, check_quantiles
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import move_to
from ucl_fast.ops.shaping import check_fraction, quantiles


@register("react")
class ReAct(FeatureMapsDetector):
    """Clips the activations from above, and scores the resulting logits.

    The paper is Sun et al. 2021: https://arxiv.org/abs/2111.12797

    Args:
        backbone: Maps inputs to feature maps or features. It may be None if those are passed in.
        head: The layers from the activations to the logits. An `nn.Linear` gets the maps' means.
        threshold: The value to clip at. With one, the detector needs no fitting. A fit replaces it.
        percentile: Fitting sets the threshold to this quantile of all known activations.
        detector: Scores the resulting logits. The default is the energy.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: `threshold` is NaN, or `percentile` is not from 0 to 1.

    Examples:
        >>> import torch
        >>> from ucl_fast.detectors import ReAct
        >>> detector = ReAct(None, torch.nn.Identity(), threshold=1.0)
        >>> detector.predict_features(torch.tensor([[9.0, 1.0]]))
        tensor([-1.6931])
    """

    requires_fit = True
    hyperparameter_space = {"percentile": [0.85, 0.9, 0.95, 0.99]}  # noqa: RUF012
    _state_names = ("ceiling",)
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
        """Returns the value that activations are clipped at, or None if none is set or fitted."""
        return None if self.ceiling is None else float(self.ceiling)

    @threshold.setter
    def threshold(self, value: float | None) -> None:
        if value is not None and math.isnan(value):
            raise ValueError("threshold is nan; expected a number, or None")
        self.ceiling = None if value is None else torch.tensor(float(value), dtype=torch.float64)

    def fit_maps(self, maps: Tensor) -> None:
        fraction = check_fraction(self.percentile, "percentile")
        ceiling = quantiles(maps.reshape(1, -1), [fraction], backend=self.backend)[0, 0]
        check_quantiles(ceiling, maps)
        self.ceiling = ceiling

    def shaped(self, maps: Tensor) -> Tensor:
        assert self.ceiling is not None
        return torch.minimum(maps, move_to(self.ceiling, maps.device).to(maps.dtype))
