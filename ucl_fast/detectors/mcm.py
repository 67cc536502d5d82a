"""Implements MCM, maximum concept matching.

The paper is Ming et al., "Delving into Out-of-Distribution Detection with Vision-Language
Representations" (NeurIPS 2022):
https://arxiv.org/abs/2211.13445

With one text embedding for each class, the score of a feature x is:

    -max softmax(cos(x, text_embeddings) / temperature)
"""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.blocks import in_blocks
from ucl_fast.detectors.core.features import FeaturesDetector
from ucl_fast.detectors.core.last_layer import linear_parts
from ucl_fast.detectors.core.logit_checks import single_logit_error
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import move_to
from ucl_fast.ops.inputs import Array, as_rows, check_finite, check_real, result_dtype, unit_rows
from ucl_fast.ops.scores import max_softmax


@register("mcm", text_embeddings=None)
class MCM(FeaturesDetector):
    """Scores features by minus the max softmax of their cosines with text embeddings.

    It needs no fitting, and at least two classes.

    The paper is Ming et al. 2022: https://arxiv.org/abs/2211.13445

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        text_embeddings: One embedding for each class (classes, d), as from CLIP. It may be None if
            the attribute `head` is set later.
        temperature: The temperature that the cosines are divided by.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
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
        """Returns the linear layer that was set here, whose weights replace the text embeddings."""
        return self._layer

    @head.setter
    def head(self, layer: nn.Module | None) -> None:
        self._layer = layer
        if layer is not None:
            self.text_embeddings = linear_parts(layer)[0]

    def fit(self, data_loader: Iterable[Any]) -> Self:
        return self

    def fit_features(self, x: Array, y: Array) -> Self:
        """Does nothing, since the detector needs no fitting.

        Args:
            x: Features, which are ignored.
            y: Labels, which are ignored.

        Returns:
            The detector itself.
        """
        return self

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        pass

    def score_rows(self, features: Tensor) -> Tensor:
        if self.text_embeddings is None:
            raise pytorch_ood.no_head_error(self, "text_embeddings")
        if features.shape[1] != self.text_embeddings.shape[1]:
            raise ValueError(
                f"z has {features.shape[1]} features; expected {self.text_embeddings.shape[1]}, "
                "as in text_embeddings"
            )
        if len(self.text_embeddings) == 1:
            raise single_logit_error(self)
        x = features.to(result_dtype(features.dtype, self.dtype))
        texts = unit_rows(move_to(self.text_embeddings, x.device).to(x))

        def score(rows: Tensor) -> Tensor:
            lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min(1e-12)
            cosines = (rows @ texts.T).div_(lengths)
            return torch.neg(
                max_softmax(cosines, temperature=self.temperature, backend=self.backend)
            )

        return in_blocks(score, x, rows=2048)
