"""K-means assignment: distances and argmin in one kernel, with no n x k matrix.

One float16 product gives each pair a lower bound (codes.py), and each row keeps its three lowest.
The first is measured from differences. So is the second, in the rows where its bound is below that
distance. If a third is too, which is rare, the tile is ranked again, and every centroid whose bound
is low enough is measured. All rows of the tile take each of these steps together.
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
    USUAL,
    encode,
    encoded,
    frame_of,
    frames_of,
    key_after,
    keys_of,
    limit_of,
    load_centre,
    load_rows,
    own_term,
    pitch,
)
from ucl_fast.kernels.tiles import assign_tile

_LAST = tl.constexpr(2**31 - 1)


@triton.jit
def _own_terms(
    starts: tl.tensor,
    live: tl.tensor,
    stride: tl.int64,
    frame: tl.tensor,
    D: tl.constexpr,
    SLICE: tl.constexpr,
    RAW: tl.constexpr,
) -> tl.tensor:
    gain = tl.load(frame + D)
    square = tl.zeros(starts.shape, tl.float32)
    lost = square
    for first in tl.range(0, D, SLICE, loop_unroll_factor=2):
        x = load_rows(starts, live, stride, first, D, SLICE, gain.dtype)
        _, squares, residuals = encode(x, load_centre(frame, first, D, SLICE), gain)
        square += tl.sum(squares, 1)
        if not RAW:
            lost += tl.sum(residuals, 1)
    return own_term(square, lost, USUAL, D)


@triton.jit
def _codes(
    starts: tl.tensor,
    live: tl.tensor,
    stride: tl.int64,
    frame: tl.tensor,
    first: tl.int32,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    RAW: tl.constexpr,
) -> tl.tensor:
    if RAW:
        code = load_rows(starts, live, stride, first, D, WIDTH, tl.float16)
    else:
        gain = tl.load(frame + D)
        x = load_rows(starts, live, stride, first, D, WIDTH, gain.dtype)
        code = encode(x, load_centre(frame, first, D, WIDTH), gain)[0]
    return code


@triton.jit
def _keys(
    held: tl.tensor,
    points: tl.tuple,
    own: tl.tensor,
    frame: tl.tensor,
    centroids: tl.tuple,
    first: tl.int32,
    D: tl.constexpr,
    CENTROIDS: tl.constexpr,
    FEATURES: tl.constexpr,
    RAW: tl.constexpr,
) -> tl.tensor:
    """Of the centroids from `first` on. `held` is the points' codes, if they fit one step."""
    starts, live, stride = points
    codes, owns, n_clusters = centroids
    lanes = tl.arange(0, CENTROIDS)
    real = first + lanes < n_clusters
    theirs = codes + (first + lanes).to(tl.int64) * pitch(D)
    if D <= FEATURES:
        dots = tl.dot(held, tl.trans(load_rows(theirs, real, 1, 0, D, FEATURES, tl.float16)))
    else:
        dots = tl.zeros((starts.shape[0], CENTROIDS), tl.float32)
        for feature in range(0, D, FEATURES):
            part = _codes(starts, live, stride, frame, feature, D, FEATURES, RAW)
            c = load_rows(theirs, real, 1, feature, D, FEATURES, tl.float16)
            dots = tl.dot(part, tl.trans(c), dots)
    twice = 2 * tl.load(frame + D).to(tl.float32) if RAW else 2.0
    bounds = tl.load(owns + first + lanes, real, ABSENT)[None, :] - twice * dots + own[:, None]
    return keys_of(bounds, lanes[None, :])


@triton.jit
def measure(
    points: tl.tuple,
    wanted: tl.tensor,
    centroids: tl.tensor,
    label: tl.tensor,
    D: tl.constexpr,
    SLICE: tl.constexpr,
) -> tl.tensor:
    """From each `wanted` row to its centroid `label`, in float64. NaN if it is not finite."""
    starts, _, stride = points
    REAL: tl.constexpr = centroids.dtype.element_ty
    WIDE: tl.constexpr = tl.float64 if tl.float64 == REAL else tl.float32
    theirs = centroids + label.to(tl.int64) * D
    distance = tl.zeros(starts.shape, tl.float64)
    for first in tl.range(0, D, SLICE, loop_unroll_factor=2):
        x = load_rows(starts, wanted, stride, first, D, SLICE, WIDE)
        gap = (x - load_rows(theirs, wanted, 1, first, D, SLICE, WIDE)).to(tl.float64)
        distance += tl.sum(gap * gap, 1)
    return distance + distance * 0


@triton.jit
def _nearer(
    label: tl.tensor, distance: tl.tensor, wanted: tl.tensor, rival: tl.tensor, other: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    wins = wanted & ((other < distance) | (other == distance) & (rival < label) | (other != other))
    return tl.where(wins, rival, label), tl.where(wins, other, distance)


@triton.jit
def _any(truths: tl.tensor) -> tl.tensor:
    return tl.max(truths.to(tl.int32)) > 0


@triton.jit(
    do_not_specialize=["n_samples", "n_clusters", "n_runs", "batch_units", "row_units", "stride"]
)
def assign_kernel(
    rows: tl.tensor,
    centroids: tl.tensor,
    codes: tl.tensor,
    owns: tl.tensor,
    frames: tl.tensor,
    labels: tl.tensor,
    distances: tl.tensor,
    done: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    n_runs: tl.int32,
    batch_units: tl.int64,
    row_units: tl.int64,
    stride: tl.int64,
    D: tl.constexpr,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    RAW: tl.constexpr,
    POINTS: tl.constexpr,
    CENTROIDS: tl.constexpr,
    FEATURES: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Each problem has `n_runs` sets of centroids. A run that is `done` is left as it is."""
    if DENSE:
        stride = 1
    tiles = tl.cdiv(n_samples, POINTS)
    run = (tl.program_id(0) // tiles).to(tl.int64)
    if done is not None:  # noqa: SIM102 - the first is decided when compiling
        if tl.load(done + run) != 0:
            return
    index = (tl.program_id(0) % tiles).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    live = index < n_samples
    starts = rows + (run // n_runs * batch_units + index * row_units) * UNIT
    frame = frame_of(frames, run // n_runs, D)
    gain = tl.load(frame + D)
    points = starts, live, stride
    centroids += run * n_clusters * D
    coded = codes + run * n_clusters * pitch(D), owns + run * n_clusters, n_clusters

    own = _own_terms(starts, live, stride, frame, D, SLICE, RAW)
    held = _codes(starts, live, stride, frame, 0, D, FEATURES, RAW)
    best = tl.full((POINTS,), _LAST, tl.int32)
    second, third = best, best
    winner = tl.zeros((POINTS,), tl.int32)
    runner_up = winner
    for first in range(0, n_clusters, CENTROIDS):
        keys = _keys(held, points, own, frame, coded, first, D, CENTROIDS, FEATURES, RAW)
        key = tl.min(keys, 1)
        for _ in tl.static_range(2):
            place = first + (key & LANES)
            third = tl.minimum(third, tl.maximum(second, key))
            runner_up = tl.where(key < best, winner, tl.where(key < second, place, runner_up))
            second = tl.minimum(second, tl.maximum(best, key))
            winner, best = tl.where(key < best, place, winner), tl.minimum(best, key)
            key = key_after(keys, key, 1)
        third = tl.minimum(third, key)

    winner = tl.minimum(winner, n_clusters - 1)  # a row with a NaN has keys of any kind
    label, distance = winner, measure(points, live, centroids, winner, D, SLICE)
    close = live & (distance == distance) & (second <= limit_of(distance, gain))
    close &= runner_up < n_clusters
    if _any(close):
        other = measure(points, close, centroids, runner_up, D, SLICE)
        label, distance = _nearer(label, distance, close, runner_up, other)
        close &= (distance == distance) & (third <= limit_of(distance, gain))
    if _any(close):
        for first in tl.range(0, n_clusters, CENTROIDS, num_stages=1):
            keys = _keys(held, points, own, frame, coded, first, D, CENTROIDS, FEATURES, RAW)
            places = first + tl.arange(0, CENTROIDS)[None, :]
            fresh = (places != winner[:, None]) & (places != runner_up[:, None])
            keys = tl.where(fresh & (places < n_clusters), keys, _LAST)
            key = tl.min(keys, 1)
            wanted = key <= limit_of(distance, gain)
            while _any(wanted & close):
                rival = first + (key & LANES)
                other = measure(points, wanted & close, centroids, rival, D, SLICE)
                label, distance = _nearer(label, distance, wanted & close, rival, other)
                close &= distance == distance
                key = tl.min(tl.where(keys > key[:, None], keys, _LAST), 1)
                wanted = key <= limit_of(distance, gain)
    tl.store(labels + run * n_samples + index, label, live)
    tl.store(distances + run * n_samples + index, distance, live)


def assign_arguments(points: Tensor, frames: Tensor) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The kernel's strides and constants, for points (batch, n, d)."""
    tile = assign_tile(
        points.shape[2], points.itemsize, frames.itemsize, launch.capability(points.device)
    )
    strides, layout = launch.layout(points)
    return strides, {
        **layout,
        "RAW": tile.raw and points.dtype == torch.float16,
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
    frames = frames_of(centroids, distances.dtype)
    strides, constants = assign_arguments(points, frames)
    constants["RAW"] &= centroids.dtype == torch.float16  # else the gain could overflow a product
    codes, owns, _ = encoded(centroids, frames, raw=constants["RAW"])
    launch.launch(
        assign_kernel, batch * -(-n_samples // constants["POINTS"]), points, centroids, codes, owns,
        frames, labels, distances, None, n_samples, centroids.shape[1], 1, *strides, **constants,
    )  # fmt: skip
