"""Implements VRA, variational rectified activations.

The paper is Xu et al., "Variational Rectified Activation for Out-of-distribution Detection"
(NeurIPS 2023):
https://arxiv.org/abs/2302.11716

With lower and upper two quantiles of each activation's known values, the score is:

    -logsumexp(head(clamp(a, lower, upper)))
"""

from typing import Any

from torch import Tensor

from ucl_fast.detectors.adapters.pytorch_ood import accept_keyword_alias
from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector, Scorer, check_quantiles
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import move_to
from ucl_fast.ops.shaping import check_fraction, quantiles


@register("vra")
class VRA(FeatureMapsDetector):
    """Clips each activation between two quantiles of its own known values, and scores the logits.

    This is pytorch-ood's form, in which values below the lower quantile are raised to it. The
    detector needs fitting.

    The paper is Xu et al. 2023: https://arxiv.org/abs/2302.11716

    Args:
        backbone: Maps inputs to feature maps or features. It may be None if those are passed in.
        head: The layers from the activations to the logits. An `nn.Linear` gets the maps' means.
        lower_percentile: The quantile that smaller activations are raised to.
        upper_percentile: The quantile that larger activations are lowered to.
        detector: Scores the resulting logits. The default is the energy.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: The percentiles are not from 0 to 1, or the lower is above the upper.
    """

    requires_fit = True
    hyperparameter_space = {  # noqa: RUF012
        "upper_percentile": [0.85, 0.9, 0.95, 0.99],
        "lower_percentile": [0.01, 0.05, 0.1, 0.15],
    }
    _state_names = ("lower", "upper")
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
        self._check_percentiles()

    def _check_percentiles(self) -> tuple[float, float]:
        """Returns the two percentiles after checking them, since a search may have changed them."""
        low = check_fraction(self.lower_percentile, "lower_percentile")
        high = check_fraction(self.upper_percentile, "upper_percentile")
        if low > high:
            raise ValueError(f"lower_percentile is {low}; expected at most the upper one, {high}")
        return low, high

    fit_feature_maps = accept_keyword_alias("z", FeatureMapsDetector.fit_feature_maps)

    def fit_maps(self, maps: Tensor) -> None:
        bounds = quantiles(maps.flatten(1).T, self._check_percentiles(), backend=self.backend)
        check_quantiles(bounds, maps)
        self.lower, self.upper = (side.reshape(maps.shape[1:]).clone() for side in bounds.T)

    def shaped(self, maps: Tensor) -> Tensor:
        if maps.shape[1:] != self.lower.shape:
            raise ValueError(
                f"z has rows of shape {tuple(maps.shape[1:])}; expected "
                f"{tuple(self.lower.shape)}, as in fitting"
            )
        return maps.clamp(move_to(self.lower, maps.device), move_to(self.upper, maps.device))
