"""The nearest centroid of a tile of points: what `assign` and the Lloyd step share.

A matrix product ranks the centroids by |c|^2 - 2 x.c, and the winner's distance is then computed
from differences. If the runner-up, less the product's error bound, could be nearer by more than the
tolerance, that row is searched again from differences in float64.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.softmax import INF
from ucl_fast.kernels.tiles import assign_tile

_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
# Features read at once outside the product, where a thread holds them as float32 or float64.
SLICE = tl.constexpr(16)


def search_arguments(points: Tensor, centroids: Tensor) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The strides and constants that a kernel needs to call `nearest` on (batch, n, d) points."""
    n_features, card = points.shape[2], launch.capability(points.device)
    operand = centroids.dtype
    if operand == torch.bfloat16 and (card < 80 or launch.interpreting()):
        operand = torch.float32  # neither has bfloat16 arithmetic
    tile = assign_tile(n_features, operand.itemsize, card)
    batch_stride = points.stride(0) if len(points) > 1 else 0
    unit = launch.alignment(batch_stride, points.stride(1))
    # A tensor core truncates once for each 8 products; a chain of FMAs rounds once for each.
    roundings = n_features / 8 + 16 if card >= 80 else n_features / 2 + 16
    return (batch_stride // unit, points.stride(1) // unit, points.stride(2)), {
        "D": n_features,
        "UNIT": unit,
        "DENSE": points.stride(2) == 1,
        "OPERAND": _TYPES[operand],
        # The default for float32 is plain TF32, which picks wrong neighbours.
        "PRECISION": "tf32x3" if operand == torch.float32 and card >= 80 else "ieee",
        "DOT_ERROR": roundings * 2.0**-23,
        "POINTS": tile.points,
        "CENTROIDS": tile.centroids,
        "FEATURES": tile.features,
        "num_warps": tile.num_warps,
        "num_stages": tile.num_stages,
    }


@triton.jit
def load_rows(
    starts: tl.tensor,
    live: tl.tensor,
    stride: tl.int64,
    first: tl.int32,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """WIDTH features from `first` on of the rows at `starts`, with zeros outside."""
    features = first + tl.arange(0, WIDTH)
    inside = live[:, None] & (features < D)[None, :]
    values = tl.load(starts[:, None] + features[None, :].to(tl.int64) * stride, inside, 0)
    if values.dtype != TYPE and values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values.to(TYPE)


@triton.jit
def _rank(
    starts: tl.tensor,
    live: tl.tensor,
    stride: tl.int64,
    centroids: tl.tensor,
    norms: tl.tensor,
    n_clusters: tl.int32,
    D: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    POINTS: tl.constexpr,
    CENTROIDS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The winner, and the runner-up's score. That is NaN if a centroid's norm is not finite."""
    best = tl.full((POINTS,), INF, tl.float32)
    second = tl.full((POINTS,), INF, tl.float32)
    label = tl.zeros((POINTS,), tl.int32)
    poison = tl.zeros((CENTROIDS,), tl.float32)
    lanes = tl.arange(0, CENTROIDS)
    if D <= FEATURES:
        x = load_rows(starts, live, stride, 0, D, FEATURES, OPERAND)
    for first in range(0, n_clusters, CENTROIDS):
        real = first + lanes < n_clusters
        theirs = centroids + (first + lanes).to(tl.int64) * D
        if D <= FEATURES:
            c = load_rows(theirs, real, 1, 0, D, FEATURES, OPERAND)
            dots = tl.dot(x, tl.trans(c), input_precision=PRECISION)
        else:
            dots = tl.zeros((POINTS, CENTROIDS), tl.float32)
            for feature in range(0, D, FEATURES):
                part = load_rows(starts, live, stride, feature, D, FEATURES, OPERAND)
                c = load_rows(theirs, real, 1, feature, D, FEATURES, OPERAND)
                dots = tl.dot(part, tl.trans(c), dots, input_precision=PRECISION)
        squares = tl.load(norms + first + lanes, real, INF)
        poison += tl.where(real, squares, 0) * 0
        scores = squares[None, :] - 2 * dots
        least = tl.min(scores, 1)
        lane = tl.min(tl.where(scores == least[:, None], lanes[None, :], CENTROIDS), 1)
        next_least = tl.min(tl.where(lanes[None, :] == lane[:, None], INF, scores), 1)
        second = tl.minimum(tl.minimum(second, next_least), tl.maximum(best, least))
        label = tl.where(least < best, first + lane, label)
        best = tl.minimum(best, least)
    return label, second + tl.sum(poison)


@triton.jit
def _search_exactly(
    start: tl.tensor, stride: tl.int64, centroids: tl.tensor, n_clusters: tl.int32, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One row's nearest centroid, from differences in float64."""
    least = tl.full((), INF, tl.float64)
    poison = tl.zeros((), tl.float64)
    label = tl.zeros((), tl.int32)
    one = tl.zeros((1,), tl.int32)
    for first in range(0, n_clusters, 32):
        index = first + tl.arange(0, 32)
        real = index < n_clusters
        squares = tl.zeros((32, 32), tl.float64)
        for feature in range(0, D, 32):
            x = load_rows(start + one, one == 0, stride, feature, D, 32, tl.float64)
            c = load_rows(centroids + index.to(tl.int64) * D, real, 1, feature, D, 32, tl.float64)
            squares += (x - c) * (x - c)
        distances = tl.sum(squares, 1)
        poison += tl.sum(tl.where(real, distances, 0) * 0)
        distances = tl.where(real & (distances == distances), distances, INF)
        tile_least = tl.min(distances)
        nearest = tl.min(tl.where(distances == tile_least, index, n_clusters))
        label = tl.where(tile_least < least, nearest, label)
        least = tl.minimum(least, tile_least)
    return label, tl.where(poison == 0, least, float("nan"))


@triton.jit
def nearest(
    points: tl.tensor,
    row_stride: tl.int64,
    stride: tl.int64,
    live: tl.tensor,
    centroids: tl.tensor,
    norms: tl.tensor,
    n_clusters: tl.int32,
    D: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    DOT_ERROR: tl.constexpr,
    POINTS: tl.constexpr,
    CENTROIDS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Labels and squared distances of the POINTS rows that start at `points`."""
    lanes = tl.arange(0, POINTS)
    if tl.float64 == OPERAND:
        label = tl.zeros((POINTS,), tl.int32)
        distance = tl.zeros((POINTS,), tl.float64)
        doubtful = live
    else:
        starts = points + lanes.to(tl.int64) * row_stride
        label, second = _rank(
            starts, live, stride, centroids, norms, n_clusters,
            D, OPERAND, PRECISION, POINTS, CENTROIDS, FEATURES,
        )  # fmt: skip
        winners = centroids + label.to(tl.int64) * D
        differences = tl.zeros((POINTS, SLICE), tl.float32)
        squares = tl.zeros((POINTS, SLICE), tl.float32)
        for feature in range(0, D, SLICE):
            x = load_rows(starts, live, stride, feature, D, SLICE, tl.float32)
            c = load_rows(winners, live, 1, feature, D, SLICE, tl.float32)
            differences += (x - c) * (x - c)
            squares += x * x
        distance = tl.sum(differences, 1)
        square = tl.sum(squares, 1)
        # A centroid that is nearer than the winner is no longer than `reach`.
        length = tl.sqrt(square)
        reach = length + tl.sqrt(distance)
        error = 2 * DOT_ERROR * length * reach + 1e-35
        error += (D / SLICE + 16) * 2.0**-24 * (square + reach * reach)
        sure = (square + second - error >= distance * (1 - 5e-5)) & (error < INF)
        doubtful = live & ~sure & (square == square)

    lane = tl.min(tl.where(doubtful, lanes, POINTS))
    while lane < POINTS:
        start = points + lane.to(tl.int64) * row_stride
        exact_label, exact = _search_exactly(start, stride, centroids, n_clusters, D)
        label = tl.where(lanes == lane, exact_label, label)
        distance = tl.where(lanes == lane, exact.to(distance.dtype), distance)
        lane = tl.min(tl.where(doubtful & (lanes > lane), lanes, POINTS))
    return label, distance


@triton.jit(do_not_specialize=["n_rows"])
def norms_kernel(centroids: tl.tensor, norms: tl.tensor, n_rows: tl.int64, D: tl.constexpr) -> None:
    rows = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    squares = tl.zeros((16, 64), tl.float32)
    for feature in range(0, D, 64):
        c = load_rows(centroids + rows * D, rows < n_rows, 1, feature, D, 64, tl.float32)
        squares += c * c
    tl.store(norms + rows, tl.sum(squares, 1), rows < n_rows)


def squared_norms(centroids: Tensor) -> Tensor:
    """Of contiguous centroids (..., d), in float32."""
    norms = centroids.new_empty(centroids.shape[:-1], dtype=torch.float32)
    count = norms.numel()
    launch.launch(norms_kernel, -(-count // 16), centroids, norms, count, D=centroids.shape[-1])
    return norms
