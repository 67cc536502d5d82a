"""Defines the base classes of the detectors that use both the features and the last layer."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.blocks import in_blocks
from ucl_fast.detectors.core.features import FeaturesDetector
from ucl_fast.detectors.core.models import Model, call_model, device_of, owner_of
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import move_to
from ucl_fast.ops.inputs import Array, as_tensor, check_finite, result_dtype
from ucl_fast.ops.products import linear_argmax, products_with_chosen

CACHED_ROWS = 128  # A block of this many rows stays in the CPU's cache.


def linear_parts(head: object) -> tuple[Tensor, Tensor]:
    """Returns the weight and bias of an `nn.Linear`, with zeros if it has no bias."""
    if not isinstance(head, nn.Linear):
        raise TypeError(f"head is a {type(head).__name__}; expected a torch.nn.Linear")
    weight = head.weight.detach()
    return weight, weight.new_zeros(len(weight)) if head.bias is None else head.bias.detach()


def _cast_layer(weight: Tensor, bias: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weight and bias on the features' device and in their dtype."""
    if weight.shape[1] != features.shape[1]:
        raise ValueError(
            f"z has {features.shape[1]} features; expected {weight.shape[1]}, as the head takes"
        )
    return move_to(weight, features.device).to(features), move_to(bias, features.device).to(
        features
    )


def copy_layer(weight: Tensor, bias: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a copy of a layer to keep with a fit, which later training must not change."""
    weight, bias = _cast_layer(weight, bias, features)
    check_finite(torch.cat([weight, bias[:, None]], 1), "the head")
    return weight.clone(), bias.clone()


def all_known_labels(z: Array) -> np.ndarray:
    """Returns a label of 0 for each row, for a fit that was given no labels."""
    return np.zeros(as_tensor(z, "z").shape[:1], dtype=np.int64)


class HeadDetector(FeaturesDetector):
    """Scores features with the help of `head`, the layers from the features to the logits."""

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
        """Fits the detector on features that have been computed already.

        Args:
            z: Features (n, d), or maps or tokens that are averaged to that shape.
            y: Each row's class, or None if all rows are known. Rows labelled below 0 are left out.

        Returns:
            The detector itself.
        """
        return super().fit_features(z, all_known_labels(z) if y is None else y)

    def _widen(self, features: Tensor) -> Tensor:
        """Returns the features in the scores' dtype, unless their own is wider."""
        return features.to(
            torch.promote_types(features.dtype, result_dtype(features.dtype, self.dtype))
        )

    def _require_head(self) -> Model:
        """Returns the head, or raises a `NoModelError` if there is none."""
        if self.head is None:
            raise pytorch_ood.no_head_error(self)
        return self.head

    def _plain_linear_parts(self, features: Tensor) -> tuple[Tensor, Tensor] | None:
        """Returns the head's weight and bias if it is exactly an `nn.Linear` without hooks."""
        head = self._require_head()
        if type(head) is not nn.Linear or head._forward_hooks or head._forward_pre_hooks:
            return None
        return _cast_layer(*linear_parts(head), features)

    def _head_logits(self, features: Tensor) -> Tensor:
        """Returns the head's logits, on the features' device and in their dtype."""
        if layer := self._plain_linear_parts(features):
            return F.linear(features, *layer)
        head, owner = self._require_head(), owner_of(self._require_head())
        dtype = next(owner.parameters(), features).dtype if owner is not None else features.dtype
        with torch.no_grad():  # The head gets a copy, since it may work in place.
            inputs = move_to(features, device_of(head) or features.device).to(dtype, copy=True)
            logits = self._check_output(call_model(head, inputs), head, inputs)
        if logits.ndim != 2:
            raise ValueError(f"the head gave shape {tuple(logits.shape)}; expected (n, classes)")
        return logits.to(features)

    def _predict_classes(self, features: Tensor) -> Tensor:
        """Returns the index of each row's largest logit, without holding all the logits."""
        if layer := self._plain_linear_parts(features):
            return linear_argmax(features, *layer, backend=self.backend)
        return in_blocks(lambda rows: self._head_logits(rows).argmax(1), features)


class CentredHeadDetector(HeadDetector):
    """Projects a centred feature on one vector of its predicted class, as fDBD and NCI do."""

    weight: Tensor
    bias: Tensor

    def _fit_layer(self, features: Tensor) -> Tensor:
        """Keeps a copy of the head's weight and bias, and returns the features' mean."""
        x = self._widen(features)
        self.weight, self.bias = copy_layer(*linear_parts(self._require_head()), x)
        return x.mean(0)

    def _project(
        self, x: Tensor, mean: Tensor, vectors: Tensor, offsets: Tensor | None = None
    ) -> Tensor:
        """Returns ((x - mean) . vectors[p] + offsets[p]) / |x - mean| for the predicted class p."""
        mean, vectors = mean.to(x), vectors.to(x)

        def ratio(rows: Tensor, predicted: Tensor) -> Tensor:
            centred = rows - mean
            products = products_with_chosen(centred, vectors, predicted)
            products = products if offsets is None else products + offsets[predicted]
            return products / torch.linalg.vector_norm(centred, dim=1).clamp_min(1e-8)

        predicted = linear_argmax(x, self.weight.to(x), self.bias.to(x), backend=self.backend)
        return in_blocks(ratio, x, predicted, rows=CACHED_ROWS)
