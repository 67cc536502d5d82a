"""Implements the relative logit, which allows for how high each class's logit usually is.

The method is this library's own, and has no paper.

With m[c] the mean of logit c over the known rows of class c, the score of logits z is:

    -max(z - m / 2)
"""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import class_means
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.logit_checks import Needs, check_logits
from ucl_fast.detectors.core.logits import LogitsDetector, as_class_indices
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.devices import move_to, to_float64
from ucl_fast.ops.inputs import Array, as_logits, check_finite
from ucl_fast.ops.scores import score_logits


@register("relative_logit")
class RelativeLogit(LogitsDetector):
    """Scores logits by minus the largest, after subtracting half of each one's class mean.

    The rows of a spread-out class have low logits, and would look novel beside those of a compact
    class. Subtracting the whole mean goes too far, since novel rows also lie nearer to the
    spread-out classes. The detector needs fitting.

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    requires_fit = True
    _needs = Needs.ENERGY
    _state_names = ("levels",)
    levels: Tensor
    """This is each logit's mean over the known rows of its own class."""

    def fit_logits(self, logits: Array, y: Array) -> Self:
        """Computes each class's mean logit. A class with no row gets the mean over all rows.

        Args:
            logits: An array (n, classes).
            y: The index of each row's class. Rows with a label below 0 are left out.

        Returns:
            The detector itself.

        Raises:
            ValueError: No row is known, a label has no logit, or a label's logit is not finite.
        """
        return self.fit_blocks([(logits, y)])

    def fit_blocks(self, blocks: Iterable[tuple[Array, Array]]) -> Self:
        parts = []
        for logits, y in blocks:
            z = as_logits(self._to_device(logits, "logits")).detach()
            check_logits(self, z, self._needs)
            labels = as_class_indices(y, len(z)).to(z.device)
            label_logits = z.gather(1, labels.clamp(0, z.shape[1] - 1)[:, None])
            parts.append((torch.where(labels[:, None] >= 0, label_logits, 0), labels))
        label_logits, labels = map(torch.cat, zip(*parts, strict=True))
        if not (labels >= 0).any() or labels.max() >= z.shape[1]:
            raise ValueError(f"y must have labels from 0 to {z.shape[1] - 1}, one for each logit")
        check_finite(label_logits, "logits")
        label_logits = to_float64(label_logits[labels >= 0])
        labels = labels[labels >= 0].to(label_logits.device)
        self.levels = label_logits.new_full((z.shape[1],), float(label_logits.mean()))
        self.levels[labels.unique()] = class_means(label_logits, labels)[0][:, 0]
        return self

    def score_rows(self, logits: Tensor) -> Tensor:
        if not self.is_fitted:
            raise pytorch_ood.not_fitted_error(self)
        z = as_logits(logits)
        if z.shape[1] != len(self.levels):
            raise ValueError(f"logits has {z.shape[1]} classes; expected {len(self.levels)}")
        dtype = torch.promote_types(z.dtype, torch.float32)
        shifted = z - move_to(self.levels / 2, z.device).to(dtype)
        scores = score_logits(shifted, ["max_logit"], dtype=self.dtype, backend=self.backend)
        return torch.neg(scores["max_logit"])
