"""Cuts rows into pieces so small that each is nearly all of one class."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph
from torch import Tensor

from ucl_fast.data.rows import Progress
from ucl_fast.ops.assign import assign
from ucl_fast.ops.kmeans.dense import fit_kmeans

_AT_ONCE = 1500  # K-means is quadratic in the pieces, so more are cut region by region
_REGION = 100  # pieces


def pieces_of(rows: Tensor, size: int, seed: int, progress: Progress) -> Tensor:
    """Labels that cut the rows into pieces of about `size`."""

    def cut(part: Tensor, count: int) -> tuple[Tensor, Tensor]:
        fit = fit_kmeans(part, count, "k-means++", 1, 10, 1e-4, seed, None, "euclidean", "auto")[0]
        return fit.labels, fit.centroids

    if (count := -(-len(rows) // size)) <= _AT_ONCE:
        return cut(rows, count)[0]
    n_regions = count // _REGION
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    regions = assign(rows, cut(rows[order[: 100 * n_regions]], n_regions)[1], backend="auto")[0]
    labels, first = torch.empty_like(regions), 0
    members = regions.argsort(stable=True).split(regions.unique(return_counts=True)[1].tolist())
    for done, own in enumerate(members, 1):
        count = -(-len(own) // size)
        labels[own], first = cut(rows[own], count)[0] + first, first + count
        progress(done, len(members))
    return labels


def connected(pieces: Tensor, close: Tensor) -> Tensor:
    """Parts a piece that holds several small classes, with no close neighbours between them.

    Later steps only join pieces. A part must be large enough to hold a row's close neighbours.
    """
    labels, (n, count) = pieces.numpy(), close.shape
    ends = close.numpy()
    is_inside = (ends < n) & (labels[ends.clip(max=n - 1)] == labels[:, None])
    starts = np.concatenate([[0], is_inside.sum(1).cumsum()])
    links = sparse.csr_array((np.ones(starts[-1], bool), ends[is_inside], starts), (n, n))
    parts = csgraph.connected_components(links, connection="strong")[1]  # a stray link is one-way
    is_large = (sizes := np.bincount(parts)) > count
    piece_of = np.empty(len(sizes), labels.dtype)
    piece_of[parts] = labels
    is_parted = is_large & (np.bincount(piece_of, is_large)[piece_of] > 1)
    parted = np.where(is_parted[parts], labels.max() + 1 + parts, labels)
    return torch.from_numpy(np.unique(parted, return_inverse=True)[1])
