"""Refines a prototype head's logits with the classes' exemplars, to give what is predicted.

One mean describes a class poorly if the class has several looks. Where the two best means are
nearly tied, each class's logit is therefore joined by the mean cosine to its nearest exemplars.
`protection` then keeps discovered classes from the rows of labelled ones.
"""

import itertools

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import whitened_directions
from ucl_fast.models.protection import Protection, fit_margins
from ucl_fast.models.prototypes import LOGIT_SCALE, PrototypeHead

# The nearest rows next to never overturn a larger gap between the cosines to two means.
_CLOSE_CALL = 0.1
_NEAREST = 3
# With fewer exemplars than this, the nearest ones add more noise than detail to the mean.
_MIN_ROWS = 30
MAX_ROWS = 100
"""Only a class's first exemplars are used, which bounds a prediction's time."""


class ExemplarRule:
    """Holds each class's first exemplars in a prototype head's space, and rescores its logits.

    Two classes are compared on equally many exemplars, since the larger would else have the nearer
    ones by chance.

    Args:
        head: The fitted head.
        features: The exemplars' features: class by class, and each class in the order of herding.
        counts: The number of exemplars of each of the head's classes.
        is_discovered: A mask of the classes that were found without labels.
    """

    def __init__(
        self, head: PrototypeHead, features: Tensor, counts: Tensor, is_discovered: Tensor
    ) -> None:
        starts, counts = counts.cumsum(0) - counts, counts.clamp_max(MAX_ROWS)
        self._head, self._counts = head, torch.where(counts >= _MIN_ROWS, counts, 0)
        self._has_close_calls = int((self._counts > 0).sum()) > 1
        self._positions = torch.arange(int(counts.max()), device=counts.device)
        # A class with fewer rows is padded with others, which are ignored.
        places = (starts[:, None] + self._positions).clamp_max(len(features) - 1)
        self._flat_rows = head.embed(features[places.flatten()])
        self._rows = self._flat_rows.view(*places.shape, features.shape[1])
        self._protection = None
        if is_discovered.any() and not is_discovered.all():
            means = whitened_directions(head.weight, head.weight, head.whitening)
            rows = [padded[:n] for padded, n in zip(self._rows, counts.tolist(), strict=True)]
            labelled = [*itertools.compress(rows, (~is_discovered).tolist())]
            discovered = [*itertools.compress(rows, is_discovered.tolist())]
            margins = fit_margins(labelled, means[~is_discovered], discovered, means[is_discovered])
            self._protection = Protection(LOGIT_SCALE * margins, is_discovered)

    def rescore(self, features: Tensor, logits: Tensor) -> Tensor:
        """Returns the scores (n, classes) whose highest is the prediction.

        Args:
            features: The features (n, d).
            logits: The head's logits for them.
        """
        scores = self._settle_close_calls(features, logits) if self._has_close_calls else logits
        return self._protection.rescore(scores) if self._protection else scores

    def _settle_close_calls(self, features: Tensor, logits: Tensor) -> Tensor:
        """Returns the logits, with a bonus in each close call for the class with nearer rows."""
        best, pairs = logits.topk(2)
        is_close = best[:, 0] - best[:, 1] < LOGIT_SCALE * _CLOSE_CALL
        is_close = is_close & (self._counts[pairs].amin(1) > 0)
        if torch.compiler.is_compiling():  # A graph's shapes cannot depend on the data.
            products = self._head.embed(features) @ self._flat_rows.T
            all_cosines = products.unflatten(1, self._rows.shape[:2])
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
