"""Finds new classes among rows that also hold known ones, without being told how many.

Everything is decided on the graph that joins each row, or exemplar, to its nearest neighbours. The
limits below are shares of links and of exemplars, so none depends on the features' scale.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.neighbours import nearest_rows, smoothed
from ucl_fast.ops.kmeans import fit_kmeans

_NEIGHBOURS = 10
_MOST_PIECES = 1000  # merging is cubic in these
# Two groups' mixing is the links between them, over what they would have if they were shuffled.
_ONE_CLASS = 0.1  # new groups that mix this much are one class
_KNOWN = 0.4  # a group that mixes this much with a known class belongs to it
_CONTAINED = 0.6  # the share of a new class's neighbours that must be its own rows
_TAKEN = 1 / 3  # the most that a new class may take of any known class's exemplars


def find_groups(
    rows: Tensor, exemplars: Tensor, classes: Tensor, min_size: int, seed: int
) -> list[Tensor]:
    """The row indices of each new class, the largest first.

    Args:
        rows: Unit rows (n, d) on the CPU.
        exemplars: Unit rows of the known classes.
        classes: Each exemplar's class.
    """
    if len(rows) < min_size:
        return []
    known = classes.unique(return_inverse=True)[1]
    both = torch.cat([rows, exemplars])
    neighbours = nearest_rows(both, min(_NEIGHBOURS, min_size - 1))
    count = min(_MOST_PIECES, -(-len(rows) // min(2 * _NEIGHBOURS, 2 * min_size)))
    pieces = fit_kmeans(
        smoothed(both, neighbours, 1)[: len(rows)], count, "k-means++", 1, 50, 1e-4, seed, None,
        "euclidean", "auto",
    )[0].labels  # fmt: skip
    graph = _Graph(neighbours[:, 1:].numpy(), pieces.numpy(), known.numpy())
    graph.vote(1)
    for caution in (2, 1):
        graph.merge(caution)
        graph.vote(3)

    means = F.normalize(F.one_hot(known).float().T @ exemplars)
    nearest = (exemplars @ means.T).amax(1)

    def takes(group: Tensor) -> float:
        taken = exemplars @ F.normalize(rows[group].mean(0), dim=0) > nearest
        return float((known.bincount(taken.float()) / known.bincount()).max())

    groups = (torch.from_numpy(group) for group in graph.contained_groups())
    new = [group for group in groups if len(group) >= min_size and takes(group) <= _TAKEN]
    return sorted(new, key=len, reverse=True)


class _Graph:
    """Labels below `n_known` are known classes. The exemplars, which come last, keep theirs."""

    def __init__(self, neighbours: np.ndarray, pieces: np.ndarray, classes: np.ndarray) -> None:
        n, count = neighbours.shape
        self.n_rows, self.n_known = len(pieces), int(classes.max()) + 1
        self.labels = np.concatenate([pieces + self.n_known, classes])
        ends = np.arange(n).repeat(count), neighbours.ravel()
        self.neighbours = neighbours
        self.links = sparse.csr_array((np.ones(n * count), ends), (n, n))
        self.links += self.links.T

    def _members(self) -> sparse.csr_array:
        n = len(self.labels)
        return sparse.csr_array((np.ones(n), (np.arange(n), self.labels)))

    def vote(self, rounds: int) -> None:
        """Each row takes the label that most of its links have."""
        for _ in range(rounds):
            votes = self.links[: self.n_rows] @ self._members()
            self.labels[: self.n_rows] = votes.argmax(axis=1).ravel()

    def merge(self, caution: float) -> None:
        """Joins the pair that mixes most, while that is `caution` times its limit or more."""
        members = self._members()
        links = (members.T @ self.links @ members).toarray()
        weights = np.triu(np.full(links.shape, 1 / _ONE_CLASS), 1)[:, self.n_known :]
        weights[: self.n_known] = 1 / _KNOWN
        merged = np.arange(len(links))
        while weights.size:
            inverse = 1 / np.maximum(links.sum(1), 1)
            pairs = inverse[:, None] + inverse[self.n_known :]
            mixing = links[:, self.n_known :] * pairs * weights
            kept, column = np.unravel_index(mixing.argmax(), mixing.shape)
            if mixing[kept, column] < caution:
                break
            gone = column + self.n_known
            links[kept] += links[gone]
            links[:, kept] += links[:, gone]
            links[gone] = links[:, gone] = 0
            merged[merged == gone] = kept
        self.labels = merged[self.labels]

    def contained_groups(self) -> list[np.ndarray]:
        inside = (self.labels[self.neighbours] == self.labels[:, None]).mean(1)
        new = np.unique(self.labels[self.labels >= self.n_known])
        groups = (np.flatnonzero(self.labels == label) for label in new)
        return [group for group in groups if inside[group].mean() >= _CONTAINED]
