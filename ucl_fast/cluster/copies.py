"""Finds copies and near-copies among rows, so that each can count once.

Two rows are copies if they are far nearer than two rows of one class would be by chance. Squared
distances within a class are taken to follow a chi-squared law, fitted to their mean and variance.
In few dimensions distinct rows often lie close, and the law then leaves almost only exact copies.
"""

import statistics

import numpy as np
import scipy
import torch
from torch import Tensor

from ucl_fast.ops.inputs import row_blocks
from ucl_fast.ops.neighbours.search import neighbours

# The radius is at most this share of a class's mean squared distance: a fifth of the distance.
_MAX_RADIUS = 0.04
# About this share of distinct rows may be taken for copies.
_FALSE_COPY_RATE = 0.001
_SAMPLED_PAIRS = 256
# Each row is compared with this many of its nearest. Further copies are reached through those.
_NEIGHBOURS_CHECKED = 3


def copy_radius(rows: Tensor, n_rows: int) -> float:
    """Returns the squared distance up to which two rows count as copies.

    Args:
        rows: A sample of one class, which shows how far apart distinct rows lie.
        n_rows: The number of rows that will be compared. More rows give more close pairs by chance,
            and so a smaller radius.
    """
    if len(rows) < 2:
        return 0.0
    generator = torch.Generator().manual_seed(0)
    first = torch.randint(len(rows), (_SAMPLED_PAIRS,), generator=generator)
    second = (first + torch.randint(1, len(rows), (_SAMPLED_PAIRS,), generator=generator)) % len(
        rows
    )
    squares = (rows[first].double() - rows[second]).square().sum(1)
    if (mean := float(squares.mean())) == 0:
        return 0.0
    freedom = min(rows.shape[1], 2 / max(float((squares / mean).var()), 1e-6))
    quantile = 2 * float(scipy.special.gammaincinv(freedom / 2, _FALSE_COPY_RATE / n_rows))
    return mean * min(_MAX_RADIUS, quantile / freedom)


def find_originals(rows: Tensor, radius: float, nearest: Tensor | None = None) -> Tensor:
    """Returns, for each row, the first row that it is a copy of, or its own index.

    Args:
        rows: The rows (n, d), on the CPU.
        radius: The squared distance up to which rows are copies.
        nearest: Each row's nearest neighbours, if a search has found those already.
    """
    original = torch.arange(len(rows))
    if len(rows) < 2:
        return original
    # Differences are divided by the largest value, so that their squares fit float32.
    scale = max(-float(rows.min()), float(rows.max())) or 1.0
    radius /= scale**2
    if nearest is None:
        nearest = neighbours(rows, min(_NEIGHBOURS_CHECKED, len(rows) - 1), backend="auto")[0]
    nearest = nearest[:, :_NEIGHBOURS_CHECKED]
    gaps = (
        rows[nearest[block]].sub_(rows[block, None]).div_(scale)
        for block in row_blocks(*rows.shape)
    )
    squares = torch.cat([gap.square_().sum(2) for gap in gaps])
    squares = squares.masked_fill(nearest == original[:, None], torch.inf)
    row, place = (squares <= radius).nonzero().T
    if not len(row):
        return original
    # Older versions of SciPy need int32 indices.
    ends = row.int().numpy(), nearest[row, place].int().numpy()
    links = scipy.sparse.coo_array((np.ones(len(row)), ends), (len(rows),) * 2)
    chains = torch.from_numpy(scipy.sparse.csgraph.connected_components(links, directed=False)[1])
    # A chain of copies may be long, as the frames of a slowly changing video are. So only rows
    # within the radius of its first row are copies of that row, and the rest start anew.
    sizes = chains.bincount()
    linked = original[sizes[chains] > 1]
    by_chain = linked[chains[linked].argsort(stable=True)]
    for remaining in by_chain.split(sizes[sizes > 1].tolist()):
        while len(remaining) > 1:
            is_copy = ((rows[remaining] - rows[remaining[0]]) / scale).square().sum(1) <= radius
            original[remaining[is_copy]] = remaining[0]
            remaining = remaining[~is_copy]
    return original


def are_copies(rows: Tensor, earlier: Tensor) -> Tensor:
    """Returns whether each new row of a class is a copy of an `earlier` row, or of one before it.

    The earlier rows are not compared with each other, so the cost is linear in their number.
    """
    sample = max(rows, earlier, key=len)
    if len(earlier) and len(sample) < _SAMPLED_PAIRS:
        sample = torch.cat([earlier, rows])
    radius = copy_radius(sample, len(earlier) + len(rows))
    is_copy = torch.zeros(len(rows), dtype=torch.bool)
    if len(earlier):
        nearest = neighbours(rows, 1, bank=earlier, backend="auto")[0][:, 0]
        gaps = (rows[block].double() - earlier[nearest[block]] for block in row_blocks(*rows.shape))
        is_copy = torch.cat([gap.square_().sum(1) for gap in gaps]) <= radius
    remaining = rows[~is_copy] if is_copy.any() else rows
    is_copy[~is_copy] = find_originals(remaining, radius) != torch.arange(len(remaining))
    return is_copy


def median_copy_radius(rows: Tensor, labels: Tensor, n_rows: int) -> float:
    """Returns the median copy radius of up to 100 classes, for `n_rows` rows of unknown class."""
    radii = [copy_radius(rows[labels == label], n_rows) for label in labels.unique()[:100]]
    return statistics.median_low(radii)
