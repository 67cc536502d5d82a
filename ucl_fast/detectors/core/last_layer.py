"""What the detectors that read both the features and the last layer share."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.base import FeaturesDetector
from ucl_fast.detectors.core.models import Model, call_model, device_of, owner_of
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import moved
from ucl_fast.ops.inputs import Array, as_tensor, check_finite, result_dtype
from ucl_fast.ops.products import largest_output


def in_blocks(score: Callable[..., Tensor], *arrays: Tensor, rows: int = 1024) -> Tensor:
    """`score` of some rows at a time, which keeps its temporaries small."""
    if torch.compiler.is_compiling() or len(arrays[0]) <= rows:  # a loop would fix the batch size
        return score(*arrays)
    return torch.cat([score(*part) for part in zip(*(a.split(rows) for a in arrays), strict=True)])


def linear_parts(head: object) -> tuple[Tensor, Tensor]:
    """A linear layer's weight and bias."""
    if not isinstance(head, nn.Linear):
        raise TypeError(f"head is a {type(head).__name__}; expected a torch.nn.Linear")
    weight = head.weight.detach()
    return weight, weight.new_zeros(len(weight)) if head.bias is None else head.bias.detach()


def beside(weight: Tensor, bias: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """A layer for these features, on their device and in their dtype."""
    if weight.shape[1] != features.shape[1]:
        raise ValueError(
            f"z has {features.shape[1]} features; expected {weight.shape[1]}, as the head takes"
        )
    return moved(weight, features.device).to(features), moved(bias, features.device).to(features)


def kept_layer(weight: Tensor, bias: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """A copy to keep with a fit, which would not suit the weights after more training."""
    weight, bias = beside(weight, bias, features)
    check_finite(torch.cat([weight, bias[:, None]], 1), "the head")
    return weight.clone(), bias.clone()


def every_row_known(z: Array) -> np.ndarray:
    """The labels for a fit that was given none."""
    return np.zeros(as_tensor(z, "z").shape[:1], dtype=np.int64)


class HeadDetector(FeaturesDetector):
    """Scores features with the help of `head`, the layers from them to the logits."""

    needs_head = True
    _keeps_features = False

    def __init__(
        self,
        encoder: Model | None,
        head: Model | None,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, channel_axis=channel_axis, dtype=dtype, backend=backend)
        if head is not None and not callable(head):
            raise TypeError(f"head is a {type(head).__name__}; expected the model's last layer")
        self.head = head

    def fit_features(self, z: Array, y: Array = None) -> Self:
        return super().fit_features(z, every_row_known(z) if y is None else y)

    def _widened(self, features: Tensor) -> Tensor:
        return features.to(
            torch.promote_types(features.dtype, result_dtype(features.dtype, self.dtype))
        )

    def _head(self) -> Model:
        if self.head is None:
            raise pytorch_ood.no_head(self)
        return self.head

    def _plain_layer(self, features: Tensor) -> tuple[Tensor, Tensor] | None:
        """The head's weight and bias, if they are all that it does."""
        head = self._head()
        if type(head) is not nn.Linear or head._forward_hooks or head._forward_pre_hooks:
            return None
        return beside(*linear_parts(head), features)

    def _logits(self, features: Tensor) -> Tensor:
        if layer := self._plain_layer(features):
            return F.linear(features, *layer)
        head, owner = self._head(), owner_of(self._head())
        dtype = next(owner.parameters(), features).dtype if owner is not None else features.dtype
        with torch.no_grad():  # on a copy, since a head may work in place
            given = moved(features, device_of(head) or features.device).to(dtype, copy=True)
            logits = self._checked_output(call_model(head, given), head, given)
        if logits.ndim != 2:
            raise ValueError(f"the head gave shape {tuple(logits.shape)}; expected (n, classes)")
        return logits.to(features)

    def _predicted(self, features: Tensor) -> Tensor:
        if layer := self._plain_layer(features):
            return largest_output(features, *layer, backend=self.backend)
        return in_blocks(lambda rows: self._logits(rows).argmax(1), features)
