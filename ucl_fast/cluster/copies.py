"""Finds copies and near-copies among rows, so that each can count once.

Two rows are copies if they are far nearer than two rows of one class would be by chance. Squared
distances within a class are taken to follow a chi-squared law, fitted to their mean and variance.
In few dimensions distinct rows often lie close, and the law then leaves almost only exact copies.
"""

import numpy as np
import torch
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ucl_fast.ops.inputs import row_blocks
from ucl_fast.ops.neighbours.search import neighbours

_MOST = 0.04  # of a class's mean squared distance: a fifth of the distance
_BY_CHANCE = 0.001  # the share of distinct rows that may count as copies
_PAIRS = 256
_LOOKED_AT = 3  # of each row's nearest; further copies are reached through those


def copy_radius(rows: Tensor, n_rows: int) -> float:
    """The squared distance up to which rows are copies, among `n_rows` like those of this class."""
    if len(rows) < 2:
        return 0.0
    generator = torch.Generator().manual_seed(0)
    first = torch.randint(len(rows), (_PAIRS,), generator=generator)
    second = (first + torch.randint(1, len(rows), (_PAIRS,), generator=generator)) % len(rows)
    squares = (rows[first].double() - rows[second]).square().sum(1)
    if (mean := float(squares.mean())) == 0:
        return 0.0
    freedom = min(rows.shape[1], 2 / max(float((squares / mean).var()), 1e-6))
    return mean * min(_MOST, float(stats.chi2.ppf(_BY_CHANCE / n_rows, freedom)) / freedom)


def originals(rows: Tensor, radius: float, nearest: Tensor | None = None) -> Tensor:
    """For each row on the CPU, the first row that it is a copy of, which may be itself.

    Args:
        nearest: Each row's near rows, if a search has found those already.
    """
    own = torch.arange(len(rows))
    if len(rows) < 2:
        return own
    size = max(-float(rows.min()), float(rows.max())) or 1.0  # so that the squares fit float32
    radius /= size**2
    if nearest is None:
        nearest = neighbours(rows, min(_LOOKED_AT, len(rows) - 1), backend="auto")[0]
    nearest = nearest[:, :_LOOKED_AT]
    gaps = (
        rows[nearest[block]].sub_(rows[block, None]).div_(size) for block in row_blocks(*rows.shape)
    )
    squares = torch.cat([gap.square_().sum(2) for gap in gaps]).masked_fill(
        nearest == own[:, None], torch.inf
    )
    row, place = (squares <= radius).nonzero().T
    if not len(row):
        return own
    ends = row.int().numpy(), nearest[row, place].int().numpy()  # older SciPy wants int32
    links = sparse.coo_array((np.ones(len(row)), ends), (len(rows),) * 2)
    chains = torch.from_numpy(connected_components(links, directed=False)[1])
    # A slowly changing video is one chain, of which every so many frames are kept.
    sizes = chains.bincount()
    linked = own[sizes[chains] > 1]
    for left in linked[chains[linked].argsort(stable=True)].split(sizes[sizes > 1].tolist()):
        while len(left) > 1:
            is_copy = ((rows[left] - rows[left[0]]) / size).square().sum(1) <= radius
            own[left[is_copy]], left = left[0], left[~is_copy]
    return own


def are_copies(rows: Tensor, earlier: Tensor) -> Tensor:
    """Returns whether each new row of a class is a copy of an `earlier` row, or of one before it.

    The earlier rows are not compared with each other, so the cost is linear in their number.
    """
    sample = max(rows, earlier, key=len)
    if len(earlier) and len(sample) < _PAIRS:
        sample = torch.cat([earlier, rows])
    radius = copy_radius(sample, len(earlier) + len(rows))
    is_copy = torch.zeros(len(rows), dtype=torch.bool)
    if len(earlier):
        nearest = neighbours(rows, 1, bank=earlier, backend="auto")[0][:, 0]
        gaps = (rows[block].double() - earlier[nearest[block]] for block in row_blocks(*rows.shape))
        is_copy = torch.cat([gap.square_().sum(1) for gap in gaps]) <= radius
    left = rows[~is_copy] if is_copy.any() else rows
    is_copy[~is_copy] = originals(left, radius) != torch.arange(len(left))
    return is_copy


def usual_radius(rows: Tensor, labels: Tensor, n_rows: int) -> float:
    """The median of these classes' radii, for `n_rows` whose classes are not known."""
    radii = [copy_radius(rows[labels == label], n_rows) for label in labels.unique()[:100]]
    return sorted(radii)[(len(radii) - 1) // 2]
