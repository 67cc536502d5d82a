"""Implements KL matching.

The paper is Hendrycks et al., "Scaling Out-of-Distribution Detection for Real-World Settings" (ICML
2022):
https://arxiv.org/abs/1911.11132

With p the softmax, and q[c] the mean softmax of the known rows predicted as class c, the score is:

    min over c of KL(p || q[c])
"""

from typing import Self

import torch
from torch import Tensor

from ucl_fast.detectors.core.blocks import in_blocks
from ucl_fast.detectors.core.last_layer import all_known_labels
from ucl_fast.detectors.core.logits import FittedOnLogits
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.devices import float64_device, move_to, no_autocast, to_float64
from ucl_fast.ops.inputs import Array, result_dtype, row_blocks
from ucl_fast.ops.scores import score_logits


@register("kl_matching")
class KLMatching(FittedOnLogits):
    """Scores logits by the least KL divergence of their softmax from a class's template.

    A template is the mean softmax of the known rows that were predicted as one class. The detector
    needs fitting, but no labels.

    The paper is Hendrycks et al. 2022: https://arxiv.org/abs/1911.11132

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    _state_names = ("log_templates",)
    log_templates: Tensor
    """This has one row for each class that was predicted in fitting."""

    def fit_logits(self, logits: Array, labels: Array = None) -> Self:
        """Computes the template of each class that the logits predict.

        Args:
            logits: An array (n, classes).
            labels: Optional labels. They serve only to leave out the rows labelled below 0.

        Returns:
            The detector itself.
        """
        y = all_known_labels(logits) if labels is None else labels
        z = self._select_known(logits, y, as_classes=False)[0]
        predicted = score_logits(z, ["argmax"], backend=self.backend)["argmax"]
        classes, index = predicted.to(float64_device(z.device)).unique(return_inverse=True)
        sums = index.new_zeros(len(classes), z.shape[1], dtype=torch.float64)
        for rows in row_blocks(*z.shape):
            sums.index_put_((index[rows],), to_float64(z[rows]).softmax(1), accumulate=True)
        logs = (sums / index.bincount()[:, None]).clamp_min(torch.finfo(sums.dtype).tiny).log()
        self.log_templates = logs.to(result_dtype(z.dtype, self.dtype)).to(z.device)
        return self

    def score_rows(self, logits: Tensor) -> Tensor:
        z = self._check_for_scoring(logits, self.log_templates)
        logs = move_to(self.log_templates, z.device).to(z)

        def least_divergence(rows: Tensor) -> Tensor:
            entropy: Tensor = score_logits(rows, ["entropy"], backend=self.backend)["entropy"]
            # Subnormal numbers would slow the product many times, and add nothing to it.
            p = torch.threshold(rows.softmax(1), 1e-30, 0.0)
            return -(p @ logs.T).amax(1) - entropy

        with no_autocast(z.device):
            return in_blocks(least_divergence, z).to(result_dtype(logits.dtype, self.dtype))
