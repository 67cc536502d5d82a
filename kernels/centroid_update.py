"""Updates the centroids of K-means: it refills empty clusters, and then takes the means.

An empty cluster takes the row that is furthest from its centroid. The programs that move rows
between the sums also record the largest distance in each part of the rows, in `part_maxima`. So a
refill reads those maxima, and then only the rows of one part.

The tuple `fit` holds the rows' squared distances and the centroids' squared lengths.
"""

import triton
import triton.language as tl

from ucl_fast.kernels.cluster_sums import move_row, read_sums
from ucl_fast.kernels.codes import ROWS

MOST_PARTS = tl.constexpr(1024)
_SCAN = tl.constexpr(256)


@triton.jit
def part_size(n_samples: tl.int64) -> tl.tensor:
    """Returns the number of rows in a part: whole scans, and at most MOST_PARTS parts in all."""
    return ((n_samples - 1) // (MOST_PARTS * _SCAN) + 1) * _SCAN


@triton.jit
def movable_distances(
    rows: tl.tensor, live: tl.tensor, label: tl.tensor, fit: tl.tuple, weights: tl.tensor
) -> tl.tensor:
    """Returns the rows' distances, or 0 for one with no weight or that sits on its centroid."""
    distances, norms = fit
    far = tl.load(distances + rows, live, 0)
    is_movable = far > 1e-24 * tl.load(norms + label)
    if weights is not None:
        is_movable &= tl.load(weights + rows, live, 0) > 0
    return tl.where(is_movable, far, 0)


@triton.jit
def _next_empty(members: tl.tensor, first: tl.tensor, n_clusters: tl.int32) -> tl.tensor:
    """Returns the first empty cluster from `first` on, or `n_clusters`."""
    empty = n_clusters
    while (first < n_clusters) & (empty == n_clusters):
        index = first + tl.arange(0, 4 * _SCAN)
        sizes = tl.load(members + index, index < n_clusters, 1, volatile=True)
        empty = tl.min(tl.where(sizes == 0, index, n_clusters))
        first += 4 * _SCAN
    return empty


@triton.jit
def _furthest_row(
    begin: tl.tensor,
    end: tl.tensor,
    labels: tl.tensor,
    members: tl.tensor,
    fit: tl.tuple,
    weights: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the furthest row that is not alone in its cluster, and its distance; 0 if none."""
    row, furthest = begin, tl.zeros((), fit[0].dtype.element_ty)
    for first in range(begin, end, _SCAN):
        rows = first + tl.arange(0, _SCAN)
        label = tl.load(labels + rows, rows < end, 0, volatile=True)
        far = movable_distances(rows, rows < end, label, fit, weights)
        far = tl.where(tl.load(members + label, volatile=True) > 1, far, 0)
        most = tl.max(far)
        row = tl.where(most > furthest, tl.min(tl.where(far == most, rows, end)), row)
        furthest = tl.maximum(furthest, most)
    return row, furthest


@triton.jit
def fill_empty_clusters(
    points: tl.tuple,
    weights: tl.tensor,
    labels: tl.tensor,
    fit: tl.tuple,
    part_maxima: tl.tensor,
    clusters: tl.tuple,
    n_samples: tl.int64,
    n_clusters: tl.int32,
) -> tl.tensor:
    """Gives each empty cluster the furthest row, and returns how many clusters it filled.

    It also clears `part_maxima`. A recorded maximum may be too high, since its row has moved or is
    now alone in its cluster. So a row is taken only once its part has been read again and its
    distance is still the highest.
    """
    start, row_stride, stride, d = points
    sums, members, scales = clusters
    size, parts = part_size(n_samples), tl.arange(0, MOST_PARTS)
    bounds = tl.load(part_maxima + parts, parts * size < n_samples, 0)
    tl.debug_barrier()  # every thread has read the maxima before one clears them
    tl.store(part_maxima + parts, 0, parts * size < n_samples)
    filled = tl.zeros((), tl.int32)
    empty = _next_empty(members, filled, n_clusters)
    while (empty < n_clusters) & (tl.max(bounds) > 0):
        most = tl.max(bounds)
        part = tl.min(tl.where(bounds == most, parts, MOST_PARTS))
        end = tl.minimum(n_samples, (part + 1) * size)
        row, far = _furthest_row(part * size, end, labels, members, fit, weights)
        bounds = tl.where(parts == part, far, bounds)
        if far >= most:
            old = tl.load(labels + row, volatile=True)
            weight = tl.full((), 1, tl.float64) if weights is None else tl.load(weights + row)
            tl.debug_barrier()  # every thread has read what the move changes
            move_row(start + row * row_stride, stride, weight, old, empty, sums, members, scales, d)
            tl.store(labels + row, empty)
            tl.debug_barrier()
            filled += 1
            empty = _next_empty(members, empty + 1, n_clusters)
    return filled


@triton.jit
def move_centroids(
    centroids: tl.tensor,
    norms: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    d: tl.tensor,
    SLICE: tl.constexpr,
    SPHERICAL: tl.constexpr,
) -> tl.tensor:
    """Moves ROWS centroids to their means, or the means' directions. Returns the squared shift."""
    clusters, real = index[:, None], live[:, None]
    if SPHERICAL:
        divisor = tl.zeros((ROWS, 1), tl.float64)
        for feature in range(0, d, SLICE):
            features = feature + tl.arange(0, SLICE)[None, :]
            total = read_sums(sums, scales, clusters, features, real & (features < d), d)
            divisor += tl.sum(total * total, 1)[:, None]
        divisor = tl.sqrt(divisor)
    else:
        divisor = read_sums(sums, scales, clusters, tl.full((1, 1), d, tl.int32), real, d)
    squares = tl.zeros((ROWS, SLICE), tl.float64)
    shifts = squares
    for feature in range(0, d, SLICE):
        features = feature + tl.arange(0, SLICE)[None, :]
        inside = real & (features < d)
        at = centroids + clusters.to(tl.int64) * d + features
        old = tl.load(at, inside, 0)
        mean = read_sums(sums, scales, clusters, features, inside, d) / divisor
        new = tl.where(divisor > 0, mean.to(old.dtype), old)
        tl.debug_barrier()  # the load and the store may give an element to different threads
        tl.store(at, new, inside)
        wide = new.to(tl.float64)
        shifts += (wide - old) * (wide - old)
        squares += wide * wide
    tl.store(norms + index, tl.sum(squares, 1), live)
    return tl.sum(shifts)
