"""Settles close calls between two classes by their nearest rows.

One mean describes a class poorly if the class has several looks. Where the two best means are
nearly tied, each class's logit is therefore joined by the mean cosine to its nearest exemplars.
"""

import torch
from torch import Tensor

from ucl_fast.models.prototypes import LOGIT_SCALE, PrototypeHead

# The nearest rows next to never overturn a larger gap between the cosines to two means.
_CLOSE_CALL = 0.1
_NEAREST = 3
# With fewer exemplars than this, the nearest ones add more noise than detail to the mean.
_MIN_ROWS = 30
# Only a class's first exemplars are searched, which bounds a prediction's time.
_MAX_ROWS = 100


class NearestRows:
    """Holds each class's first exemplars in a prototype head's space, and rescores close calls.

    Two classes are compared on equally many exemplars, since the larger would else have the nearer
    ones by chance.

    Args:
        head: The fitted head.
        features: The exemplars' features: class by class, and each class in the order of herding.
        counts: The number of exemplars of each of the head's classes.
    """

    def __init__(self, head: PrototypeHead, features: Tensor, counts: Tensor) -> None:
        starts = counts.cumsum(0) - counts
        self._head = head
        self._counts = torch.where(counts >= _MIN_ROWS, counts.clamp_max(_MAX_ROWS), 0)
        self._positions = torch.arange(int(self._counts.max()), device=counts.device)
        self._is_idle = int((self._counts > 0).sum()) < 2
        # A class with fewer rows is padded with others, which `_compare` ignores.
        places = (starts[:, None] + self._positions).clamp_max(len(features) - 1)
        self._rows = head.embed(features[places.flatten()]).view(*places.shape, features.shape[1])

    def rescore(self, features: Tensor, logits: Tensor) -> Tensor:
        """Returns the logits, with a bonus in each close call for the class with the nearer rows.

        Args:
            features: The features (n, d).
            logits: The head's logits (n, classes) for them.
        """
        if self._is_idle:
            return logits
        best, pairs = logits.topk(2)
        is_close = best[:, 0] - best[:, 1] < LOGIT_SCALE * _CLOSE_CALL
        is_close = is_close & (self._counts[pairs].amin(1) > 0)
        if torch.compiler.is_compiling():  # A graph's shapes cannot depend on the data.
            all_cosines = torch.einsum("nd,crd->ncr", self._head.embed(features), self._rows)
            cosines = all_cosines.gather(1, pairs[:, :, None].expand(-1, -1, self._rows.shape[1]))
            bonus = torch.where(is_close[:, None], self._compare(cosines, pairs), 0)
            is_class = pairs[:, :, None] == torch.arange(logits.shape[1], device=logits.device)
            return logits + (is_class * bonus[:, :, None]).sum(1)
        if not len(rows := is_close.nonzero()[:, 0]):
            return logits
        pairs = pairs[rows]
        bonus = self._compare(self._cosines(self._head.embed(features[rows]), pairs), pairs)
        return logits.index_put((rows[:, None], pairs), bonus, accumulate=True)

    def _cosines(self, units: Tensor, pairs: Tensor) -> Tensor:
        """Returns each row's cosines (n, 2, rows) to the exemplars of its two classes."""
        by_class, order = pairs.flatten().sort(stable=True)
        classes, sizes = (part.tolist() for part in by_class.unique_consecutive(return_counts=True))
        queries = units[order // 2].split(sizes)
        cosines = torch.cat([x @ self._rows[c].T for c, x in zip(classes, queries, strict=True)])
        return cosines[order.argsort()].view(len(units), 2, -1)

    def _compare(self, cosines: Tensor, pairs: Tensor) -> Tensor:
        """Returns the bonuses (n, 2): by how much each class's rows are nearer than the other's."""
        is_ignored = self._positions >= self._counts[pairs].amin(1)[:, None, None]
        nearest = cosines.masked_fill(is_ignored, -1).topk(_NEAREST).values.mean(2)
        return LOGIT_SCALE * (nearest - nearest.amin(1, keepdim=True))
