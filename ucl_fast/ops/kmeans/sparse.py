"""Runs K-means on a SciPy sparse matrix, with the same draws and steps as on dense rows."""

from typing import Any

import numpy as np
import torch

from ucl_fast.ops.inputs import Array
from ucl_fast.ops.kmeans.arguments import (
    KMeansResult,
    as_weights,
    check_options,
    given_centroids,
    unknown_init,
)
from ucl_fast.ops.kmeans.lloyd import fill_empty_clusters
from ucl_fast.ops.kmeans.seeding import random_rows, seeding_draws
from ucl_fast.ops.kmeans.sparse_distances import Centroids, SparseRows, unit_centroids


def fit_sparse_kmeans(
    points: Any,
    n_clusters: int,
    init: str | Array,
    n_init: int,
    max_iter: int,
    tol: float,
    seed: int | None,
    sample_weight: Array | None,
    metric: str,
    seeding_effort: int = 1,
) -> tuple[KMeansResult, int]:
    """Does what `fit_kmeans` does, for one sparse matrix of at least `n_clusters` rows."""
    k, n_init, max_iter, tol, seed = check_options(n_clusters, n_init, max_iter, tol, seed, metric)
    n, d = points.shape
    spherical, rng = metric == "cosine", np.random.default_rng(seed)
    mass = as_weights(sample_weight, torch.empty(n, 0))
    weights = np.ones(n) if mass is None else mass[0].numpy()
    x = SparseRows(points, "X", unit=spherical)
    init_centroids = None
    if not isinstance(init, str):
        dtype = torch.float64 if x.dtype is np.float64 else torch.float32
        init_centroids = given_centroids(init, (1, k, d), dtype, n_init)[0].numpy(force=True)
        init_centroids = unit_centroids(init_centroids) if spherical else init_centroids
        starts = iter([x.narrow_centroids(init_centroids, "init")])
    elif init == "k-means++":
        draws = seeding_draws(rng, n_init, k, seeding_effort)
        starts = (x.as_centroids(_kmeans_plusplus(x, weights, run)) for run in draws)
    elif init == "random":
        starts = map(x.as_centroids, random_rows(rng, weights[None], n_init, k)[0].numpy())
    else:
        raise unknown_init(init)
    tolerance = tol and tol * _mean_variance(x)
    runs = (_lloyd(x, weights, start, max_iter, tolerance, spherical) for start in starts)
    best, labels, inertia, n_iter = min(runs, key=lambda run: run[2])
    centroids = x.widen_centroids(best)
    # Only a given centroid that never moved can be nonzero in the unused columns.
    if init_centroids is not None:
        unmoved = best.table[-1] != 0
        centroids[unmoved] = init_centroids[unmoved]
    result = KMeansResult(labels=labels, centroids=centroids, inertia=inertia, n_iter=n_iter)
    return result, len(np.unique(labels))


def _mean_variance(x: SparseRows) -> float:
    """Returns the mean variance of the features, unused columns included."""
    (n, d), columns, values = x.shape, x.matrix.indices, x.matrix.data
    means, mean_square = np.ones(n) @ x.matrix / n, x.squares.mean()
    if (variance := mean_square - np.square(means).sum()) > 1e-4 * mean_square:
        return float(variance) / d
    # The rows lie far from the origin, and that difference cancelled.
    zeros = n - np.bincount(columns, minlength=x.width)
    return float(np.square(values - means[columns]).sum() + (zeros * means**2).sum()) / n / d


def _kmeans_plusplus(x: SparseRows, weights: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Returns the rows that greedy k-means++ picks, from `draws` (n_clusters, trials)."""
    chosen: list[int] = []
    closest = np.full(len(weights), np.inf)
    for uniform in draws:
        running = np.cumsum(weights * closest if chosen else weights)
        # The first centre has one trial. Once every row sits on a centre, row 0 is drawn.
        targets = np.minimum(uniform * running[-1], np.nextafter(running[-1], -1))
        rows = running.searchsorted(targets if chosen else targets[:1], side="right")
        costs = x.squared_distances(x.as_centroids(rows))
        np.minimum(costs, closest[:, None], out=costs)
        best = np.einsum("n,nt->t", weights, costs).argmin()
        closest = costs[:, best].copy()
        chosen.append(rows[best])
    return np.array(chosen)


def _lloyd(
    x: SparseRows,
    weights: np.ndarray,
    centroids: Centroids,
    max_iter: int,
    tolerance: float,
    spherical: bool,
) -> tuple[Centroids, np.ndarray, float, int]:
    """Does what `lloyd_torch` does, on sparse rows. It moves `centroids` in place."""
    k, n_iter, before = len(centroids.squares), 0, None
    labels, distances = x.nearest(centroids)
    while n_iter < max_iter:
        n_iter += 1
        repaired = not np.bincount(labels, weights, k).all() and fill_empty_clusters(
            *map(torch.from_numpy, (labels, distances, weights, centroids.squares))
        )
        if before is not None and np.array_equal(labels, before) and not repaired:
            break
        shift, before = x.move_to_means(centroids, labels, weights, spherical), labels
        labels, distances = x.nearest(centroids)
        if shift <= tolerance and not repaired:
            break
    return centroids, labels, float((weights * distances).sum()), n_iter
