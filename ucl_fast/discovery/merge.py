"""Merges small pieces into classes, without being told how many there are.

Two measures decide. The *mixing* of two groups is the number of neighbour links between them, over
the number that they would have if their rows were shuffled. The *tightness* of a group is the mean
cosine between two of its rows.
"""

from __future__ import annotations

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.neighbours import average_with_neighbours
from ucl_fast.data.progress import Progress
from ucl_fast.discovery.graph import LARGE_BATCH, WIDE_NEIGHBOURS
from ucl_fast.discovery.space import fit_class_whitening
from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import row_blocks

# Merging and reassigning alternate this many times.
_ROUNDS = 3
# A part of a known class has exemplars among its neighbours as often as the exemplars themselves
# have. A group that has them over this share as often joins the class.
_KNOWN_SHARE = 0.55

# Two pieces of one class share many neighbours. A pair needs this much mixing for each 100 of its
# rows, with the rows counted within these bounds: 6% up to 110 rows, and 23% from 420.
_MIXING_PER_100_ROWS = 0.055
_MIXING_SIZES = 110, 420
# A pair that is a share s of all rows mixes s by chance, so it needs that much, up to this cap.
_MAX_CHANCE_MIXING = 0.3
# A row's links count up to this share of its group's size, since its further neighbours would have
# to lie outside the group.
_REACH = 0.75

# New classes should be about as wide as the known ones. A union is too wide if it is looser than
# their median by this many of their standard deviations.
_TIGHTNESS_DEVIATIONS = 1.5
# That limit is kept within these shares of the median.
_LOOSEST_RANGE = 0.7, 0.9
# This power makes a pair's score fall steeply past that limit, and rise if the union is tighter
# than the median.
_TIGHTNESS_POWER = 6
# Each step of fineness doubles the mixing needed, and asks for classes this much tighter.
_TIGHTNESS_PER_FINENESS = 1.15
# Fewer groups than this do not show what tightness is usual, and fewer rows do not show a group's.
_MIN_GROUPS = _MIN_ROWS = 5
# Training draws each known class together, so that its width says nothing about a new one's. New
# pieces under this share of a whole known class's tightness show that the features were so trained.
_TRAINED_TIGHTNESS = 0.9

# An approximate graph misses all the neighbours of a few rows. A row is taken for one of those if
# its cosine to its group's mean is under this share of the median.
_STRAY_COSINE = 0.6
# A row chooses a group by its cosine to the mean, plus this times the share of its links there.
_VOTE_WEIGHT = 0.2


def _one_hot(labels: np.ndarray) -> scipy.sparse.csr_array:
    """Returns the sparse matrix (rows, groups) that has a 1 at each row's label."""
    n = len(labels)
    return scipy.sparse.csr_array((np.ones(n, np.float32), labels, np.arange(n + 1)))


def _argmax_by_row(table: scipy.sparse.csr_array, scores: np.ndarray) -> np.ndarray:
    """Returns, for each row of a sparse table, the index in `scores` of its highest score.

    `scores` has a value for each stored entry. Ties go to the first, and an empty row gets -1.
    """
    lengths, best = np.diff(table.indptr), np.full(table.shape[0], -1)
    if len(scores):
        starts = table.indptr[:-1][lengths > 0]
        is_top = scores == np.maximum.reduceat(scores, starts).repeat(lengths[lengths > 0])
        places = np.where(is_top, np.arange(len(scores)), len(scores))
        best[lengths > 0] = np.minimum.reduceat(places, starts)
    return best


def _paired_dots(left: np.ndarray, i: np.ndarray, right: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Returns the dot product of `left[i[k]]` and `right[j[k]]` for each k, a block at a time."""
    blocks = row_blocks(len(i), 16 * left.shape[1])
    return np.concatenate([np.einsum("nd,nd->n", left[i[b]], right[j[b]]) for b in blocks])


def _mean_cosine(squares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns each group's tightness, from its size and the squared length of its rows' sum."""
    mean: np.ndarray = (squares - sizes) / np.maximum(1, sizes * (sizes - 1.0))
    return mean


def _tightness_by_group(units: np.ndarray, labels: np.ndarray, first: int = 0) -> np.ndarray:
    """Returns the tightness of the groups from label `first` on, leaving out very small ones."""
    sizes, sums = np.bincount(labels)[first:], (_one_hot(labels).T @ units)[first:]
    each: np.ndarray = _mean_cosine(np.square(sums).sum(1), sizes)[sizes >= _MIN_ROWS]
    return each


class Grouping:
    """Assigns a batch's rows to known classes and new groups, starting from pieces, on the CPU.

    Args:
        units: The batch's unit rows, and then the exemplars'.
        graph: The nearest neighbours of each of `units`, the nearest first.
        n_close: How many of those are close neighbours.
        pieces: The piece of each row of the batch.
        classes: Each exemplar's class, numbered from 0.

    Attributes:
        labels: The group of each of `units`. Labels below `n_known` are known classes, and the
            exemplars keep theirs.
    """

    def __init__(
        self,
        units: Tensor,
        graph: np.ndarray,
        n_close: int,
        pieces: np.ndarray,
        classes: np.ndarray,
    ) -> None:
        self.units, self.graph, self.close = units.numpy(), graph, graph[:, :n_close]
        self.n_rows, self.n_known = len(pieces), int(classes.max(initial=-1)) + 1
        self.labels = np.concatenate([pieces + self.n_known, classes])
        n, count = self.close.shape
        starts = np.arange(0, n * count + 1, count)
        links = scipy.sparse.csr_array(
            (np.ones(n * count, np.float32), self.close.ravel(), starts), (n, n)
        )
        self.links = scipy.sparse.csr_array(links + links.T)

    def fit(self, fineness: float, is_trained: bool, progress: Progress) -> None:
        """Merges groups and reassigns rows in turns, and leaves the result in `labels`.

        The last round reassigns in a metric that is fitted to the groups, unless the graph is the
        narrow one of a large batch.

        Args:
            fineness: From -2 to 2. Higher values give more and tighter groups.
            is_trained: Whether the features were trained on the known classes. If so, or if they
                look so, the width of those classes is ignored.
            progress: Called after each round.
        """
        self._reassign(None)
        usual, loosest = self._known_tightness()
        smooth = self._smooth(self.units)
        for done in range(1, _ROUNDS + 1):
            self._merge_into_known()
            if done == 1 and (is_trained or self._new_tightness() < _TRAINED_TIGHTNESS * usual):
                usual = 0.0
            self._merge_new(fineness, usual * _TIGHTNESS_PER_FINENESS**fineness, loosest)
            units = self.units
            if done == _ROUNDS and self.graph.shape[1] >= WIDE_NEIGHBOURS:
                units = self._whiten_by_groups()
                smooth = self._smooth(units)
            for _ in range(2):
                self._reassign((units, smooth))
            progress(done, _ROUNDS)
        if self.n_rows > LARGE_BATCH:
            self._reassign_strays()
        self._merge_into_known()

    def _whiten_by_groups(self) -> np.ndarray:
        """Returns the unit rows in a metric that is fitted to the present groups."""
        units, labels = torch.from_numpy(self.units), torch.from_numpy(self.labels)
        return F.normalize(units @ fit_class_whitening(units, labels, 1.0).float()).numpy()

    def _reassign_strays(self) -> None:
        """Moves each row that is far from its group's mean to the group with the nearest mean."""
        rows, row_labels = np.arange(self.n_rows), self.labels[: self.n_rows]
        means = F.normalize(torch.from_numpy(_one_hot(self.labels).T @ self.units))
        cosines = _paired_dots(self.units, rows, means.numpy(), row_labels)
        if len(strays := rows[cosines < _STRAY_COSINE * np.median(cosines)]):
            used = np.unique(self.labels)
            nearest = assign(torch.from_numpy(self.units[strays]), means[used], backend="auto")[0]
            row_labels[strays] = used[nearest.numpy()]

    def _smooth(self, units: np.ndarray) -> np.ndarray:
        """Returns each row of the batch averaged with its close neighbours."""
        nearest = np.column_stack([np.arange(self.n_rows), self.close[: self.n_rows]])
        smooth = average_with_neighbours(torch.from_numpy(units), torch.from_numpy(nearest), 1)
        return smooth.numpy()

    def _known_tightness(self) -> tuple[float, float]:
        """Returns the known classes' median tightness, and the share of it that a union must keep.

        Both are 0 if there is no known class to measure.
        """
        classes = self.labels[self.n_rows :]
        if not len(classes):
            return 0.0, 0.0
        each = _tightness_by_group(self.units[self.n_rows :], classes)
        if not len(each) or (usual := float(np.median(each))) <= 0:
            return 0.0, 0.0
        spread = each.std(ddof=1) / usual if len(each) >= _MIN_GROUPS else 1
        return usual, float(np.clip(1 - _TIGHTNESS_DEVIATIONS * spread, *_LOOSEST_RANGE))

    def _new_tightness(self) -> float:
        """Returns the median tightness of the new groups, or 1 if they are too few to tell."""
        each = _tightness_by_group(self.units, self.labels, self.n_known)
        return float(np.median(each)) if len(each) >= _MIN_GROUPS else 1.0

    def _reassign(self, rows: tuple[np.ndarray, np.ndarray] | None) -> None:
        """Moves each row to one of its neighbours' groups, by their votes and the nearest mean.

        Args:
            rows: The unit rows, and the same averaged with their neighbours. With None, only the
                votes count.
        """
        members = _one_hot(self.labels)
        votes = scipy.sparse.csr_array(self.links[: self.n_rows] @ members)
        votes.sort_indices()
        row = np.arange(self.n_rows).repeat(np.diff(votes.indptr))
        scores = _VOTE_WEIGHT * votes.data / votes.sum(1)[row]
        if rows is not None:
            units, smooth = rows
            has_choice = np.diff(votes.indptr)[row] > 1
            row, group = row[has_choice], votes.indices[has_choice]
            sums = members.T @ units
            dots, squares = _paired_dots(smooth, row, sums, group), np.square(sums).sum(1)[group]
            # The mean of a row's own group is taken without the row itself.
            is_own = group == self.labels[row]
            dots[is_own] -= _paired_dots(smooth, row[is_own], units, row[is_own])
            squares[is_own] += 1 - 2 * _paired_dots(units, row[is_own], sums, group[is_own])
            scores[has_choice] += dots / np.sqrt(squares.clip(1e-3))
        self.labels[: self.n_rows] = votes.indices[_argmax_by_row(votes, scores)]

    def _merge_into_known(self) -> None:
        """Merges each new group with many exemplars as neighbours into the best-linked class."""
        if not (n_known := self.n_known):
            return
        labels = self.labels.copy()
        # The shift makes each class's exemplars a group apart from its rows in the batch.
        labels[: self.n_rows] += n_known
        members = _one_hot(labels)
        table = scipy.sparse.csr_array(members.T @ self.links @ members)
        totals, to_known = np.maximum(1, table.sum(1)), table[:, :n_known]
        expected = (to_known[:n_known].sum(1) + 1) / (totals[:n_known] + 1)
        shares = scipy.sparse.csr_array(to_known[n_known:].multiply(1 / expected))
        is_known = shares.sum(1) / totals[n_known:] > _KNOWN_SHARE
        is_known[:n_known] = False
        merged = np.arange(len(is_known))
        merged[is_known] = shares.indices[_argmax_by_row(shares, shares.data)[is_known]]
        self.labels[: self.n_rows] = merged[self.labels[: self.n_rows]]

    def _merge_new(self, fineness: float, usual: float, loosest: float) -> None:
        """Merges the new groups that are each other's best match, until no pair is good enough.

        Args:
            fineness: Each step doubles the mixing that a pair needs.
            usual: The tightness that a class should have, or 0 to ignore tightness.
            loosest: The share of `usual` under which a union is too wide.
        """
        sizes, n, width = np.bincount(self.labels), len(self.labels), self.graph.shape[1]
        table = self._count_links(sizes, fineness)
        sums = _one_hot(self.labels).T @ self.units
        merged = np.arange(len(sizes))
        # Groups mix less in a graph with only the close neighbours, so they need less there.
        is_wide = n <= WIDE_NEIGHBOURS or width >= WIDE_NEIGHBOURS
        needed_per_row = _MIXING_PER_100_ROWS * 2**fineness * (1 if is_wide else 0.5) / 100
        known_mixing = self._known_mixing(table)
        while True:
            table.sort_indices()
            # Each stored entry of the table is a pair of linked groups, a and b.
            a, b = np.arange(len(sizes)).repeat(np.diff(table.indptr)), table.indices
            inverse, union = 1 / np.maximum(1, table.sum(1)), sizes[a] + sizes[b]
            floor = np.maximum(union / n, known_mixing)
            by_chance = 2**fineness * np.minimum(floor, _MAX_CHANCE_MIXING)
            # A pair's score is its mixing over the mixing that it needs, so 1 is enough to merge.
            scores = table.data * (inverse[a] + inverse[b])
            scores /= np.maximum(needed_per_row * union.clip(*_MIXING_SIZES), by_chance)
            scores[(a == b) | (np.minimum(a, b) < self.n_known)] = 0
            if usual and len(plausible := np.flatnonzero(scores > 0.03)):
                squares, i, j = np.square(sums).sum(1), a[plausible], b[plausible]
                union_squares = squares[i] + squares[j] + 2 * _paired_dots(sums, i, sums, j)
                ratio = _mean_cosine(union_squares, union[plausible]).clip(0) / usual
                penalty, bonus = np.minimum(1, ratio / loosest), ratio.clip(1)
                scores[plausible] *= (penalty * bonus) ** _TIGHTNESS_POWER
            best, itself = _argmax_by_row(table, scores), np.arange(len(sizes))
            partner = np.where((best >= 0) & (scores[best] >= 1), b[best], itself)
            is_pair = (partner[partner] == itself) & (partner != itself)
            if not is_pair.any():
                break
            kept = np.where(is_pair, np.minimum(itself, partner), itself)
            new_label = np.unique(kept, return_inverse=True)[1]
            members, merged = _one_hot(new_label), new_label[merged]
            table, sums = scipy.sparse.csr_array(members.T @ table @ members), members.T @ sums
            sizes = np.bincount(new_label, sizes).astype(np.int64)
        self.labels = merged[self.labels]

    def _count_links(self, sizes: np.ndarray, fineness: float) -> scipy.sparse.csr_array:
        """Returns the symmetric table of the number of links between each two groups."""
        n, width = len(self.labels), self.graph.shape[1]
        # A coarser class reaches past its tight parts, so further neighbours count too.
        share = _REACH * 2 ** max(0, -fineness / 2)
        reach = np.clip((share * sizes).astype(int), min(3, width), width)[self.labels]
        ends = self.graph[np.arange(width) < reach[:, None]]
        starts = np.concatenate([[0], reach.cumsum()])
        links = scipy.sparse.csr_array((np.ones(len(ends), np.float32), ends, starts), (n, n))
        members = _one_hot(self.labels)
        table = members.T @ links @ members
        return scipy.sparse.csr_array(table + table.T)

    def _known_mixing(self, table: scipy.sparse.csr_array) -> float:
        """Returns the mixing that three in four known classes have with their nearest class.

        Distinct classes mix this much, so a new pair needs more. With the median, classes that were
        discovered in halves would cause the next ones to be split too.
        """
        n_known, inverse = self.n_known, 1 / np.maximum(1, table.sum(1))
        pairs, nearest = table[:n_known, :n_known].tocoo(), np.zeros(max(1, n_known))
        mixing = pairs.data * (inverse[pairs.row] + inverse[pairs.col]) * (pairs.row != pairs.col)
        np.maximum.at(nearest, pairs.row, mixing)
        return float(np.quantile(nearest, 0.25))

    def groups(self) -> list[Tensor]:
        """Returns the rows of each label. A known class's rows include its exemplars."""
        order = torch.from_numpy(self.labels.argsort(kind="stable"))
        return [*order.split(np.bincount(self.labels).tolist())]

    def containment(self, group: Tensor, max_neighbours: int) -> float:
        """Returns the share of a group's nearest neighbours that carry the group's label."""
        rows = group.numpy()
        reach = min(max_neighbours, max(1, int(_REACH * len(rows))))
        return float((self.labels[self.graph[rows, :reach]] == self.labels[rows[0]]).mean())
