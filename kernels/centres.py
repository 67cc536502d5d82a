"""The centre update: repair empty clusters, then take the means."""

import triton
import triton.language as tl

from ucl_fast.kernels.cluster_sums import move_row, read_sums
from ucl_fast.kernels.codes import ROWS

_SCAN = tl.constexpr(1024)


@triton.jit
def _first_empty(members: tl.tensor, n_clusters: tl.int32) -> tl.tensor:
    empty = n_clusters
    for first in range(0, n_clusters, _SCAN):
        index = first + tl.arange(0, _SCAN)
        sizes = tl.load(members + index, index < n_clusters, 1, volatile=True)
        empty = tl.minimum(empty, tl.min(tl.where(sizes == 0, index, n_clusters)))
    return empty


@triton.jit
def _furthest_row(
    labels: tl.tensor,
    distances: tl.tensor,
    weights: tl.tensor,
    members: tl.tensor,
    norms: tl.tensor,
    n_samples: tl.int64,
) -> tl.tensor:
    """Or -1. Never a cluster's last row, nor one that sits on its centroid but for rounding."""
    row = tl.full((), -1, tl.int64)
    furthest = tl.zeros((), distances.dtype.element_ty)
    for first in range(0, n_samples, _SCAN):
        rows = first + tl.arange(0, _SCAN).to(tl.int64)
        live = rows < n_samples
        label = tl.load(labels + rows, live, 0, volatile=True)
        far = tl.load(distances + rows, live, 0)
        movable = tl.load(members + label, volatile=True) > 1
        if weights is not None:
            movable &= tl.load(weights + rows, live, 0) > 0
        far = tl.where(movable & (far > 1e-24 * tl.load(norms + label)), far, 0)
        most = tl.max(far)
        row = tl.where(most > furthest, tl.min(tl.where(far == most, rows, n_samples)), row)
        furthest = tl.maximum(furthest, most)
    return row


@triton.jit
def fill_empty_clusters(
    points: tl.tensor,
    row_stride: tl.int64,
    stride: tl.int64,
    weights: tl.tensor,
    labels: tl.tensor,
    distances: tl.tensor,
    norms: tl.tensor,
    sums: tl.tensor,
    members: tl.tensor,
    scales: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    D: tl.constexpr,
) -> tl.tensor:
    """Gives each empty cluster the furthest row. Returns how many it filled."""
    filled = tl.zeros((), tl.int32)
    empty = _first_empty(members, n_clusters)
    while empty < n_clusters:
        row = _furthest_row(labels, distances, weights, members, norms, n_samples)
        if row < 0:
            empty = n_clusters
        else:
            old = tl.load(labels + row, volatile=True)
            weight = tl.full((), 1, tl.float64) if weights is None else tl.load(weights + row)
            tl.debug_barrier()  # every thread has read what the move changes
            move_row(
                points + row * row_stride, stride, weight, old, empty, sums, members, scales, D
            )
            tl.store(labels + row, empty)
            tl.debug_barrier()
            filled += 1
            empty = _first_empty(members, n_clusters)
    return filled


@triton.jit
def move_centroids(
    centroids: tl.tensor,
    norms: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    D: tl.constexpr,
    SLICE: tl.constexpr,
    SPHERICAL: tl.constexpr,
) -> tl.tensor:
    """Moves ROWS centroids to their means, or the means' directions. Returns the squared shift."""
    clusters, real = index[:, None], live[:, None]
    if SPHERICAL:
        divisor = tl.zeros((ROWS, 1), tl.float64)
        for feature in range(0, D, SLICE):
            features = feature + tl.arange(0, SLICE)[None, :]
            total = read_sums(sums, scales, clusters, features, real & (features < D), D)
            divisor += tl.sum(total * total, 1)[:, None]
        divisor = tl.sqrt(divisor)
    else:
        divisor = read_sums(sums, scales, clusters, tl.full((1, 1), D, tl.int32), real, D)
    squares = tl.zeros((ROWS, SLICE), tl.float64)
    shifts = squares
    for feature in range(0, D, SLICE):
        features = feature + tl.arange(0, SLICE)[None, :]
        inside = real & (features < D)
        at = centroids + clusters.to(tl.int64) * D + features
        old = tl.load(at, inside, 0)
        mean = read_sums(sums, scales, clusters, features, inside, D) / divisor
        new = tl.where(divisor > 0, mean.to(old.dtype), old)
        tl.debug_barrier()  # the load and the store may give an element to different threads
        tl.store(at, new, inside)
        wide = new.to(tl.float64)
        shifts += (wide - old) * (wide - old)
        squares += wide * wide
    tl.store(norms + index, tl.sum(squares, 1), live)
    return tl.sum(shifts)
