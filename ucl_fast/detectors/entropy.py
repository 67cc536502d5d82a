"""Implements the softmax entropy.

One paper that uses it is "Entropy Maximization and Meta Classification for Out-of-Distribution
Detection in Semantic Segmentation" (ICCV 2021):
https://arxiv.org/abs/2012.06575

With p the softmax of the logits, the score is:

    -sum(p * log p)
"""

from torch import Tensor

from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.logits import ParameterlessDetector
from ucl_fast.detectors.core.registry import register


@register("entropy")
class Entropy(ParameterlessDetector):
    """Scores logits by the entropy of their softmax, in nats.

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    _needs = Needs.SOFTMAX

    def score_rows(self, logits: Tensor) -> Tensor:
        return self._named_score(logits, "entropy")
