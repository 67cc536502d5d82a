"""Turns small pieces into groups, by merging them and moving rows between them in turns."""

from __future__ import annotations

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.neighbours import average_with_neighbours
from ucl_fast.data.progress import Progress
from ucl_fast.discovery.graph import LARGE_BATCH
from ucl_fast.discovery.modularity import REACH, merge_groups
from ucl_fast.discovery.tables import argmax_by_row, link_matrix, one_hot
from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import row_blocks

# Merging and reassigning alternate this many times. A third round changes next to nothing.
_ROUNDS = 2
# A part of a known class has exemplars among its neighbours as often as the exemplars themselves
# have. A group that has them over half as often is nearer to that than to having none.
_KNOWN_SHARE = 0.5
# An approximate graph misses all the neighbours of a few rows. A row is taken for one of those if
# its cosine to its group's mean is under this share of the median.
_STRAY_COSINE = 0.6
# A row chooses a group by its cosine to the mean, plus this times the share of its links there.
_VOTE_WEIGHT = 0.2


def _paired_dots(left: np.ndarray, i: np.ndarray, right: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Returns the dot product of `left[i[k]]` and `right[j[k]]` for each k, a block at a time."""
    blocks = row_blocks(len(i), 16 * left.shape[1])
    return np.concatenate([np.einsum("nd,nd->n", left[i[b]], right[j[b]]) for b in blocks])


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
        links = link_matrix(self.close)
        self.links = scipy.sparse.csr_array(links + links.T)

    def fit(self, fineness: float, progress: Progress) -> None:
        """Merges groups and reassigns rows in turns, and leaves the result in `labels`.

        Args:
            fineness: From -2 to 2. Higher values give more and tighter groups.
            progress: Called after each round.
        """
        self._reassign(None)
        smooth = self._smooth()
        for done in range(1, _ROUNDS + 1):
            self._merge_into_known()
            self.labels = merge_groups(self.graph, self.labels, self.n_known, fineness)
            self._reassign(smooth)
            progress(done, _ROUNDS)
        if self.n_rows > LARGE_BATCH:
            self._reassign_strays()
        self._merge_into_known()

    def _reassign_strays(self) -> None:
        """Moves each row that is far from its group's mean to the group with the nearest mean."""
        rows, row_labels = np.arange(self.n_rows), self.labels[: self.n_rows]
        means = F.normalize(torch.from_numpy(one_hot(self.labels).T @ self.units))
        cosines = _paired_dots(self.units, rows, means.numpy(), row_labels)
        if len(strays := rows[cosines < _STRAY_COSINE * np.median(cosines)]):
            used = np.unique(self.labels)
            nearest = assign(torch.from_numpy(self.units[strays]), means[used], backend="auto")[0]
            row_labels[strays] = used[nearest.numpy()]

    def _smooth(self) -> np.ndarray:
        """Returns each row of the batch averaged with its close neighbours."""
        nearest = np.column_stack([np.arange(self.n_rows), self.close[: self.n_rows]])
        smooth = average_with_neighbours(torch.from_numpy(self.units), torch.from_numpy(nearest), 1)
        return smooth.numpy()

    def _reassign(self, smooth: np.ndarray | None) -> None:
        """Moves each row to one of its neighbours' groups, by their votes and the nearest mean.

        Args:
            smooth: The rows averaged with their neighbours. With None, only the votes count.
        """
        members = one_hot(self.labels)
        votes = scipy.sparse.csr_array(self.links[: self.n_rows] @ members)
        votes.sort_indices()
        row = np.arange(self.n_rows).repeat(np.diff(votes.indptr))
        scores = _VOTE_WEIGHT * votes.data / votes.sum(1)[row]
        if smooth is not None:
            units = self.units
            has_choice = np.diff(votes.indptr)[row] > 1
            row, group = row[has_choice], votes.indices[has_choice]
            sums = members.T @ units
            dots, squares = _paired_dots(smooth, row, sums, group), np.square(sums).sum(1)[group]
            # The mean of a row's own group is taken without the row itself.
            is_own = group == self.labels[row]
            dots[is_own] -= _paired_dots(smooth, row[is_own], units, row[is_own])
            squares[is_own] += 1 - 2 * _paired_dots(units, row[is_own], sums, group[is_own])
            scores[has_choice] += dots / np.sqrt(squares.clip(1e-3))
        self.labels[: self.n_rows] = votes.indices[argmax_by_row(votes, scores)]

    def _merge_into_known(self) -> None:
        """Merges each new group with many exemplars as neighbours into the best-linked class."""
        if not (n_known := self.n_known):
            return
        labels = self.labels.copy()
        # The shift makes each class's exemplars a group apart from its rows in the batch.
        labels[: self.n_rows] += n_known
        members = one_hot(labels)
        table = scipy.sparse.csr_array(members.T @ self.links @ members)
        totals, to_known = np.maximum(1, table.sum(1)), table[:, :n_known]
        expected = (to_known[:n_known].sum(1) + 1) / (totals[:n_known] + 1)
        shares = scipy.sparse.csr_array(to_known[n_known:].multiply(1 / expected))
        is_known = shares.sum(1) / totals[n_known:] > _KNOWN_SHARE
        is_known[:n_known] = False
        merged = np.arange(len(is_known))
        merged[is_known] = shares.indices[argmax_by_row(shares, shares.data)[is_known]]
        self.labels[: self.n_rows] = merged[self.labels[: self.n_rows]]

    def groups(self) -> list[Tensor]:
        """Returns the rows of each label. A known class's rows include its exemplars."""
        order = torch.from_numpy(self.labels.argsort(kind="stable"))
        return [*order.split(np.bincount(self.labels).tolist())]

    def containment(self, group: Tensor, max_neighbours: int) -> float:
        """Returns the share of a group's nearest neighbours that carry the group's label."""
        rows = group.numpy()
        reach = min(max_neighbours, max(1, int(REACH * len(rows))))
        return float((self.labels[self.graph[rows, :reach]] == self.labels[rows[0]]).mean())
