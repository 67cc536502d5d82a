"""Detectors that score a feature by its cosines with known rows or with the classes' texts."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.base import FeaturesDetector
from ucl_fast.detectors.core.last_layer import HeadDetector, in_blocks, linear_parts
from ucl_fast.detectors.core.logit_checks import Needs, UnsuitableError, one_logit
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.neighbours import BankDetector
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import moved
from ucl_fast.ops.inputs import (
    Array,
    as_rows,
    check_count,
    check_finite,
    check_real,
    result_dtype,
    unit_rows,
)
from ucl_fast.ops.products import LIFT, lifted
from ucl_fast.ops.scores import energy, max_softmax


@register("nnguide", head=None)
class NNGuide(HeadDetector, BankDetector):
    """Minus the logits' logsumexp, times the mean of the k largest cosines with known rows, each
    weighted by that row's own logsumexp (Park et al. 2023). The search is exact."""

    _fitted = ("bank", "longest")
    _needs = Needs.ENERGY
    longest: Tensor

    def __init__(
        self,
        encoder: Model | None,
        head: Model | None,
        k: int = 10,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, head, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.k = check_count(k, "k")

    @property
    def _n_features(self) -> int:
        return self.bank.shape[1] - LIFT

    def fit(self, data_loader: Iterable[Any], device: str | torch.device | None = None) -> Self:
        if device is not None:
            self.to(device)
        return super().fit(data_loader)

    def fit_features(self, z: Array, labels: Array = None, batch_size: int = 4096) -> Self:
        """`batch_size` is pytorch-ood's bound on memory. The work is in blocks whatever it is."""
        check_count(batch_size, "batch_size")
        return super().fit_features(z, labels)

    def predict_features(self, z: Array, batch_size: int = 65536) -> Array:
        check_count(batch_size, "batch_size")
        return super().predict_features(z)

    def _confidence(self, x: Tensor) -> Tensor:
        return torch.neg(energy(self._logits(x), backend=self.backend))

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        if len(features) < self.k:
            raise ValueError(f"k is {self.k}; expected at most the {len(features)} known rows")
        x = self._widened(features)
        confidence = in_blocks(self._confidence, x)[:, None]
        check_finite(confidence, "the head's output")
        if (usual := float(confidence.median())) <= 0:
            raise UnsuitableError(
                f"NNGuide weighs each known row by its logits' logsumexp, which is {usual:.3g} for "
                "the median row, and a negative weight turns the order round; add one constant to "
                "all of the head's biases, which changes no prediction, or use KNN"
            )
        weighted = in_blocks(lambda rows, weights: unit_rows(rows) * weights, x, confidence)
        self.bank, self.longest = lifted(weighted)

    def score_rows(self, features: Tensor) -> Tensor:
        x = self._widened(features)
        queries = in_blocks(lambda rows: F.pad(unit_rows(rows), (0, LIFT)), x, rows=128)
        squares = self._distances(queries, self.k).mean(1)
        is_zero = torch.linalg.vector_norm(queries, dim=1) == 0
        guidance = torch.where(is_zero, 0, self.longest * (1 - squares / 2))
        return -guidance * in_blocks(self._confidence, x)


@register("mcm", text_embeddings=None)
class MCM(FeaturesDetector):
    """Minus the largest softmax probability of the cosines with `text_embeddings` (classes, d),
    as from CLIP (Ming et al. 2022). It needs no fitting.

    Setting `head` to a linear layer puts its weights in the texts' place.
    """

    requires_fit = False
    needs_head = True

    def __init__(
        self,
        encoder: Model | None,
        text_embeddings: Array | None,
        temperature: float = 1.0,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.temperature = check_real(temperature, "temperature")
        self.text_embeddings: Tensor | None = None
        self._layer: nn.Module | None = None
        if text_embeddings is not None:
            self.text_embeddings = as_rows(text_embeddings, "text_embeddings")
            check_finite(self.text_embeddings, "text_embeddings")

    @property
    def head(self) -> nn.Module | None:
        return self._layer

    @head.setter
    def head(self, layer: nn.Module | None) -> None:
        self._layer = layer
        if layer is not None:
            self.text_embeddings = linear_parts(layer)[0]

    def fit(self, data_loader: Iterable[Any]) -> Self:
        return self

    def fit_features(self, x: Array, y: Array) -> Self:
        return self

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        """There is nothing to fit."""

    def score_rows(self, features: Tensor) -> Tensor:
        if self.text_embeddings is None:
            raise pytorch_ood.no_head(self, "text_embeddings")
        if features.shape[1] != self.text_embeddings.shape[1]:
            raise ValueError(
                f"z has {features.shape[1]} features; expected {self.text_embeddings.shape[1]}, "
                "as in text_embeddings"
            )
        if len(self.text_embeddings) == 1:
            raise one_logit(self)
        x = features.to(result_dtype(features.dtype, self.dtype))
        texts = unit_rows(moved(self.text_embeddings, x.device).to(x))

        def score(rows: Tensor) -> Tensor:
            lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min(1e-12)
            cosines = (rows @ texts.T).div_(lengths)
            return torch.neg(
                max_softmax(cosines, temperature=self.temperature, backend=self.backend)
            )

        return in_blocks(score, x, rows=2048)
