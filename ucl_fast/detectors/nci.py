"""Implements NCI, the detector inspired by neural collapse.

The paper is Liu and Qin, "Detecting Out-of-Distribution Through the Lens of Neural Collapse" (CVPR
2025):
https://arxiv.org/pdf/2311.01479

With w the weights of a feature's predicted class, and m the known features' mean, the score is:

    -w . (x - m) / |x - m| - alpha * sum(abs(x))
"""

from typing import Any

from torch import Tensor

from ucl_fast.detectors.core.blocks import in_blocks
from ucl_fast.detectors.core.last_layer import CACHED_ROWS, CentredHeadDetector
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array, check_real


@register("nci", head=None)
class NCI(CentredHeadDetector):
    """Scores features by minus the length of the predicted class's weights along them.

    The features are first centred on the known features' mean.

    The paper is Liu and Qin 2025: https://arxiv.org/pdf/2311.01479

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        head: The model's last layer, which must be an `nn.Linear`.
        alpha: This times the feature's L1 norm is subtracted from the score.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        TypeError: Fitting finds that `head` is not an `nn.Linear`.
    """

    hyperparameter_space = {"alpha": [0.0, 0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0]}  # noqa: RUF012
    _state_names = ("weight", "bias", "global_mean")
    global_mean: Tensor

    def __init__(
        self,
        encoder: Model | None,
        head: Model | None,
        alpha: float = 0.0,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, head, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.alpha = check_real(alpha, "alpha", zero=True)

    def predict_features(self, features: Array) -> Array:
        """Scores features. The argument has the name that pytorch-ood gives it.

        Args:
            features: Features (n, d), or maps or tokens that are averaged to that shape.

        Returns:
            The scores (n,). Higher means more novel.
        """
        return super().predict_features(features)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        self.global_mean = self._fit_layer(features)

    def score_rows(self, features: Tensor) -> Tensor:
        x = self._widen(features)
        scores = -self._project(x, self.global_mean, self.weight)
        if self.alpha == 0:
            return scores
        return scores - self.alpha * in_blocks(lambda r: r.abs().sum(1), x, rows=CACHED_ROWS)
