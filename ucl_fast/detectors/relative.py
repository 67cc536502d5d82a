"""A detector that allows for how high each class's logit usually is."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import class_means
from ucl_fast.data.arrays import label_vector
from ucl_fast.detectors.adapters import pytorch_ood
from ucl_fast.detectors.core.base import LogitsDetector
from ucl_fast.detectors.core.logit_checks import Needs, check_logits
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.devices import in_float64, moved
from ucl_fast.ops.inputs import Array, as_labels, as_logits, check_finite
from ucl_fast.ops.scores import score_logits


@register("relative_logit")
class RelativeLogit(LogitsDetector):
    """Minus the largest logit, after each has lost half of its mean over its own class's rows.

    A loose class's rows have low logits, and would look novel beside a tight class's. Taking off
    the whole mean goes too far, since novel rows are also nearer to the loose classes.
    """

    requires_fit = True
    _needs = Needs.ENERGY
    _fitted = ("levels",)
    levels: Tensor

    def fit_logits(self, logits: Array, y: Array) -> Self:
        """A label below 0 is unknown. A class with no row gets the mean over all rows."""
        return self.fit_blocks([(logits, y)])

    def fit_blocks(self, blocks: Iterable[tuple[Array, Array]]) -> Self:
        parts = []
        for logits, y in blocks:
            z = as_logits(self._placed(logits, "logits")).detach()
            check_logits(self, z, self._needs)
            given = (
                y
                if isinstance(y, Tensor) and not y.is_floating_point()
                else label_vector(y, "y", len(z))
            )
            labels = as_labels(given, "y", len(z)).to(z.device)
            own = z.gather(1, labels.clamp(0, z.shape[1] - 1)[:, None])
            parts.append((torch.where(labels[:, None] >= 0, own, 0), labels))
        own, labels = map(torch.cat, zip(*parts, strict=True))
        if not (labels >= 0).any() or labels.max() >= z.shape[1]:
            raise ValueError(f"y must have labels from 0 to {z.shape[1] - 1}, one for each logit")
        check_finite(own, "logits")
        own = in_float64(own[labels >= 0])
        labels = labels[labels >= 0].to(own.device)
        self.levels = own.new_full((z.shape[1],), float(own.mean()))
        self.levels[labels.unique()] = class_means(own, labels)[0][:, 0]
        return self

    def score_rows(self, logits: Tensor) -> Tensor:
        if not self.is_fitted:
            raise pytorch_ood.not_fitted(self)
        z = as_logits(logits)
        if z.shape[1] != len(self.levels):
            raise ValueError(f"logits has {z.shape[1]} classes; expected {len(self.levels)}")
        shifted = z - moved(self.levels / 2, z.device).to(
            torch.promote_types(z.dtype, torch.float32)
        )
        scores = score_logits(shifted, ["max_logit"], dtype=self.dtype, backend=self.backend)
        return torch.neg(scores["max_logit"])
