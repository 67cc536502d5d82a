"""Cuts rows into pieces so small that each is nearly all of one class."""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

from ucl_fast.data.progress import Progress
from ucl_fast.ops.kmeans.arguments import KMeansResult
from ucl_fast.ops.kmeans.dense import fit_kmeans
from ucl_fast.ops.kmeans.hierarchical import fit_regions

# The cost of K-means is quadratic in the number of pieces. Past this many, the rows are first split
# into regions, and each region is cut on its own.
_MAX_PIECES_AT_ONCE = 1500


def cut_into_pieces(rows: Tensor, size: int, seed: int, progress: Progress) -> Tensor:
    """Returns each row's piece, from a K-means with about `size` rows in a cluster."""

    def cut(part: Tensor, _: Tensor | None, count: int) -> KMeansResult:
        return fit_kmeans(part, count, "k-means++", 1, 10, 1e-4, seed, None, "euclidean", "auto")[0]

    count = math.ceil(len(rows) / size)
    if count <= _MAX_PIECES_AT_ONCE:
        return torch.as_tensor(cut(rows, None, count).labels)
    labels, first = rows.new_empty(len(rows), dtype=torch.int64), 0
    for region, fit in fit_regions(rows, None, count, cut, seed, "auto"):
        labels[region] = fit.labels + first
        first += len(fit.centroids)
        progress(first, count)
    return labels


def split_disconnected(pieces: Tensor, close: Tensor) -> Tensor:
    """Splits each piece whose parts have no links between them, and returns the new labels.

    Such a piece holds several small classes, and later steps only join pieces. A part is split off
    only if it is large enough to hold a row and all its close neighbours.

    Args:
        pieces: Each row's piece.
        close: Each row's close neighbours. Indices past the last row are exemplars.
    """
    labels, (n, count) = pieces.numpy(), close.shape
    ends = close.numpy()
    is_inside = (ends < n) & (labels[ends.clip(max=n - 1)] == labels[:, None])
    starts = np.concatenate([[0], is_inside.sum(1).cumsum()])
    links = scipy.sparse.csr_array((np.ones(starts[-1], bool), ends[is_inside], starts), (n, n))
    # Components must be strongly connected, since a stray link goes only one way.
    parts = scipy.sparse.csgraph.connected_components(links, connection="strong")[1]
    sizes = np.bincount(parts)
    is_large = sizes > count
    piece_of = np.empty(len(sizes), labels.dtype)
    piece_of[parts] = labels
    is_split_off = is_large & (np.bincount(piece_of, is_large)[piece_of] > 1)
    new_labels = np.where(is_split_off[parts], labels.max() + 1 + parts, labels)
    return torch.from_numpy(np.unique(new_labels, return_inverse=True)[1])
