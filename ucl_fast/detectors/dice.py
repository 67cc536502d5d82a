"""Implements DICE, directed sparsification.

The paper is Sun and Li, "DICE: Leveraging Sparsification for Out-of-Distribution Detection" (ECCV
2022):
https://arxiv.org/abs/2111.09805

With m the known features' mean, a weight W[c, i] contributes W[c, i] * m[i]. The mask keeps the
weights whose contribution is above the p-quantile of all, and the score is:

    -logsumexp((mask * W) x + b)
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.detectors.adapters.pytorch_ood import accept_keyword_alias
from ucl_fast.detectors.core.feature_maps import Scorer, apply_scorer
from ucl_fast.detectors.core.last_layer import HeadDetector, copy_layer, linear_parts
from ucl_fast.detectors.core.linear import linear_layer
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array, as_rows, as_tensor, result_dtype
from ucl_fast.ops.shaping import check_fraction, quantiles


@register("dice")
class DICE(HeadDetector):
    """Scores the logits of a last layer whose least useful weights are set to zero.

    Those are the weights with the lowest product with their feature's known mean. The detector
    needs fitting.

    The paper is Sun and Li 2022: https://arxiv.org/abs/2111.09805

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        w: The last layer's weight (classes, d). In place of `w` and `b`, set the attribute `head`
            to the layer.
        b: The last layer's bias, or None if it has none.
        p: The share of the weights that are set to zero.
        detector: Scores the resulting logits. The default is the energy.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: `b` does not match `w`, or `p` is not from 0 to 1.
    """

    hyperparameter_space = {"p": [0.1, 0.3, 0.5, 0.7, 0.9]}  # noqa: RUF012
    _state_names = ("masked_w", "fitted_bias", "mean_activation", "cutoff")
    masked_w: Tensor
    fitted_bias: Tensor
    mean_activation: Tensor
    cutoff: Tensor

    def __init__(
        self,
        encoder: Model | None,
        w: Array | None = None,
        b: Array | None = None,
        p: float = 0.9,
        detector: Scorer | None = None,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        head = None if w is None else _make_head(w, b)
        super().__init__(encoder, head, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.p, self.detector = check_fraction(p, "p"), detector

    @property
    def weight(self) -> Tensor | None:
        """Returns the last layer's weight before masking, or None if there is no layer."""
        return getattr(self.head, "weight", None)

    @property
    def bias(self) -> Tensor | None:
        """Returns the last layer's bias, or None if there is no layer."""
        return getattr(self.head, "bias", None)

    @property
    def threshold(self) -> float | None:
        """Returns the contribution that a weight must exceed to stay, or None before fitting."""
        return float(self.cutoff) if self.is_fitted else None

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        mean = features.mean(0, dtype=result_dtype(features.dtype))
        weight, self.fitted_bias = copy_layer(*linear_parts(self._require_head()), mean[None])
        contributions, fraction = weight * mean, check_fraction(self.p, "p")
        self.cutoff = quantiles(contributions.reshape(1, -1), [fraction], backend=self.backend)[
            0, 0
        ]
        self.masked_w, self.mean_activation = weight * (contributions > self.cutoff), mean

    predict_features = accept_keyword_alias("x", HeadDetector.predict_features)

    def score_rows(self, features: Tensor) -> Tensor:
        logits = F.linear(features.to(self.masked_w.dtype), self.masked_w, self.fitted_bias)
        return apply_scorer(self, self.detector, logits)


def _make_head(w: Array, b: Array | None) -> nn.Linear:
    weight = as_rows(w, "w")
    bias = weight.new_zeros(len(weight)) if b is None else as_tensor(b, "b")
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"b has shape {tuple(bias.shape)}; expected ({len(weight)},)")
    return linear_layer(weight, bias.to(weight))
