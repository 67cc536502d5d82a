"""DICE (Sun and Li 2022)."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.detectors.adapters.pytorch_ood import with_their_keyword
from ucl_fast.detectors.core.feature_maps import Scorer, scored
from ucl_fast.detectors.core.last_layer import HeadDetector, kept_layer, linear_parts
from ucl_fast.detectors.core.linear import linear_layer
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array, as_rows, as_tensor, result_dtype
from ucl_fast.ops.shaping import check_fraction, quantiles


@register("dice")
class DICE(HeadDetector):
    """Scores the logits of a last layer that has lost the share `p` of its weights: those whose
    product with their feature's known mean is the lowest.

    Args:
        w: The last layer's weights, (classes, d). In place of `w` and `b`, set `head` to the layer.
        b: Its bias, or None for none.
        detector: Scores the logits. The default is the energy.
    """

    hyperparameter_space = {"p": [0.1, 0.3, 0.5, 0.7, 0.9]}  # noqa: RUF012
    _fitted = ("masked_w", "fitted_bias", "mean_activation", "cutoff")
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
        head = None if w is None else _layer(w, b)
        super().__init__(encoder, head, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.p, self.detector = check_fraction(p, "p"), detector

    @property
    def weight(self) -> Tensor | None:
        return getattr(self.head, "weight", None)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.head, "bias", None)

    @property
    def threshold(self) -> float | None:
        return float(self.cutoff) if self.is_fitted else None

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        mean = features.mean(0, dtype=result_dtype(features.dtype))
        weight, self.fitted_bias = kept_layer(*linear_parts(self._head()), mean[None])
        shares, fraction = weight * mean, check_fraction(self.p, "p")
        self.cutoff = quantiles(shares.reshape(1, -1), [fraction], backend=self.backend)[0, 0]
        self.masked_w, self.mean_activation = weight * (shares > self.cutoff), mean

    predict_features = with_their_keyword("x", HeadDetector.predict_features)

    def score_rows(self, features: Tensor) -> Tensor:
        logits = F.linear(features.to(self.masked_w.dtype), self.masked_w, self.fitted_bias)
        return scored(self, self.detector, logits)


def _layer(w: Array, b: Array | None) -> nn.Linear:
    weight = as_rows(w, "w")
    bias = weight.new_zeros(len(weight)) if b is None else as_tensor(b, "b")
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"b has shape {tuple(bias.shape)}; expected ({len(weight)},)")
    return linear_layer(weight, bias.to(weight))
