"""Cuts rows into pieces so small that each is nearly all of one class."""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

from ucl_fast.data.progress import Progress
from ucl_fast.ops.assign import assign
from ucl_fast.ops.kmeans.dense import fit_kmeans

# The cost of K-means is quadratic in the number of pieces. Past this many, the rows are first split
# into regions, and each region is cut on its own.
_MAX_PIECES_AT_ONCE = 1500
_PIECES_PER_REGION = 100


def cut_into_pieces(rows: Tensor, size: int, seed: int, progress: Progress) -> Tensor:
    """Returns each row's piece, from a K-means with about `size` rows in a cluster."""

    def cut(part: Tensor, count: int) -> tuple[Tensor, Tensor]:
        fit = fit_kmeans(part, count, "k-means++", 1, 10, 1e-4, seed, None, "euclidean", "auto")[0]
        return fit.labels, fit.centroids

    count = math.ceil(len(rows) / size)
    if count <= _MAX_PIECES_AT_ONCE:
        return cut(rows, count)[0]
    n_regions = count // _PIECES_PER_REGION
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    _, centres = cut(rows[order[: 100 * n_regions]], n_regions)
    regions, _ = assign(rows, centres, backend="auto")
    labels, first = torch.empty_like(regions), 0
    members = regions.argsort(stable=True).split(regions.unique(return_counts=True)[1].tolist())
    for done, region in enumerate(members, 1):
        count = math.ceil(len(region) / size)
        labels[region] = cut(rows[region], count)[0] + first
        first += count
        progress(done, len(members))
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
