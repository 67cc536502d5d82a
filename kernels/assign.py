"""Assigns points to centroids in one kernel, with no n x k matrix of distances.

One float16 product gives each pair a lower bound (codes.py), and each row keeps its three lowest.
The first is measured from differences, in the points' own precision. So is the second, in the rows
where its bound is below that distance. If a third is too, or the two are within rounding of each
other, which is rare, the tile is ranked again, and every centroid whose bound is low enough is
measured in float64. Only that one piece of code decides ties, so equal centroids get equal bits.
All rows of the tile take each of these steps together.

The tuple `points` holds a pointer to each row, a mask of the rows that exist, the stride between
features, and the number of features.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.codes import (
    ABSENT,
    LANES,
    USUAL_RESIDUAL,
    compute_frames,
    encode,
    encode_matrices,
    frame_of,
    key_after,
    keys_of,
    limit_of,
    load_centre,
    load_rows,
    own_term,
    pitch,
)
from ucl_fast.kernels.row_tiles import INF, LAST, any_of
from ucl_fast.kernels.tiles import assign_tile

_LEAST = tl.constexpr(1e-30)  # a scaled distance under this may have lost its terms to underflow


@triton.jit
def _own_terms(
    points: tl.tuple, frame: tl.tensor, SLICE: tl.constexpr, RAW: tl.constexpr
) -> tl.tensor:
    """Returns each point's own term of the lower bound that codes.py derives."""
    starts, live, stride, d = points
    gain = tl.load(frame + d)
    square = tl.zeros((starts.shape[0], SLICE), tl.float32)
    lost = square
    for first in tl.range(0, d, SLICE, loop_unroll_factor=2):
        x = load_rows(starts, live, stride, first, d, SLICE, gain.dtype)
        _, squares, residuals = encode(x, load_centre(frame, first, d, SLICE), gain)
        square += squares
        if not RAW:
            lost += residuals
    return own_term(tl.sum(square, 1), tl.sum(lost, 1), USUAL_RESIDUAL, d)


@triton.jit
def _codes(
    points: tl.tuple, frame: tl.tensor, first: tl.int32, WIDTH: tl.constexpr, RAW: tl.constexpr
) -> tl.tensor:
    """Returns the points' float16 codes for WIDTH features from `first` on."""
    starts, live, stride, d = points
    if RAW:
        code = load_rows(starts, live, stride, first, d, WIDTH, tl.float16)
    else:
        gain = tl.load(frame + d)
        x = load_rows(starts, live, stride, first, d, WIDTH, gain.dtype)
        code = encode(x, load_centre(frame, first, d, WIDTH), gain)[0]
    return code


@triton.jit
def _keys(
    held: tl.tensor,
    points: tl.tuple,
    own: tl.tensor,
    frame: tl.tensor,
    centroids: tl.tuple,
    first: tl.int32,
    CENTROIDS: tl.constexpr,
    FEATURES: tl.constexpr,
    RAW: tl.constexpr,
) -> tl.tensor:
    """Returns the lower bounds to CENTROIDS centroids from `first` on, as integer sort keys.

    `held` is the points' codes if all features fit in one product, and otherwise None.
    """
    codes, own_terms, n_clusters = centroids
    d, lanes = points[3], tl.arange(0, CENTROIDS)
    real = first + lanes < n_clusters
    theirs = codes + (first + lanes).to(tl.int64) * pitch(d)
    if held is not None:
        c = load_rows(theirs, real, 1, 0, pitch(d), FEATURES, tl.float16)
        dots = tl.dot(held, tl.trans(c))
    else:
        dots = tl.zeros((own.shape[0], CENTROIDS), tl.float32)
        for feature in range(0, d, FEATURES):
            c = load_rows(theirs, real, 1, feature, pitch(d), FEATURES, tl.float16)
            dots = tl.dot(_codes(points, frame, feature, FEATURES, RAW), tl.trans(c), dots)
    twice = 2 * tl.load(frame + d).to(tl.float32) if RAW else 2.0
    bounds = tl.load(own_terms + first + lanes, real, ABSENT)[None, :] - twice * dots + own[:, None]
    return keys_of(bounds, lanes[None, :])


@triton.jit
def _measure(
    points: tl.tuple,
    wanted: tl.tensor,
    centroids: tl.tensor,
    label: tl.tensor,
    gain: tl.tensor,
    SLICE: tl.constexpr,
) -> tl.tensor:
    """Returns the scaled distance from each `wanted` row to its centroid, in the gain's type."""
    starts, _, stride, d = points
    REAL: tl.constexpr = centroids.dtype.element_ty
    WIDE: tl.constexpr = tl.float64 if tl.float64 == REAL else tl.float32
    theirs = centroids + label.to(tl.int64) * d
    squares = tl.zeros((starts.shape[0], SLICE), gain.dtype)
    for first in tl.range(0, d, SLICE, loop_unroll_factor=2):
        x = load_rows(starts, wanted, stride, first, d, SLICE, WIDE)
        gap = (x - load_rows(theirs, wanted, 1, first, d, SLICE, WIDE)).to(gain.dtype) * gain
        squares = tl.fma(gap, gap, squares)
    return tl.sum(squares, 1)


@triton.jit
def _is_out_of_range(distance: tl.tensor) -> tl.tensor:
    """Returns whether a scaled distance may have underflowed or overflowed."""
    return (distance < _LEAST) | (distance == INF)


@triton.jit(do_not_specialize=["n_samples", "n_clusters", "n_runs", *launch.LAYOUT])
def assign_kernel(
    rows: tl.tensor,
    centroids: tl.tensor,
    codes: tl.tensor,
    own_terms: tl.tensor,
    frames: tl.tensor,
    labels: tl.tensor,
    distances: tl.tensor,
    done: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    n_runs: tl.int32,
    feature_units: tl.int32,
    batch_units: tl.int64,
    row_units: tl.int64,
    stride: tl.int64,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    RAW: tl.constexpr,
    HOLDS: tl.constexpr,
    POINTS: tl.constexpr,
    CENTROIDS: tl.constexpr,
    FEATURES: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Writes the labels and squared distances of one tile of points.

    Each problem has `n_runs` sets of centroids. A run that is marked `done` is left as it is.
    """
    d, stride = feature_units * UNIT, 1 if DENSE else stride
    tiles = tl.cdiv(n_samples, POINTS)
    run = (tl.program_id(0) // tiles).to(tl.int64)
    if done is not None:  # noqa: SIM102 - the outer test is decided when compiling
        if tl.load(done + run) != 0:
            return
    index = (tl.program_id(0) % tiles).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    live = index < n_samples
    points = rows + (run // n_runs * batch_units + index * row_units) * UNIT, live, stride, d
    frame = frame_of(frames, run // n_runs, d)
    gain, inverse_gain = tl.load(frame + d), tl.load(frame + d + 1)
    centroids += run * n_clusters * d
    coded = codes + run * n_clusters * pitch(d), own_terms + run * n_clusters, n_clusters

    own = _own_terms(points, frame, SLICE, RAW)
    held = _codes(points, frame, 0, FEATURES, RAW) if HOLDS else None
    best = tl.full((POINTS,), LAST, tl.int32)
    second, third = best, best
    winner = tl.zeros((POINTS,), tl.int32)
    runner_up = winner
    for first in range(0, n_clusters, CENTROIDS):
        keys = _keys(held, points, own, frame, coded, first, CENTROIDS, FEATURES, RAW)
        key = tl.min(keys, 1)
        for _ in tl.static_range(2):
            place = first + (key & LANES)
            third = tl.minimum(third, tl.maximum(second, key))
            runner_up = tl.where(key < best, winner, tl.where(key < second, place, runner_up))
            second = tl.minimum(second, tl.maximum(best, key))
            winner, best = tl.where(key < best, place, winner), tl.minimum(best, key)
            key = key_after(keys, key, 1)
        third = tl.minimum(third, key)

    slack = 1 + (d // 16 + 32) * 2.0**-23  # covers the rounding between two of these sums
    label = tl.minimum(winner, n_clusters - 1)  # a row with a NaN has arbitrary keys
    scaled = _measure(points, live, centroids, label, gain, SLICE)
    is_doubtful = live & _is_out_of_range(scaled)
    is_close = live & (second <= limit_of(scaled * slack)) & (runner_up < n_clusters)
    if any_of(is_close):
        other = _measure(points, is_close, centroids, runner_up, gain, SLICE)
        is_tied = tl.maximum(scaled, other) <= tl.minimum(scaled, other) * slack
        wins = is_close & ((other < scaled) | (other != other))
        label, scaled = tl.where(wins, runner_up, label), tl.where(wins, other, scaled)
        is_open = is_tied | _is_out_of_range(other) | (third <= limit_of(scaled * slack))
        is_doubtful |= is_close & is_open
    is_doubtful &= scaled == scaled
    distance = scaled * inverse_gain * inverse_gain

    if any_of(is_doubtful):
        limit = limit_of(tl.maximum(scaled, _LEAST) * slack)
        exact, one = tl.full((POINTS,), INF, tl.float64), tl.full((), 1, tl.float64)
        for first in tl.range(0, n_clusters, CENTROIDS, num_stages=1):
            keys = _keys(held, points, own, frame, coded, first, CENTROIDS, FEATURES, RAW)
            keys = tl.where(first + tl.arange(0, CENTROIDS)[None, :] < n_clusters, keys, LAST)
            key = tl.min(keys, 1)
            wanted = is_doubtful & (key <= limit) & (exact == exact)
            while any_of(wanted):
                rival = first + (key & LANES)
                found = _measure(points, wanted, centroids, rival, one, 16)
                found += found * 0  # NaN if it is not finite
                is_nearer = (found < exact) | (found == exact) & (rival < label) | (found != found)
                label = tl.where(wanted & is_nearer, rival, label)
                exact = tl.where(wanted & is_nearer, found, exact)
                key = tl.min(tl.where(keys > key[:, None], keys, LAST), 1)
                wanted &= (key <= limit) & (exact == exact)
        distance = tl.where(is_doubtful, exact.to(distance.dtype), distance)
    tl.store(labels + run * n_samples + index, label, live)
    tl.store(distances + run * n_samples + index, distance, live)


def assign_arguments(points: Tensor, frames: Tensor) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Returns the kernel's layout and constants, for points (batch, n, d)."""
    tile = assign_tile(
        points.shape[2], points.itemsize, frames.itemsize, launch.capability(points.device)
    )
    sizes, constants = launch.layout(points)
    return sizes, {
        **constants,
        "RAW": tile.raw and points.dtype == torch.float16,
        "HOLDS": points.shape[2] <= tile.features,
        "POINTS": tile.points,
        "CENTROIDS": tile.centroids,
        "FEATURES": tile.features,
        "SLICE": tile.slice,
        "num_warps": tile.num_warps,
        "num_stages": tile.num_stages,
        "maxnreg": tile.registers,
    }


def assign(points: Tensor, centroids: Tensor, labels: Tensor, distances: Tensor) -> None:
    """Fills the outputs (batch, n), for points (batch, n, d) and centroids (batch, k, d)."""
    batch, n_samples, _ = points.shape
    if not labels.numel():
        return
    centroids = centroids.to(torch.promote_types(points.dtype, centroids.dtype)).contiguous()
    frames = compute_frames(centroids, distances.dtype)
    sizes, constants = assign_arguments(points, frames)
    constants["RAW"] &= centroids.dtype == torch.float16  # else the gain could overflow a product
    codes, own_terms, _ = encode_matrices(centroids, frames, raw=constants["RAW"])
    launch.launch(
        assign_kernel,
        batch * -(-n_samples // constants["POINTS"]),
        *(points, centroids, codes, own_terms, frames, labels, distances, None),
        *(n_samples, centroids.shape[1], 1, *sizes),
        **constants,
    )
