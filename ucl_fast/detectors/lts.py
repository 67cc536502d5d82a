"""Implements LTS, logit scaling.

The paper is Djurisic et al., "Logit Scaling for Out-of-Distribution Detection" (2024):
https://arxiv.org/abs/2409.01175

With r the sum of a row's features over the sum of their largest share p, the score of logits z is:

    -logsumexp(z * r ** 2)
"""

from collections.abc import Iterable
from typing import Any, Self

from torch import Tensor

from ucl_fast.detectors.adapters.pytorch_ood import accept_keyword_alias
from ucl_fast.detectors.core.feature_maps import Scorer, ScoresItsHead, apply_scorer
from ucl_fast.detectors.core.last_layer import HeadDetector
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.core.scaling import positive_ratio
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array, as_rows, like
from ucl_fast.ops.shaping import check_fraction


@register("lts")
class LTS(ScoresItsHead, HeadDetector):
    """Scores logits that are scaled by how evenly the features are spread. It needs no fitting.

    The factor is the square of the features' sum over the sum of the largest ones. In both sums a
    negative feature counts as zero, and a row with no positive feature keeps its logits.

    The paper is Djurisic et al. 2024: https://arxiv.org/abs/2409.01175

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        head: The layers from the features to the logits.
        p: The share of the features that count as the largest.
        detector: Scores the resulting logits. The default is the energy.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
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
        """Computes the factor that each row's logits are multiplied by.

        Args:
            z: Features (n, d).
            p: The share of the features that count as the largest.
            backend: The backend that runs the operations, or None for the default.

        Returns:
            The factors (n,), each 1 or more.
        """
        rows = as_rows(z, "z")
        count = rows.shape[1]
        kept = max(1, count - round(count * (1 - check_fraction(p, "p"))))
        return like(positive_ratio(rows, kept, backend)[:, 0].square(), z)

    def fit(self, data_loader: Iterable[Any]) -> Self:
        return self

    def fit_features(self, z: Array, y: Array = None) -> Self:
        """Does nothing, since the detector needs no fitting.

        Args:
            z: Features, which are ignored.
            y: Labels, which are ignored.

        Returns:
            The detector itself.
        """
        return self

    fit_features = accept_keyword_alias("x", fit_features)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        pass

    def score_rows(self, features: Tensor) -> Tensor:
        rows = self._widen(features)
        factor = self.scaling_factor(rows, self.p, backend=self.backend)
        return apply_scorer(self, self.detector, self._head_logits(rows) * factor[:, None])
