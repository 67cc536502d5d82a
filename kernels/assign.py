"""K-means assignment: distances and argmin in one kernel, with no n x k matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.nearest import nearest, search_arguments, squared_norms


@triton.jit(
    do_not_specialize=["n_samples", "n_clusters", "batch_units", "row_units", "feature_stride"]
)
def assign_kernel(
    points: tl.tensor,
    centroids: tl.tensor,
    norms: tl.tensor,
    labels: tl.tensor,
    distances: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    batch_units: tl.int64,
    row_units: tl.int64,
    feature_stride: tl.int64,
    D: tl.constexpr,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    DOT_ERROR: tl.constexpr,
    POINTS: tl.constexpr,
    CENTROIDS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    if DENSE:
        feature_stride = 1
    tiles = tl.cdiv(n_samples, POINTS)
    problem = (tl.program_id(0) // tiles).to(tl.int64)
    first = (tl.program_id(0) % tiles).to(tl.int64) * POINTS
    rows = first + tl.arange(0, POINTS)
    live = rows < n_samples
    label, distance = nearest(
        points + (problem * batch_units + first * row_units) * UNIT, row_units * UNIT,
        feature_stride, live, centroids + problem * n_clusters * D, norms + problem * n_clusters,
        n_clusters, D, OPERAND, PRECISION, DOT_ERROR, POINTS, CENTROIDS, FEATURES,
    )  # fmt: skip
    tl.store(labels + problem * n_samples + rows, label, live)
    tl.store(distances + problem * n_samples + rows, distance, live)


def assign(points: Tensor, centroids: Tensor, labels: Tensor, distances: Tensor) -> None:
    """Fills the outputs (batch, n), for points (batch, n, d) and centroids (batch, k, d)."""
    batch, n_samples, _ = points.shape
    centroids = centroids.to(torch.promote_types(points.dtype, centroids.dtype)).contiguous()
    strides, constants = search_arguments(points, centroids)
    launch.launch(
        assign_kernel,
        batch * -(-n_samples // constants["POINTS"]),
        points,
        centroids,
        squared_norms(centroids),
        labels,
        distances,
        n_samples,
        centroids.shape[1],
        *strides,
        **constants,
    )
