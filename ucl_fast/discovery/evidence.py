"""Tells a new class from an unusual part of a known one.

Say that a group is a share s of the batch's rows of its nearest known classes. If it were a part of
those classes, it would lie among a share s of their exemplars too. And even as their oddest part,
its p-values would spread from 0 to s. The tests here look for groups that are far from both.
"""

from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import class_means
from ucl_fast.discovery.search import SearchResult
from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import row_blocks

# A few odd known rows can lie together by chance, so a group that is not mostly novel must pass its
# test with this many rows to spare.
_SPARE_ROWS = 4


class Evidence(NamedTuple):
    """What the learner knows about each row of a batch, as vectors on the CPU."""

    predicted: Tensor
    """The row's nearest known class."""
    is_novel: Tensor
    """Whether the row's score is over the threshold."""
    p_value: Tensor
    """The share of known rows that look at least as novel. It is 0 if no class is known."""
    is_refused: Tensor
    """Whether a person rejected the row, or marked it as junk."""


class NoveltyTests:
    """Tests groups of a batch's distinct rows against the rows that are in no large group.

    Args:
        evidence: What the learner knows about each distinct row.
        groups: The large groups, which may all be new.
        is_thinned: Whether most rows come from a full pool. That has lost its ordinary rows, which
            lowers the p-values that are left and gathers each class's odd rows. A p-value is then
            replaced by its rank among the other rows', and the exemplars say nothing.
    """

    def __init__(self, evidence: Evidence, groups: list[Tensor], is_thinned: bool) -> None:
        self._is_novel, self._is_thinned = evidence.is_novel.numpy(), is_thinned
        self._classes = np.unique(evidence.predicted.numpy(), return_inverse=True)[1]
        self._is_outside = np.ones(len(self._classes), bool)
        for group in groups:
            self._is_outside[group.numpy()] = False
        self._n_outside = np.bincount(self._classes, self._is_outside)
        self._p_values: np.ndarray = evidence.p_value.numpy()
        if is_thinned and self._p_values.any():
            others = np.sort(self._p_values[self._is_outside])
            self._p_values = others.searchsorted(self._p_values, "right") / max(1, len(others))

    def is_new(self, group: Tensor, taken: float) -> bool:
        """Returns whether a group is mostly novel, or under halfway to a part of a known class.

        Args:
            taken: The largest share of one class's exemplars that the group would take.
        """
        rows = group.numpy()
        standard_error = 0.5 / len(rows) ** 0.5
        if self._is_novel[rows].mean() > 0.5 + standard_error:
            return True
        share = len(rows) / self._count_with_nearest_classes(rows)
        # Each of these is 1 or more for a part, and 0 for a class that is unlike any known one.
        by_p_values = 2 * np.median(self._p_values[rows]) / share
        by_exemplars = taken / share
        if self._is_thinned:
            return bool(by_p_values <= 0.5)
        return bool((by_p_values + by_exemplars) / 2 <= 0.5 - _SPARE_ROWS / len(rows))

    def chance_of_p_values(self, group: Tensor) -> float:
        """Returns the chance that the nearest known classes give so many p-values this low."""
        rows = group.numpy()
        half, n_all = len(rows) // 2, round(self._count_with_nearest_classes(rows))
        levels = np.sort(self._p_values[rows])[half:]
        return float(scipy.special.bdtrc(np.arange(half, len(rows)), n_all, levels).min())

    def _count_with_nearest_classes(self, rows: np.ndarray) -> float:
        """Returns the number of these rows, and of the others of a typical one's known class."""
        classes = self._classes[rows]
        own = np.bincount(classes, self._is_outside[rows])
        return len(rows) + float((self._n_outside[classes] - own[classes]).mean())


def shares_taken(search: SearchResult, groups: list[Tensor]) -> list[float]:
    """Returns, for each group, the largest share of one class's exemplars that it would take.

    An exemplar is taken if it is nearer to the group's mean than to every known class's mean.
    """
    units, classes = search.units, search.classes
    if not groups or not len(classes):
        return [0.0] * len(groups)
    exemplars, sizes = units[len(search.pieces) :], classes.bincount()
    means = F.normalize(class_means(exemplars, classes)[0].float())
    # Between unit rows, the cosine is 1 minus half the squared distance.
    best_cosine = 1 - assign(exemplars, means, backend="auto")[1] / 2
    centres, shares = F.normalize(torch.stack([units[group].mean(0) for group in groups])), []
    for block in row_blocks(len(centres), len(exemplars) // 8):
        exemplar, group = (exemplars @ centres[block].T > best_cosine[:, None]).nonzero().T
        taken = torch.zeros(len(sizes), len(centres[block]))
        taken.index_put_((classes[exemplar], group), torch.ones(()), accumulate=True)
        shares += (taken / sizes[:, None]).amax(0).tolist()
    return shares
