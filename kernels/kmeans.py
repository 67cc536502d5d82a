"""Runs Lloyd's algorithm for all restarts of all problems at once.

An iteration is four launches: assign the points, move those that changed cluster between the sums,
decide whether the run goes on, and take the means. Each run keeps its state on the device, and its
programs return at once when it is done. The host looks at the states only now and then.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.assign import assign_arguments, assign_kernel
from ucl_fast.kernels.centroid_update import (
    fill_empty_clusters,
    movable_distances,
    move_centroids,
    part_size,
)
from ucl_fast.kernels.cluster_sums import fixed_point_scales, move_row
from ucl_fast.kernels.codes import ROWS, encode_matrices, encode_rows, frame_of, pitch
from ucl_fast.kernels.tiles import slice_width

ITERATIONS_PER_LOOK = 16  # between two reads of `done` by the host, each of which waits for the GPU
# The columns of a run's state.
_CHANGED, _REPAIRED, _ITERATIONS, _FIELDS = map(tl.constexpr, range(4))
_MOVED_ROWS = tl.constexpr(16)  # a program moves these one after another
_SIZES = ["n_samples", "n_clusters", "n_runs", *launch.LAYOUT]


@triton.jit(do_not_specialize=_SIZES)
def lloyd_sums_kernel(
    points: tl.tensor,
    weights: tl.tensor,
    labels: tl.tensor,
    sums: tl.tensor,
    members: tl.tensor,
    scales: tl.tensor,
    done: tl.tensor,
    states: tl.tensor,
    distances: tl.tensor,
    norms: tl.tensor,
    part_maxima: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    n_runs: tl.int32,
    feature_units: tl.int32,
    batch_units: tl.int64,
    row_units: tl.int64,
    stride: tl.int64,
    nearest: tl.tensor,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    """Moves rows whose `nearest` centroid changed between the sums, and updates their labels.

    It also records the largest distance in its part of the rows, for refilling empty clusters.
    """
    d, stride = feature_units * UNIT, 1 if DENSE else stride
    tiles = tl.cdiv(n_samples, _MOVED_ROWS)
    run = (tl.program_id(0) // tiles).to(tl.int64)
    if tl.load(done + run) != 0:
        return
    problem, cluster = run // n_runs, run * n_clusters
    first, lanes = (tl.program_id(0) % tiles).to(tl.int64) * _MOVED_ROWS, tl.arange(0, _MOVED_ROWS)
    at, live = run * n_samples + first + lanes, first + lanes < n_samples
    old, new = tl.load(labels + at, live, 0), tl.load(nearest + at, live, 0)
    if weights is not None:
        weights += problem * n_samples
    fit, size = (distances + run * n_samples, norms + cluster), part_size(n_samples)
    furthest = tl.max(movable_distances(first + lanes, live, new, fit, weights))
    tl.atomic_max(
        part_maxima + run * tl.cdiv(n_samples, size) + first // size, furthest, sem="relaxed"
    )
    lane = tl.min(tl.where(old != new, lanes, _MOVED_ROWS))
    if lane < _MOVED_ROWS:
        tl.store(states + run * _FIELDS + _CHANGED, 1)
    while lane < _MOVED_ROWS:
        row = first + lane
        weight = tl.full((), 1, tl.float64) if weights is None else tl.load(weights + row)
        move_row(
            points + (problem * batch_units + row * row_units) * UNIT,
            stride,
            weight,
            tl.sum(tl.where(lanes == lane, old, 0)),
            tl.sum(tl.where(lanes == lane, new, 0)),
            sums + cluster * (2 * d + 2),
            members + cluster,
            scales + problem * (d + 2),
            d,
        )
        lane = tl.min(tl.where((old != new) & (lanes > lane), lanes, _MOVED_ROWS))
    tl.debug_barrier()  # the compiler may load the old labels once for each layout
    tl.store(labels + at, new, live & (old != new))


@triton.jit(do_not_specialize=_SIZES)
def lloyd_decide_kernel(
    points: tl.tensor,
    weights: tl.tensor,
    labels: tl.tensor,
    sums: tl.tensor,
    members: tl.tensor,
    scales: tl.tensor,
    done: tl.tensor,
    states: tl.tensor,
    distances: tl.tensor,
    norms: tl.tensor,
    part_maxima: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    n_runs: tl.int32,
    feature_units: tl.int32,
    batch_units: tl.int64,
    row_units: tl.int64,
    stride: tl.int64,
    shifts: tl.tensor,
    tolerances: tl.tensor,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    """Refills a run's empty clusters, and ends it if its last update was small or no label changed.

    There is one program for each run.
    """
    d, stride = feature_units * UNIT, 1 if DENSE else stride
    run = tl.program_id(0).to(tl.int64)
    problem, cluster, state = run // n_runs, run * n_clusters, states + run * _FIELDS
    ended, changed = tl.load(done + run) != 0, tl.load(state + _CHANGED)
    repaired, iteration = tl.load(state + _REPAIRED), tl.load(state + _ITERATIONS)
    tiles, shift = tl.cdiv(n_clusters, ROWS), tl.zeros((256,), tl.float64)
    for first in range(0, tiles, 256):  # in one order, so the sum repeats its bits
        index = first + tl.arange(0, 256)
        shift += tl.load(shifts + run * tiles + index, index < tiles, 0)
    small = (tl.sum(shift) <= tl.load(tolerances + problem)) & (repaired == 0) & (iteration > 0)
    tl.debug_barrier()  # every thread has read the state before one writes it
    if ended | small:
        tl.store(done + run, 1)
        return
    filled = fill_empty_clusters(
        (points + problem * batch_units * UNIT, row_units * UNIT, stride, d),
        None if weights is None else weights + problem * n_samples,
        labels + run * n_samples,
        (distances + run * n_samples, norms + cluster),
        part_maxima + run * tl.cdiv(n_samples, part_size(n_samples)),
        (sums + cluster * (2 * d + 2), members + cluster, scales + problem * (d + 2)),
        n_samples,
        n_clusters,
    )
    tl.store(state + _CHANGED, 0)
    tl.store(state + _REPAIRED, filled)
    tl.store(state + _ITERATIONS, iteration + 1)
    tl.store(done + run, (changed + filled == 0).to(tl.int32))


@triton.jit(do_not_specialize=["n_clusters", "n_runs", "d"])
def lloyd_means_kernel(
    centroids: tl.tensor,
    codes: tl.tensor,
    own_terms: tl.tensor,
    frames: tl.tensor,
    norms: tl.tensor,
    shifts: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    done: tl.tensor,
    n_clusters: tl.int32,
    n_runs: tl.int32,
    d: tl.int32,
    SLICE: tl.constexpr,
    RAW: tl.constexpr,
    SPHERICAL: tl.constexpr,
) -> None:
    """Moves ROWS centroids to their means, and encodes them for the next assignment."""
    tiles = tl.cdiv(n_clusters, ROWS)
    run = (tl.program_id(0) // tiles).to(tl.int64)
    if tl.load(done + run) != 0:
        return
    own = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    index, live, problem = run * n_clusters + own, own < n_clusters, run // n_runs
    shift = move_centroids(
        centroids, norms, sums, scales + problem * (d + 2), index, live, d, SLICE, SPHERICAL
    )
    tl.store(shifts + tl.program_id(0), shift)
    tl.debug_barrier()  # the centroids are stored before they are read again
    terms = encode_rows(
        centroids + index * d,
        live,
        1,
        None,
        frame_of(frames, problem, d),
        codes + index * pitch(d),
        d,
        SLICE,
        RAW,
    )
    tl.store(own_terms + index, terms, live)


def lloyd(
    points: Tensor,
    weights: Tensor | None,
    starts: Tensor,
    max_iter: int,
    tolerances: Tensor,
    spherical: bool,
    frames: Tensor,
    sizes: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns centroids, labels, inertia and iterations, with the leading axes (batch, n_runs).

    `starts` is (batch, n_runs, n_clusters, d). `frames` and `sizes` are those of the points, from
    `compute_frames` and `moments`.
    """
    batch, n_runs, n_clusters, n_features = starts.shape
    n_samples, runs, count = points.shape[1], (batch, n_runs), batch * n_runs
    layout, constants = assign_arguments(points, frames)
    alignment = launch.layout(points)[1]
    centroids = starts.clone(memory_format=torch.contiguous_format)
    codes, own_terms, _ = encode_matrices(centroids.flatten(0, 1), frames, raw=constants["RAW"])
    norms = centroids.square().sum(3)
    labels = points.new_full((*runs, n_samples), -1, dtype=torch.int32)
    nearest, distances = torch.empty_like(labels), centroids.new_empty(labels.shape)
    sums = points.new_zeros(*runs, n_clusters, 2, n_features + 1, dtype=torch.int64)
    members, done = labels.new_zeros(*runs, n_clusters), labels.new_zeros(runs)
    states = labels.new_zeros(*runs, _FIELDS.value)
    shifts = tolerances.new_zeros(count * -(-n_clusters // ROWS.value))
    scales = fixed_point_scales(n_samples, sizes, weights)
    part_maxima = distances.new_zeros(count, -(-n_samples // int(part_size.fn(n_samples))))
    shape = n_samples, n_clusters, n_runs, *layout
    shared = (
        points,
        weights,
        labels,
        sums,
        members,
        scales,
        done,
        states,
        distances,
        norms,
        part_maxima,
    )
    steps = [
        launch.Repeated(
            assign_kernel,
            count * -(-n_samples // constants["POINTS"]),
            *(points, centroids, codes, own_terms, frames, nearest, distances, done, *shape),
            **constants,
        ),
        launch.Repeated(
            lloyd_sums_kernel,
            count * -(-n_samples // _MOVED_ROWS.value),
            *(*shared, *shape, nearest),
            **alignment,
            num_warps=1,
        ),
        launch.Repeated(
            lloyd_decide_kernel,
            count,
            *shared,
            *shape,
            shifts,
            tolerances,
            **alignment,
            num_warps=8,
        ),
        launch.Repeated(
            lloyd_means_kernel,
            len(shifts),
            *(centroids, codes, own_terms, frames, norms, shifts, sums, scales, done),
            *(n_clusters, n_runs, n_features),
            SLICE=slice_width(n_features),
            RAW=constants["RAW"],
            SPHERICAL=spherical,
        ),
    ]
    with launch.on_device(points.device):
        for iteration in range(1, max_iter + 1):
            for step in steps:
                step()
            if iteration % ITERATIONS_PER_LOOK == 0 and bool(done.all()):
                break
        steps[0]()  # for the runs that max_iter ended
    if weights is not None:
        distances = distances * weights[:, None]
    return centroids, nearest, distances.sum(2, dtype=torch.float64), states[..., _ITERATIONS.value]
