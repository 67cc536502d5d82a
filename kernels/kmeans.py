"""Lloyd's algorithm for all restarts of all problems at once, in two launches an iteration.

Each run keeps its state on the device, and its programs return at once when it is done. The host
looks at the states only now and then.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.centres import fill_empty_clusters, move_centroids
from ucl_fast.kernels.cluster_sums import fixed_point_scales, move_rows
from ucl_fast.kernels.nearest import nearest, search_arguments, squared_norms

RUNNING, LAST_ASSIGNMENT, DONE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
ITERATIONS_PER_LOOK = 16
_SIZES = ["n_samples", "n_clusters", "n_runs", "batch_units", "row_units", "feature_stride"]


@triton.jit(do_not_specialize=_SIZES)
def lloyd_assign_kernel(
    points: tl.tensor,
    weights: tl.tensor,
    centroids: tl.tensor,
    norms: tl.tensor,
    labels: tl.tensor,
    distances: tl.tensor,
    sums: tl.tensor,
    members: tl.tensor,
    scales: tl.tensor,
    states: tl.tensor,
    changed: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    n_runs: tl.int32,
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
    run = (tl.program_id(0) // tiles).to(tl.int64)
    if tl.load(states + run) == DONE:
        return
    problem = run // n_runs
    first = (tl.program_id(0) % tiles).to(tl.int64) * POINTS
    lanes = tl.arange(0, POINTS).to(tl.int64)
    live = first + lanes < n_samples
    points += (problem * batch_units + first * row_units) * UNIT
    cluster = run * n_clusters
    label, distance = nearest(
        points, row_units * UNIT, feature_stride, live, centroids + cluster * D, norms + cluster,
        n_clusters, D, OPERAND, PRECISION, DOT_ERROR, POINTS, CENTROIDS, FEATURES,
    )  # fmt: skip
    at = run * n_samples + first + lanes
    tl.store(distances + at, distance, live)
    old = tl.load(labels + at, live, 0)
    moved = live & (label != old)
    if tl.max(moved.to(tl.int32)) > 0:
        move_rows(
            points + lanes * row_units * UNIT, feature_stride,
            tl.load(weights + problem * n_samples + first + lanes, moved, 0), old, label, moved,
            sums + cluster * (2 * D + 2), members + cluster, scales + problem * (D + 2), D,
        )  # fmt: skip
        tl.debug_barrier()  # the compiler may load the old labels once for each layout
        tl.store(labels + at, label, moved)
        tl.store(changed + run, 1)


@triton.jit(do_not_specialize=[*_SIZES, "max_iter"])
def lloyd_update_kernel(
    points: tl.tensor,
    weights: tl.tensor,
    centroids: tl.tensor,
    norms: tl.tensor,
    labels: tl.tensor,
    distances: tl.tensor,
    sums: tl.tensor,
    members: tl.tensor,
    scales: tl.tensor,
    states: tl.tensor,
    changed: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    n_runs: tl.int32,
    batch_units: tl.int64,
    row_units: tl.int64,
    feature_stride: tl.int64,
    n_iter: tl.tensor,
    tolerances: tl.tensor,
    max_iter: tl.int64,
    D: tl.constexpr,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    SPHERICAL: tl.constexpr,
) -> None:
    if DENSE:
        feature_stride = 1
    run = tl.program_id(0).to(tl.int64)
    state = tl.load(states + run)
    moved = tl.load(changed + run)
    iteration = tl.load(n_iter + run) + 1
    tl.debug_barrier()  # every thread has read these before one writes them
    if state != RUNNING:
        tl.store(states + run, DONE)
        return
    problem = run // n_runs
    cluster = run * n_clusters
    sums += cluster * (2 * D + 2)
    scales += problem * (D + 2)
    filled = fill_empty_clusters(
        points + problem * batch_units * UNIT, row_units * UNIT, feature_stride,
        weights + problem * n_samples, labels + run * n_samples, distances + run * n_samples,
        norms + cluster, sums, members + cluster, scales, n_samples, n_clusters, D,
    )  # fmt: skip
    tl.store(n_iter + run, iteration)
    tl.store(changed + run, 0)
    if moved + filled == 0:
        tl.store(states + run, DONE)
        return
    shift = move_centroids(
        centroids + cluster * D, norms + cluster, sums, scales, n_clusters, D, SPHERICAL
    )
    if (iteration >= max_iter) | ((shift <= tl.load(tolerances + problem)) & (filled == 0)):
        tl.store(states + run, LAST_ASSIGNMENT)


def lloyd(
    points: Tensor,
    weights: Tensor | None,
    starts: Tensor,
    max_iter: tl.int64,
    tolerances: Tensor,
    spherical: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Centroids, labels, inertia and iterations, each with the axes (batch, n_runs) of `starts`."""
    batch, n_runs, n_clusters, n_features = starts.shape
    n_samples, runs = points.shape[1], (batch, n_runs)
    if weights is None:
        weights = points.new_ones(batch, n_samples, dtype=torch.float64)
    centroids = starts.clone(memory_format=torch.contiguous_format)
    labels = points.new_full((*runs, n_samples), -1, dtype=torch.int32)
    distances = centroids.new_empty(labels.shape)
    sums = points.new_zeros(*runs, n_clusters, n_features + 1, 2, dtype=torch.int64)
    members = labels.new_zeros(*runs, n_clusters)
    states, changed, n_iter = (labels.new_zeros(runs) for _ in range(3))
    strides, constants = search_arguments(points, centroids)
    shared = (
        points, weights, centroids, squared_norms(centroids), labels, distances, sums, members,
        fixed_point_scales(points, weights), states, changed, n_samples, n_clusters, n_runs,
        *strides,
    )  # fmt: skip
    tiles = -(-n_samples // constants["POINTS"])
    for iteration in range(1, max_iter + 2):
        launch.launch(lloyd_assign_kernel, batch * n_runs * tiles, *shared, **constants)
        launch.launch(
            lloyd_update_kernel, batch * n_runs, *shared, n_iter, tolerances, max_iter,
            D=n_features, UNIT=constants["UNIT"], DENSE=constants["DENSE"], SPHERICAL=spherical,
            num_warps=8,
        )  # fmt: skip
        if iteration % ITERATIONS_PER_LOOK == 0 and bool((states == DONE.value).all()):
            break
    return centroids, labels, (distances * weights[:, None]).sum(2), n_iter
