"""Computes how far a ranking's AUROCs, and the gaps between them, depend on the sample.

An AUROC is a mean over pairs of a known and a novel row. Its error is therefore close to a sum with
one term for each row (DeLong et al. 1988). A row that is scored in several folds has its terms
added, and so do the rows of a class that was itself sampled (Obuchowski 1997). Two detectors' terms
are subtracted row by row, which pairs them. A Student's t then allows for there being few classes,
as a bootstrap would not.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special, stats

Interval = tuple[float, float]

_TAIL = 0.025  # Each end of an interval may be wrong this often.


class Split(NamedTuple):
    """Holds the places of one trial's known and novel rows among all the scored rows."""

    known: np.ndarray
    novel: np.ndarray


class Estimate(NamedTuple):
    """Holds a mean AUROC over the splits, and each row's term in its error."""

    auroc: float
    terms: np.ndarray


@dataclass(frozen=True)
class Sampling:
    """Says how the scored rows were sampled, and gives 95% intervals that allow for it."""

    splits: list[Split]
    classes: np.ndarray
    """This numbers each row's class from 0 if the class was sampled. Other rows have -1."""

    def estimate(self, scores: Sequence[np.ndarray]) -> Estimate:
        """Returns a detector's estimate from each split's scores, with the known rows' first."""
        terms, aurocs = np.zeros(len(self.classes)), []
        for (known, novel), values in zip(self.splits, scores, strict=True):
            n = len(known)
            # A row's rank among all, less its rank on its own side, counts the others below it.
            own_ranks = np.concatenate([stats.rankdata(values[:n]), stats.rankdata(values[n:])])
            below = stats.rankdata(values) - own_ranks
            n_pairs = n * len(novel)
            aurocs.append(below[n:].sum() / n_pairs)
            terms[known] -= (below[:n] - below[:n].mean()) / n_pairs
            terms[novel] += below[n:] / n_pairs
        # Novel rows are centred on the mean of all splits, so that the splits' spread counts too.
        auroc = float(np.mean(aurocs))
        return Estimate(auroc, terms / len(self.splits) - auroc * self._novel_weights())

    def interval(self, estimate: Estimate) -> Interval:
        """Returns the interval of an AUROC.

        The terms cannot show a kind of row or class that the sample missed, and at an AUROC of 1
        they are all 0. So the interval also reaches to where the largest share that could have been
        missed would take it: rows that are ranked wrongly, or classes that are ranked by chance.
        """
        auroc, ends = estimate.auroc, [estimate.auroc]
        if 0 < auroc < 1:
            margin = self._margin(estimate.terms) / (auroc * (1 - auroc))
            ends += [*special.expit(special.logit(auroc) + np.array([-margin, margin]))]
        missed = _missable_share(self._fewest_rows)
        ends += [auroc - missed * auroc, auroc + missed * (1 - auroc)]
        if n_classes := int(self.classes.max()) + 1:
            ends.append(auroc + _missable_share(n_classes) * (0.5 - auroc))
        return float(min(ends)), float(max(ends))

    def gap_interval(self, leader: Estimate, rival: Estimate, n_rivals: int) -> Interval:
        """Returns the interval of the leader's AUROC less a rival's, both from the same rows.

        The leader was picked for its luck too. With more rivals the interval is therefore wider
        (Bonferroni), so that the truly best detector is found behind at most 5% of the time.
        """
        gap, tail = leader.auroc - rival.auroc, min(_TAIL, 2 * _TAIL / n_rivals)
        # Two detectors that agree on every row that was seen may still differ on others.
        missed = _missable_share(self._fewest_rows)
        margin = max(self._margin(leader.terms - rival.terms, tail), missed)
        return max(gap - margin, -1.0), min(gap + margin, 1.0)

    @functools.cached_property
    def _fewest_rows(self) -> int:
        """Returns the number of distinct known rows, or of novel ones if they are fewer."""
        return min(len(np.unique(np.concatenate(side))) for side in zip(*self.splits, strict=True))

    def _novel_weights(self) -> np.ndarray:
        """Returns each row's weight as a novel one in the mean AUROC. They sum to 1."""
        weights = np.zeros(len(self.classes))
        for _, novel in self.splits:
            weights[novel] += 1 / len(novel) / len(self.splits)
        return weights

    def _margin(self, terms: np.ndarray, tail: float = _TAIL) -> float:
        """Returns the half-width for a sum of these terms, which classes can only widen."""
        n = self._fewest_rows
        squares = terms**2 * n / (n - 1)
        margin = stats.t.isf(tail, n - 1) * squares.sum() ** 0.5
        if not (is_grouped := self.classes >= 0).any():
            return float(margin)
        classes = self.classes[is_grouped]
        shares = np.bincount(classes, self._novel_weights()[is_grouped])
        # A class pulls the mean towards itself by its share, which hides that much of its term.
        between = (np.bincount(classes, terms[is_grouped]) ** 2 / (1 - shares)).sum()
        n_effective = max(1 / (shares**2).sum(), 2)
        by_class = np.hypot(
            stats.t.isf(tail, n_effective - 1) * between**0.5,
            stats.t.isf(tail, n - 1) * squares[~is_grouped].sum() ** 0.5,
        )
        return float(max(margin, by_class))


def _missable_share(n: int) -> float:
    """Returns the largest share of a population that `n` draws may well miss altogether."""
    return float(1 - _TAIL ** (1 / n))
