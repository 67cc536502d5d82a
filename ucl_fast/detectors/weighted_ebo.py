"""Implements the weighted energy of VOS.

The paper is Du et al., "VOS: Learning What You Don't Know by Virtual Outlier Synthesis" (ICLR
2022):
https://arxiv.org/pdf/2202.01197.pdf

For logits z and a weight w for each class, the score is:

    -log sum(relu(w) * exp(z))
"""

from typing import Any

import torch
from torch import Tensor

from ucl_fast.detectors.core.blocks import in_blocks
from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.logits import LogitsDetector
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import move_to
from ucl_fast.ops.inputs import Array, as_logits, as_tensor, result_dtype
from ucl_fast.ops.scores import energy


@register("weighted_ebo", weights=None)
class WeightedEBO(LogitsDetector):
    """Scores logits by a weighted energy, -log sum(relu(weights) * exp(logits)).

    The paper is Du et al. 2022: https://arxiv.org/pdf/2202.01197.pdf

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        weights: One weight for each class, as VOS learns them in training, or None for all ones.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    _needs = Needs.ENERGY

    def __init__(
        self,
        model: Model | None,
        weights: Array | None,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(model, dtype=dtype, backend=backend)
        self.weights = None if weights is None else as_tensor(weights, "weights")

    @classmethod
    def score(cls, logits: Array, weights: Array) -> Array:
        """Scores logits without setting up a detector.

        Args:
            logits: An array (n, classes), or (n, classes, h, w).
            weights: One weight for each class.

        Returns:
            The scores (n,), or (n, h, w). Higher means more novel.
        """
        return cls(None, weights)._score_once(logits)

    def score_rows(self, logits: Tensor) -> Tensor:
        z = as_logits(logits)
        dtype = result_dtype(z.dtype, self.dtype)
        w = z.new_ones(z.shape[1]) if self.weights is None else move_to(self.weights, z.device)
        if w.shape not in ((z.shape[1],), (1, z.shape[1])):
            raise ValueError(f"weights has shape {tuple(w.shape)}; expected ({z.shape[1]},)")
        w = w.to(torch.promote_types(z.dtype, dtype))
        logs = w.masked_fill(w <= 0, 1).log().masked_fill(w <= 0, -torch.inf)

        def score(rows: Tensor) -> Tensor:
            scores: Tensor = energy(rows + logs, dtype=dtype, backend=self.backend)
            return scores

        return in_blocks(score, z, rows=max(1, (1 << 18) // z.shape[1]))
