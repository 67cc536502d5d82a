"""Finds many centroids quickly, by splitting the rows into regions and clustering each on its own.

With about sqrt(k) regions, a row meets 2 sqrt(k) centroids in an iteration, and not all k. The
price is that no cluster can reach across a region's border.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ucl_fast.ops.assign import assign
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import widest_float
from ucl_fast.ops.inputs import Array, as_rows, check_finite, like, unit_rows
from ucl_fast.ops.kmeans.arguments import KMeansResult, as_weights, check_options
from ucl_fast.ops.kmeans.dense import fit_kmeans

# A fit takes rows, their weights or None, and the number of clusters.
Fit: TypeAlias = Callable[[Tensor, Tensor | None, int], KMeansResult]

_SAMPLE_PER_REGION = 100  # This many rows place a region's centre well enough.


def fit_hierarchically(
    points: Array,
    n_clusters: int,
    init: str | Array,
    n_init: int,
    max_iter: int,
    tol: float,
    seed: int | None,
    sample_weight: Array | None,
    metric: str,
    backend: Any,
) -> tuple[KMeansResult, int]:
    """Takes and returns what `fit_kmeans` does. The iterations are the most that a region took."""
    if not isinstance(init, str):
        raise ValueError("init is an array; expected 'k-means++' or 'random' with hierarchical")
    x = as_rows(points, "points")
    k, n_init, max_iter, tol, seed = check_options(n_clusters, n_init, max_iter, tol, seed, metric)
    weights = None if (batch := as_weights(sample_weight, x)) is None else batch[0]

    def fit(rows: Tensor, mass: Tensor | None, count: int) -> KMeansResult:
        return fit_kmeans(rows, count, init, n_init, max_iter, tol, seed, mass, metric, backend)[0]

    if k > (len(x) if weights is None else weights.count_nonzero()):  # No split can fill them.
        options = init, n_init, max_iter, tol, seed, sample_weight, metric, backend
        return fit_kmeans(points, k, *options)
    check_finite(x, "points")
    x = unit_rows(x) if metric == "cosine" else x
    rows, mass = (x, None) if weights is None else (x[weights > 0], weights[weights > 0])
    fits = [part for _, part in fit_regions(rows, mass, k, fit, seed, backend)]
    centroids = torch.cat([part.centroids for part in fits])
    labels, distances = assign(x, centroids, backend=backend)
    costs = distances.to(widest_float(x)) * (1 if weights is None else weights)
    result = KMeansResult(
        labels=like(labels, points),
        centroids=like(centroids, points),
        # A running sum has one order, where the bits of `sum` depend on the threads.
        inertia=like(costs.cpu().cumsum(0)[-1:].to(x.device), points)[0],
        n_iter=like(torch.stack([part.n_iter for part in fits]).amax(0, keepdim=True), points)[0],
    )
    return result, len(labels.unique())


def fit_regions(
    rows: Tensor,
    weights: Tensor | None,
    n_clusters: int,
    fit: Fit,
    seed: int | None,
    backend: Backend | None,
) -> Iterator[tuple[Tensor, KMeansResult]]:
    """Yields the indices of each region's rows, and their fit. The clusters add up to `n_clusters`.

    Args:
        rows: The rows (n, d), which must be finite and at least `n_clusters`.
        weights: A weight above 0 for each row, or None.
        n_clusters: The number of clusters in all.
        fit: Runs K-means on some rows.
        seed: Fixes the sample that places the regions. None draws a fresh one.
        backend: The backend that assigns the rows to regions.
    """

    def fit_part(part: Tensor, count: int) -> KMeansResult:
        own_weights = None if weights is None else weights[part]
        return fit(rows.index_select(0, part), own_weights, count)

    generator, n_regions = torch.Generator(), math.isqrt(n_clusters)
    generator.manual_seed(generator.seed() if seed is None else seed % 2**64)
    order = torch.randperm(len(rows), generator=generator, device="cpu")
    sample = order[: _SAMPLE_PER_REGION * n_regions].to(rows.device)
    regions, distances = assign(rows, fit_part(sample, n_regions).centroids, backend=backend)
    regions, costs = regions.cpu(), distances.cpu().double()
    costs = costs if weights is None else costs * weights.cpu()
    sizes = regions.bincount()
    counts = _share_out(n_clusters, sizes, regions.bincount(costs))
    members = regions.argsort(stable=True).to(rows.device).split(sizes.tolist())
    for part, count in zip(members, counts.tolist(), strict=True):
        if count:
            yield part, fit_part(part, count)


def _share_out(n_clusters: int, sizes: Tensor, inertias: Tensor) -> Tensor:
    """Returns each region's number of clusters: by its inertia, from 1 to its number of rows."""
    region = torch.repeat_interleave(sizes)
    before = torch.arange(len(region), device="cpu") - (sizes.cumsum(0) - sizes)[region]
    # A region has one claim for each of its rows, which falls as it gains clusters.
    claims = torch.where(before == 0, torch.inf, inertias.nan_to_num()[region] / (before + 0.5))
    granted = claims.argsort(descending=True, stable=True)[:n_clusters]
    return region[granted].bincount(minlength=len(sizes))
