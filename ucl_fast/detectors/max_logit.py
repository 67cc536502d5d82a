"""Implements the maximum logit score.

The paper is Hendrycks et al., "Scaling Out-of-Distribution Detection for Real-World Settings" (ICML
2022):
https://arxiv.org/abs/1911.11132

For logits z, the score is:

    -max z
"""

from torch import Tensor

from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.logits import ParameterlessDetector
from ucl_fast.detectors.core.registry import register


@register("max_logit")
class MaxLogit(ParameterlessDetector):
    """Scores logits by minus the largest one.

    The paper is Hendrycks et al. 2022: https://arxiv.org/abs/1911.11132

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    _needs = Needs.ENERGY

    def score_rows(self, logits: Tensor) -> Tensor:
        return -self._named_score(logits, "max_logit")
