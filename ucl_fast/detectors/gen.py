"""Implements GEN, the generalised entropy.

The paper is Liu et al., "GEN: Pushing the Limits of Softmax-Based Out-of-Distribution Detection"
(CVPR 2023):
https://openaccess.thecvf.com/content/CVPR2023/html/Liu_GEN_Pushing_the_Limits_of_Softmax-Based_Out-of-Distribution_Detection_CVPR_2023_paper.html

With p the M largest softmax probabilities, the score is:

    mean((p * (1 - p)) ** gamma)
"""

from typing import Any

from torch import Tensor

from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.logits import LogitsDetector
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.generalised_entropy import generalised_entropy
from ucl_fast.ops.inputs import Array, check_count, check_real


@register("gen")
class GEN(LogitsDetector):
    """Scores logits by the mean of (p (1 - p))^gamma over the largest softmax probabilities p.

    As in pytorch-ood, p is kept within [1e-7, 1 - 1e-7].

    The paper is Liu et al. 2023:
    https://openaccess.thecvf.com/content/CVPR2023/html/Liu_GEN_Pushing_the_Limits_of_Softmax-Based_Out-of-Distribution_Detection_CVPR_2023_paper.html

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        gamma: The exponent, above 0.
        M: How many of the largest probabilities count, or None for all.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    hyperparameter_space = {  # noqa: RUF012
        "gamma": [0.01, 0.1, 0.5, 1, 2, 5, 10],
        "M": [10, 50, 100, 200, 500, 1000],
    }
    _needs = Needs.SOFTMAX

    def __init__(
        self,
        model: Model | None,
        gamma: float = 0.1,
        M: int | None = None,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(model, dtype=dtype, backend=backend)
        self.gamma = check_real(gamma, "gamma")
        self.M = None if M is None else check_count(M, "M")

    @classmethod
    def score(cls, logits: Array, gamma: float = 0.1, M: int | None = None) -> Array:
        """Scores logits without setting up a detector.

        Args:
            logits: An array (n, classes), or (n, classes, h, w).
            gamma: The exponent, above 0.
            M: How many of the largest probabilities count, or None for all.

        Returns:
            The scores (n,), or (n, h, w). Higher means more novel.
        """
        return cls(None, gamma, M)._score_once(logits)

    def score_rows(self, logits: Tensor) -> Tensor:
        scores: Tensor = generalised_entropy(
            logits, gamma=self.gamma, top=self.M, dtype=self.dtype, backend=self.backend
        )
        return scores
