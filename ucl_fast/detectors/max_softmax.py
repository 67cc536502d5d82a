"""Implements the maximum softmax probability.

The paper is Hendrycks and Gimpel, "A Baseline for Detecting Misclassified and Out-of-Distribution
Examples in Neural Networks" (ICLR 2017):
https://arxiv.org/abs/1610.02136

For logits z and a temperature t, the score is:

    -max softmax(z / t)
"""

import torch
from torch import Tensor

from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.logits import TemperatureDetector
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.scores import max_softmax


@register("max_softmax")
class MaxSoftmax(TemperatureDetector):
    """Scores logits by minus their largest softmax probability.

    The paper is Hendrycks and Gimpel 2017: https://arxiv.org/abs/1610.02136

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        t: The temperature that the logits are divided by.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Examples:
        >>> import torch
        >>> from ucl_fast.detectors import MaxSoftmax
        >>> MaxSoftmax.score(torch.tensor([[2.0, 0.0], [1.0, 1.0]]))
        tensor([-0.8808, -0.5000])
    """

    _needs = Needs.SOFTMAX

    def score_rows(self, logits: Tensor) -> Tensor:
        confidence = max_softmax(logits, temperature=self.t, dtype=self.dtype, backend=self.backend)
        return torch.neg(confidence)
