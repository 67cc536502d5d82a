"""Runs greedy k-means++ for all restarts at once, in three launches a centre.

The first draws a few candidates in proportion to each row's cost: its weight times its squared
distance to the centres so far. The second screens them on one byte a value (seed_screen.py). The
third works out the rows' costs with each candidate that may be the best, and for that reads only
the rows that the candidate may be nearest to. The next draw starts from the candidate that left
the least. Sums go by fixed parts of the rows, in float64, so the centres repeat. Nothing is read
back from the device.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.codes import frame_of, load_rows
from ucl_fast.kernels.row_tiles import INF
from ucl_fast.kernels.seed_screen import (
    SCREENED,
    TRIALS,
    ByteCodes,
    byte_codes,
    least_best_gain,
    may_be_best,
    seed_screen_kernel,
)
from ucl_fast.kernels.tiles import screen_width, slice_width

_PART = tl.constexpr(128)
_MEASURED = tl.constexpr(16)  # rows of a part that are measured at once
_SCAN = tl.constexpr(1024)
_MOST_COSTS = 1 << 26
_SIZES = ["n_samples", "n_clusters", "n_runs", "n_trials", "centre"]


@triton.jit
def _total(values: tl.tensor, count: tl.int64) -> tl.tensor:
    """Returns the sum of `count` values in float64, added in a fixed order."""
    sums = tl.zeros((_SCAN,), tl.float64)
    for first in range(0, count, _SCAN):
        index = first + tl.arange(0, _SCAN)
        sums += tl.load(values + index, index < count, 0)
    return tl.sum(sums)


@triton.jit
def _pick(masses: tl.tensor, left: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the lane in which the running sum of `masses` passes `left`, and the remainder.

    That is the last lane with any mass that starts within `left`, or -1 if there is none.
    """
    lanes = tl.arange(0, masses.shape[0])
    before = tl.cumsum(masses, 0) - masses
    lane = tl.max(tl.where((masses > 0) & (before <= left), lanes, -1))
    return lane, left - tl.sum(tl.where(lanes == lane, before, 0))


@triton.jit(do_not_specialize=_SIZES)
def seed_draw_kernel(
    costs: tl.tensor,
    totals: tl.tensor,
    weights: tl.tensor,
    candidates: tl.tensor,
    winners: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    n_runs: tl.int32,
    n_trials: tl.int32,
    draws: tl.tensor,
    leasts: tl.tensor,
    centre: tl.int32,
) -> None:
    """Finds the previous centre's best candidate, and draws one row in proportion to its costs."""
    run, trial = (tl.program_id(0) // n_trials).to(tl.int64), tl.program_id(0) % n_trials
    n_parts = tl.cdiv(n_samples, _PART)
    totals += run * n_trials * n_parts
    best, least = tl.zeros((), tl.int32), _total(totals, n_parts)
    for other in range(1, tl.where(centre > 1, n_trials, 1)):
        total = _total(totals + other * n_parts, n_parts)
        best, least = tl.where(total < least, other, best), tl.minimum(total, least)
    if trial == 0:
        tl.store(winners + run * (n_clusters + 1) + centre, best)
        tl.store(leasts + run, least)
    if centre == n_clusters:
        return

    left = tl.load(draws + (run % n_runs * n_clusters + centre) * n_trials + trial) * least
    part, inside = tl.zeros((), tl.int64), left
    for first in range(0, n_parts, _SCAN):
        index = first + tl.arange(0, _SCAN)
        masses = tl.load(totals + best * n_parts + index, index < n_parts, 0)
        lane, rest = _pick(masses, left)
        part, inside = tl.where(lane >= 0, first + lane, part), tl.where(lane >= 0, rest, inside)
        left -= tl.sum(masses)
    rows = part * _PART + tl.arange(0, _PART)
    own = costs + ((run * 2 + centre % 2) * n_trials + best) * n_samples
    shares = tl.load(own + rows, rows < n_samples, 0).to(tl.float64)
    if weights is not None:
        shares *= tl.load(weights + run // n_runs * n_samples + rows, rows < n_samples, 0)
    row = part * _PART + tl.maximum(_pick(shares, inside)[0], 0)  # 0 if all rows sit on centres
    tl.store(candidates + (run * n_clusters + centre) * n_trials + trial, row)


@triton.jit
def _lower_costs(
    closest: tl.tensor,
    wanted: tl.tensor,
    points: tl.tuple,
    candidate: tl.tensor,
    gain: tl.tensor,
    SLICE: tl.constexpr,
) -> tl.tensor:
    """Returns a part's costs with the candidate added. Only the `wanted` rows are measured."""
    first_row, row_stride, stride, d = points
    turns, one = tl.cumsum(wanted.to(tl.int32), 0), tl.zeros((1,), tl.int32)
    for done in range(0, tl.max(turns), _MEASURED):
        slots = done + tl.arange(0, _MEASURED)
        lanes = tl.sum((turns[None, :] <= slots[:, None]).to(tl.int32), 1)  # _PART after the last
        starts = first_row + lanes * row_stride
        squares = tl.zeros((_MEASURED, SLICE), gain.dtype)
        for first in range(0, d, SLICE):
            x = load_rows(starts, lanes < _PART, stride, first, d, SLICE, gain.dtype)
            c = load_rows(candidate + one, one == 0, stride, first, d, SLICE, gain.dtype)
            squares = tl.fma((x - c) * gain, (x - c) * gain, squares)
        found = tl.gather(tl.sum(squares, 1), (turns - 1) & _MEASURED - 1, 0)
        is_due = wanted & (turns > done) & (turns <= done + _MEASURED)
        closest = tl.where(is_due, tl.minimum(closest, found), closest)
    return closest


@triton.jit(do_not_specialize=[*_SIZES, *launch.LAYOUT])
def seed_costs_kernel(
    costs: tl.tensor,
    totals: tl.tensor,
    weights: tl.tensor,
    candidates: tl.tensor,
    winners: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    n_runs: tl.int32,
    n_trials: tl.int32,
    flags: tl.tensor,
    gains: tl.tensor,
    points: tl.tensor,
    frames: tl.tensor,
    feature_units: tl.int32,
    batch_units: tl.int64,
    row_units: tl.int64,
    stride: tl.int64,
    centre: tl.int32,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Writes the costs of one part of the rows with each candidate that may be the best.

    The costs of one centre and of the next alternate between two buffers.
    """
    d, stride = feature_units * UNIT, 1 if DENSE else stride
    n_parts = tl.cdiv(n_samples, _PART)
    run, part = (tl.program_id(0) // n_parts).to(tl.int64), tl.program_id(0) % n_parts
    rows = part * _PART + tl.arange(0, _PART)
    live, row_stride = rows < n_samples, row_units * UNIT
    points += run // n_runs * batch_units * UNIT
    own_points = points + part * _PART * row_stride, row_stride, stride, d
    gain = tl.load(frame_of(frames, run // n_runs, d) + d)  # which keeps the squares in range
    best = tl.load(winners + run * (n_clusters + 1) + centre)
    so_far = costs + ((run * 2 + centre % 2) * n_trials + best) * n_samples
    closest = tl.load(so_far + rows, live & (centre > 0), 3e38)
    nearer = tl.load(flags + run * n_samples + rows, live & (centre > 0), -1).to(tl.int32)
    first_trial = (run * n_clusters + centre) * n_trials
    bar = least_best_gain(gains, first_trial, n_trials)
    for trial in range(tl.where(centre > 0, n_trials, 1)):
        total = tl.full((), INF, tl.float64)
        if may_be_best(gains, first_trial + trial, bar):
            candidate = points + tl.load(candidates + first_trial + trial) * row_stride
            wanted = live & (nearer >> trial % TRIALS & 1 != 0)
            cost = _lower_costs(closest, wanted, own_points, candidate, gain, SLICE)
            at = costs + ((run * 2 + 1 - centre % 2) * n_trials + trial) * n_samples
            tl.store(at + rows, cost, live)
            mass = tl.where(live, cost, 0).to(tl.float64)
            if weights is not None:
                mass *= tl.load(weights + run // n_runs * n_samples + rows, live, 0)
            total = tl.sum(mass)
        tl.store(totals + (run * n_trials + trial) * n_parts + part, total)


def kmeans_plusplus(
    points: Tensor, weights: Tensor | None, draws: Tensor, frames: Tensor
) -> Tensor:
    """Returns the rows that each run starts from, (batch, n_runs, n_clusters), for these draws."""
    batch, n_samples, _ = points.shape
    at_once = max(1, _MOST_COSTS // (2 * batch * n_samples * draws.shape[2]))
    codes = byte_codes(points, frames)
    return torch.cat(
        [_seed(points, weights, runs, frames, codes) for runs in draws.split(at_once)], 1
    )


def _seed(
    points: Tensor, weights: Tensor | None, draws: Tensor, frames: Tensor, codes: ByteCodes
) -> Tensor:
    """Returns the starting rows of as many runs as fit in memory at once."""
    (batch, n_samples, d), (n_runs, n_clusters, n_trials) = points.shape, draws.shape
    count, n_parts = batch * n_runs, -(-n_samples // _PART.value)
    costs = frames.new_ones(batch, n_runs, 2, n_trials, n_samples)
    masses = draws.new_zeros(batch, 1, 1, n_parts * _PART.value)
    masses[:, 0, 0, :n_samples] = 1 if weights is None else weights
    totals = masses.view(batch, 1, 1, n_parts, -1).sum(4).repeat(1, n_runs, n_trials, 1)
    candidates = points.new_empty(batch, n_runs, n_clusters, n_trials, dtype=torch.int64)
    winners, leasts = candidates.new_empty(batch, n_runs, n_clusters + 1), draws.new_empty(count)
    flags = points.new_empty(count, n_samples, dtype=torch.int8)
    gains = candidates.new_zeros(*candidates.shape, 2)
    sizes = n_samples, n_clusters, n_runs, n_trials
    shared = costs, totals, weights, candidates, winners, *sizes
    layout, alignment = launch.layout(points)
    draw = launch.Repeated(seed_draw_kernel, count * n_trials, *shared, draws, leasts)
    screen = launch.Repeated(
        seed_screen_kernel,
        count * -(-n_samples // SCREENED.value),
        *(costs, weights, candidates, winners, leasts, flags, gains, *codes, *sizes, d),
        SLICE=screen_width(d, launch.capability(points.device)),
        num_warps=8,
    )
    weigh = launch.Repeated(
        seed_costs_kernel,
        count * n_parts,
        *(*shared, flags, gains, points, frames, *layout),
        **alignment,
        SLICE=slice_width(d),
        num_warps=2,
    )
    with launch.on_device(points.device):
        for centre in range(n_clusters):
            draw(centre)
            if centre:  # the first centre has one candidate, which every row is nearest to
                screen(centre)
            weigh(centre)
        draw(n_clusters)
    return candidates.gather(3, winners[:, :, 1:, None])[..., 0]
