"""Implements Lloyd's algorithm in torch, as the reference that the C++ and Triton loops follow."""

import torch
from torch import Tensor

from ucl_fast.ops.assign import assign_torch
from ucl_fast.ops.devices import widest_float
from ucl_fast.ops.inputs import row_blocks


def mean_variance(points: Tensor) -> Tensor:
    """Returns the mean variance of the features of each problem in `points` (batch, n, d)."""
    batch, n, d = points.shape
    origin = points[:, :1].to(widest_float(points))
    sums, squares = origin.new_zeros(batch, d), origin.new_zeros(batch)
    for rows in row_blocks(n, batch * d // 8):
        x = points[:, rows] - origin
        sums += x.sum(1)
        squares += x.square().sum((1, 2))
    return (squares / n - (sums / n).square().sum(1)) / d


def lloyd_torch(
    points: Tensor, weights: Tensor, start: Tensor, max_iter: int, tolerance: float, spherical: bool
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Runs from `start` on one problem, and returns centroids, labels, inertia and iterations."""
    centroids, old_labels, n_iter = start, None, 0
    while n_iter < max_iter:
        n_iter += 1
        labels, distances = assign_torch(points, centroids)
        squares = centroids.to(distances.dtype).square().sum(1)
        repaired = fill_empty_clusters(labels, distances, weights, squares)
        if old_labels is not None and not repaired and torch.equal(labels, old_labels):
            break
        moved = _means(points, weights, labels, centroids, spherical)
        shift = float((moved.to(weights.dtype) - centroids).square().sum())
        centroids, old_labels = moved, labels
        if shift <= tolerance and not repaired:
            break
    labels, distances = assign_torch(points, centroids)
    return centroids, labels, (weights * distances).sum(), n_iter


def fill_empty_clusters(
    labels: Tensor, distances: Tensor, weights: Tensor, squares: Tensor
) -> bool:
    """Gives each empty cluster the row furthest from its centroid, and returns whether any moved.

    It changes `labels` in place. It never takes a cluster's last row, nor one that sits on its
    centroid but for rounding. `squares` are the centroids' squared lengths.
    """
    members = torch.bincount(labels[weights > 0], minlength=len(squares))
    repaired = False
    floors = 1e-24 * squares[labels]
    for empty in (members == 0).nonzero()[:, 0].tolist():
        movable = (weights > 0) & (distances > floors) & (members[labels] > 1)
        if not movable.any():
            break
        row = (distances * movable).argmax()
        members[labels[row]] -= 1
        labels[row], members[empty], repaired = empty, 1, True
    return repaired


def _means(
    points: Tensor, weights: Tensor, labels: Tensor, centroids: Tensor, spherical: bool
) -> Tensor:
    """Returns each cluster's weighted mean or its direction, or the old centroid if it has none."""
    sums = weights.new_zeros(centroids.shape)
    for rows in row_blocks(*points.shape):
        sums.index_add_(0, labels[rows], points[rows] * weights[rows, None])
    totals = weights.new_zeros(len(centroids)).index_add_(0, labels, weights)
    divisor = (sums.norm(dim=1) if spherical else totals)[:, None]
    return torch.where(divisor > 0, sums / divisor, centroids).to(centroids.dtype)
