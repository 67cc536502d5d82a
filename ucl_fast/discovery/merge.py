"""Joins pieces into classes, without being told how many. docs/guide/discovery.md gives the reasons.

Labels below `n_known` are known classes. The exemplars come last, and keep their labels.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.neighbours import smoothed
from ucl_fast.data.rows import Progress
from ucl_fast.discovery.graph import LARGE, WIDE
from ucl_fast.discovery.space import whitener
from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import row_blocks

_ROUNDS = 3
_KNOWN = 0.55  # a group that has this much of a known class's share of exemplars near it is known
# Two groups' mixing is the links between them, over what they would have if they were shuffled.
_MIXING = 0.055  # what makes two groups of 100 rows in all one class; more rows need more
_SIZES = 110, 420  # between which that need grows with the rows
_MOST_BY_CHANCE = 0.3  # a pair that is a share s of all rows mixes s by chance, and needs that
_REACH = 0.75  # of a group's size: a row's further neighbours would have to lie outside it
_SPREAD = 1.5  # standard deviations of the known classes' tightness, past which a union is too wide
_LOOSEST = 0.7, 0.9  # the range of that limit, as a share of their median
_STRICTNESS = 6  # the power with which a union that is too wide, or tighter than usual, is judged
_TELLING = 5  # groups; fewer do not show what is usual
_DRAWN_IN = 0.9  # of the known classes' tightness: pieces below it show that those were trained on
_STRAYED = 0.6  # of the usual cosine between a row and its group's mean
_VOTE = 0.2  # the weight of the share of a row's links, beside its cosine to a group's mean


def _members(labels: np.ndarray) -> sparse.csr_array:
    n = len(labels)
    return sparse.csr_array((np.ones(n, np.float32), labels, np.arange(n + 1)))


def _best(table: sparse.csr_array, scores: np.ndarray) -> np.ndarray:
    """For each row of the table, the place of its highest score, the first of equal ones; or -1."""
    lengths, best = np.diff(table.indptr), np.full(table.shape[0], -1)
    if len(scores):
        starts = table.indptr[:-1][lengths > 0]
        is_top = scores == np.maximum.reduceat(scores, starts).repeat(lengths[lengths > 0])
        places = np.where(is_top, np.arange(len(scores)), len(scores))
        best[lengths > 0] = np.minimum.reduceat(places, starts)
    return best


def _products(left: np.ndarray, i: np.ndarray, right: np.ndarray, j: np.ndarray) -> np.ndarray:
    blocks = row_blocks(len(i), 16 * left.shape[1])
    return np.concatenate([np.einsum("nd,nd->n", left[i[b]], right[j[b]]) for b in blocks])


def tightness(squares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The mean cosine between two rows of a group, from the square of its unit rows' sum."""
    mean: np.ndarray = (squares - sizes) / np.maximum(1, sizes * (sizes - 1.0))
    return mean


def _tightnesses(units: np.ndarray, labels: np.ndarray, first: int = 0) -> np.ndarray:
    """Of the groups from label `first` on that have enough rows to tell."""
    sizes, sums = np.bincount(labels)[first:], (_members(labels).T @ units)[first:]
    each: np.ndarray = tightness(np.square(sums).sum(1), sizes)[sizes >= 5]
    return each


class Grouping:
    """All is on the CPU.

    Args:
        units: The rows and then the exemplars.
        graph: Each one's nearest others, of which the first `near` are its close neighbours.
        classes: Each exemplar's class, from 0.
    """

    def __init__(
        self, units: Tensor, graph: np.ndarray, near: int, pieces: np.ndarray, classes: np.ndarray
    ) -> None:
        self.units, self.graph, self.close = units.numpy(), graph, graph[:, :near]
        self.n_rows, self.n_known = len(pieces), int(classes.max(initial=-1)) + 1
        self.labels = np.concatenate([pieces + self.n_known, classes])
        n, count = self.close.shape
        starts = np.arange(0, n * count + 1, count)
        links = sparse.csr_array(
            (np.ones(n * count, np.float32), self.close.ravel(), starts), (n, n)
        )
        self.links = sparse.csr_array(links + links.T)

    def settle(self, fineness: float, is_trained: bool, progress: Progress) -> None:
        """Training draws each known class together, so they tell nothing of a new one's width.

        In a user's own features, that shows as pieces that are looser than a whole known class.
        """
        self._assign(None)
        (usual, loosest), smooth = self._usual_tightness(), self._smoothed(self.units)
        for done in range(1, _ROUNDS + 1):
            self._yield_to_known()
            if done == 1 and (is_trained or self._tightness_of_pieces() < _DRAWN_IN * usual):
                usual = 0.0
            self._merge(fineness, usual * 1.15**fineness, loosest)
            units = self.units
            if done == _ROUNDS and self.graph.shape[1] >= WIDE:  # in the groups' own metric
                given = torch.from_numpy(units), torch.from_numpy(self.labels)
                units = F.normalize(given[0] @ whitener(*given, 1.0).float()).numpy()
                smooth = self._smoothed(units)
            for _ in range(2):
                self._assign((units, smooth))
            progress(done, _ROUNDS)
        if self.n_rows > LARGE:
            self._gather_strays()
        self._yield_to_known()

    def _gather_strays(self) -> None:
        """An approximate graph misses all of a few rows' neighbours. They join the nearest mean."""
        rows, own = np.arange(self.n_rows), self.labels[: self.n_rows]
        means = F.normalize(torch.from_numpy(_members(self.labels).T @ self.units))
        cosines = _products(self.units, rows, means.numpy(), own)
        if len(strays := rows[cosines < _STRAYED * np.median(cosines)]):
            used = np.unique(self.labels)
            nearest = assign(torch.from_numpy(self.units[strays]), means[used], backend="auto")[0]
            own[strays] = used[nearest.numpy()]

    def _smoothed(self, units: np.ndarray) -> np.ndarray:
        nearest = np.column_stack([np.arange(self.n_rows), self.close[: self.n_rows]])
        return smoothed(torch.from_numpy(units), torch.from_numpy(nearest), 1).numpy()

    def _usual_tightness(self) -> tuple[float, float]:
        """Of the known classes, or 0 if they do not tell; and a wide one's share of that."""
        classes = self.labels[self.n_rows :]
        if not len(classes) or not len(each := _tightnesses(self.units[self.n_rows :], classes)):
            return 0.0, 0.0
        if (usual := float(np.median(each))) <= 0:
            return 0.0, 0.0
        spread = each.std(ddof=1) / usual if len(each) >= _TELLING else 1
        return usual, float(np.clip(1 - _SPREAD * spread, *_LOOSEST))

    def _tightness_of_pieces(self) -> float:
        """Of those that are not known; or 1, if they are too few to tell."""
        each = _tightnesses(self.units, self.labels, self.n_known)
        return float(np.median(each)) if len(each) >= _TELLING else 1.0

    def _assign(self, rows: tuple[np.ndarray, np.ndarray] | None) -> None:
        """Each row joins the group of one of its links: by their vote, and by the nearest mean.

        Args:
            rows: The unit rows, and each of them averaged with its neighbours.
        """
        members = _members(self.labels)
        votes = sparse.csr_array(self.links[: self.n_rows] @ members)
        votes.sort_indices()
        row = np.arange(self.n_rows).repeat(np.diff(votes.indptr))
        scores = _VOTE * votes.data / votes.sum(1)[row]
        if rows is not None:
            (units, smooth), has_choice = rows, np.diff(votes.indptr)[row] > 1
            row, group, sums = row[has_choice], votes.indices[has_choice], members.T @ units
            dots, squares = _products(smooth, row, sums, group), np.square(sums).sum(1)[group]
            own = group == self.labels[row]  # whose mean is taken without the row itself
            dots[own] -= _products(smooth, row[own], units, row[own])
            squares[own] += 1 - 2 * _products(units, row[own], sums, group[own])
            scores[has_choice] += dots / np.sqrt(squares.clip(1e-3))
        self.labels[: self.n_rows] = votes.indices[_best(votes, scores)]

    def _yield_to_known(self) -> None:
        """A part of a known class has as many exemplars among its neighbours as the class has."""
        if not (known := self.n_known):
            return
        sides = self.labels.copy()
        sides[: self.n_rows] += known  # so that the exemplars are groups of their own
        members = _members(sides)
        table = sparse.csr_array(members.T @ self.links @ members)
        totals, to_known = np.maximum(1, table.sum(1)), table[:, :known]
        expected = (to_known[:known].sum(1) + 1) / (totals[:known] + 1)
        shares = sparse.csr_array(to_known[known:].multiply(1 / expected))
        is_known = shares.sum(1) / totals[known:] > _KNOWN
        is_known[:known] = False
        merged = np.arange(len(is_known))
        merged[is_known] = shares.indices[_best(shares, shares.data)[is_known]]
        self.labels[: self.n_rows] = merged[self.labels[: self.n_rows]]

    def _merge(self, fineness: float, usual: float, loosest: float) -> None:
        """Joins the new groups that are each other's best match, until no pair is good enough."""
        sizes, width = np.bincount(self.labels), self.graph.shape[1]
        share = _REACH * 2 ** max(0, -fineness / 2)  # a coarser class reaches past its tight parts
        reach = np.clip((share * sizes).astype(int), min(3, width), width)[self.labels]
        ends = self.graph[np.arange(width) < reach[:, None]]
        starts, n = np.concatenate([[0], reach.cumsum()]), len(self.labels)
        links = sparse.csr_array((np.ones(len(ends), np.float32), ends, starts), (n, n))
        members = _members(self.labels)
        table, sums = members.T @ links @ members, members.T @ self.units
        table, merged = sparse.csr_array(table + table.T), np.arange(len(sizes))
        # Fewer neighbours mix less.
        needed = _MIXING * 2**fineness * (1 if n <= WIDE or width >= WIDE else 0.5) / 100
        least = self._usual_mixing(table)
        while True:
            table.sort_indices()
            a, b = np.arange(len(sizes)).repeat(np.diff(table.indptr)), table.indices
            inverse, union = 1 / np.maximum(1, table.sum(1)), sizes[a] + sizes[b]
            by_chance = 2**fineness * np.minimum(np.maximum(union / n, least), _MOST_BY_CHANCE)
            scores = table.data * (inverse[a] + inverse[b])
            scores /= np.maximum(needed * union.clip(*_SIZES), by_chance)
            scores[(a == b) | (np.minimum(a, b) < self.n_known)] = 0
            if usual and len(near := np.flatnonzero(scores > 0.03)):
                squares, i, j = np.square(sums).sum(1), a[near], b[near]
                both = squares[i] + squares[j] + 2 * _products(sums, i, sums, j)
                ratio = tightness(both, union[near]).clip(0) / usual
                scores[near] *= (np.minimum(1, ratio / loosest) * ratio.clip(1)) ** _STRICTNESS
            best, own = _best(table, scores), np.arange(len(sizes))
            partner = np.where((best >= 0) & (scores[best] >= 1), b[best], own)
            if not (is_pair := (partner[partner] == own) & (partner != own)).any():
                break
            kept = np.where(is_pair, np.minimum(own, partner), own)
            step = np.unique(kept, return_inverse=True)[1]
            members, merged = _members(step), step[merged]
            table, sums = sparse.csr_array(members.T @ table @ members), members.T @ sums
            sizes = np.bincount(step, sizes).astype(np.int64)
        self.labels = merged[self.labels]

    def _usual_mixing(self, table: sparse.csr_array) -> float:
        """What three in four known classes mix with their nearest.

        Not the median: classes that were discovered in halves would then split the next ones too.
        """
        known, inverse = self.n_known, 1 / np.maximum(1, table.sum(1))
        pairs, nearest = table[:known, :known].tocoo(), np.zeros(max(1, known))
        mixing = pairs.data * (inverse[pairs.row] + inverse[pairs.col]) * (pairs.row != pairs.col)
        np.maximum.at(nearest, pairs.row, mixing)
        return float(np.quantile(nearest, 0.25))

    def groups(self) -> list[Tensor]:
        """The rows of each label; those of a known class with its exemplars."""
        order = torch.from_numpy(self.labels.argsort(kind="stable"))
        return [*order.split(np.bincount(self.labels).tolist())]

    def containment(self, group: Tensor, most: int) -> float:
        """The share of its rows' neighbours, up to `most` of each, that are its own rows."""
        rows = group.numpy()
        reach = min(most, max(1, int(_REACH * len(rows))))
        return float((self.labels[self.graph[rows, :reach]] == self.labels[rows[0]]).mean())
