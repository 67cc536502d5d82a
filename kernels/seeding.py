"""Greedy k-means++ for all restarts at once, in two launches a centre.

The first draws a few candidates in proportion to each row's cost: its weight times its squared
distance to the centres so far. The second works out every row's cost with each candidate added.
The next draw starts from the candidate that left the least. Sums go by fixed parts of the rows, in
float64, so the centres repeat. Nothing is read back from the device.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.codes import frame_of, load_rows
from ucl_fast.kernels.softmax import INF

_PART = tl.constexpr(128)
_SCAN = tl.constexpr(1024)
_MOST_COSTS = 1 << 26
_SIZES = ["n_samples", "n_clusters", "n_runs", "n_trials", "centre"]


@triton.jit
def _total(values: tl.tensor, count: tl.int64) -> tl.tensor:
    sums = tl.zeros((_SCAN,), tl.float64)
    for first in range(0, count, _SCAN):
        index = first + tl.arange(0, _SCAN)
        sums += tl.load(values + index, index < count, 0)
    return tl.sum(sums)


@triton.jit
def _pick(masses: tl.tensor, left: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last lane of any mass that starts within `left`, or -1; and what is left there."""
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
    centre: tl.int32,
) -> None:
    """One program a trial. Each finds the last centre's winner, and draws a row by its costs."""
    run, trial = (tl.program_id(0) // n_trials).to(tl.int64), tl.program_id(0) % n_trials
    n_parts = tl.cdiv(n_samples, _PART)
    totals += run * n_trials * n_parts
    best, least = tl.zeros((), tl.int32), _total(totals, n_parts)
    for other in range(1, tl.where(centre > 1, n_trials, 1)):
        total = _total(totals + other * n_parts, n_parts)
        best, least = tl.where(total < least, other, best), tl.minimum(total, least)
    if trial == 0:
        tl.store(winners + run * (n_clusters + 1) + centre, best)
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


@triton.jit(do_not_specialize=[*_SIZES, "batch_units", "row_units", "stride"])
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
    points: tl.tensor,
    frames: tl.tensor,
    batch_units: tl.int64,
    row_units: tl.int64,
    stride: tl.int64,
    centre: tl.int32,
    D: tl.constexpr,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    """One program a part. The costs of one centre and of the next take turns in two buffers."""
    if DENSE:
        stride = 1
    n_parts = tl.cdiv(n_samples, _PART)
    run, part = (tl.program_id(0) // n_parts).to(tl.int64), tl.program_id(0) % n_parts
    rows = part * _PART + tl.arange(0, _PART)
    live, one = rows < n_samples, tl.zeros((1,), tl.int32)
    points += run // n_runs * batch_units * UNIT
    gain = tl.load(frame_of(frames, run // n_runs, D) + D)  # which keeps the squares in range
    best = tl.load(winners + run * (n_clusters + 1) + centre)
    so_far = costs + ((run * 2 + centre % 2) * n_trials + best) * n_samples
    closest = tl.load(so_far + rows, live & (centre > 0), INF)
    for trial in range(tl.where(centre > 0, n_trials, 1)):
        candidate = tl.load(candidates + (run * n_clusters + centre) * n_trials + trial + one)
        squares = tl.zeros((_PART, 32), gain.dtype)
        for first in range(0, D, 32):
            x = load_rows(points + rows * row_units * UNIT, live, stride, first, D, 32, gain.dtype)
            c = load_rows(
                points + candidate * row_units * UNIT, one == 0, stride, first, D, 32, gain.dtype
            )
            squares += ((x - c) * gain) * ((x - c) * gain)
        cost = tl.minimum(tl.minimum(closest, tl.sum(squares, 1)), 3e38)
        tl.store(
            costs + ((run * 2 + 1 - centre % 2) * n_trials + trial) * n_samples + rows, cost, live
        )
        mass = tl.where(live, cost, 0).to(tl.float64)
        if weights is not None:
            mass *= tl.load(weights + run // n_runs * n_samples + rows, live, 0)
        tl.store(totals + (run * n_trials + trial) * n_parts + part, tl.sum(mass))


def kmeans_plusplus(
    points: Tensor, weights: Tensor | None, draws: Tensor, frames: Tensor
) -> Tensor:
    """The rows that each run starts from, (batch, n_runs, n_clusters), for `seeding_draws`."""
    batch, n_samples, _ = points.shape
    at_once = max(1, _MOST_COSTS // (2 * batch * n_samples * draws.shape[2]))
    return torch.cat([_seed(points, weights, runs, frames) for runs in draws.split(at_once)], 1)


def _seed(points: Tensor, weights: Tensor | None, draws: Tensor, frames: Tensor) -> Tensor:
    (batch, n_samples, _), (n_runs, n_clusters, n_trials) = points.shape, draws.shape
    count, n_parts = batch * n_runs, -(-n_samples // _PART.value)
    costs = frames.new_ones(batch, n_runs, 2, n_trials, n_samples)
    masses = draws.new_zeros(batch, 1, 1, n_parts * _PART.value)
    masses[:, 0, 0, :n_samples] = 1 if weights is None else weights
    totals = masses.view(batch, 1, 1, n_parts, -1).sum(4).repeat(1, n_runs, n_trials, 1)
    candidates = points.new_empty(batch, n_runs, n_clusters, n_trials, dtype=torch.int64)
    winners = candidates.new_empty(batch, n_runs, n_clusters + 1)
    shared = costs, totals, weights, candidates, winners, n_samples, n_clusters, n_runs, n_trials
    strides, layout = launch.layout(points)
    draw = launch.Repeated(seed_draw_kernel, count * n_trials, *shared, draws)
    weigh = launch.Repeated(
        seed_costs_kernel, count * n_parts, *shared, points, frames, *strides, **layout, num_warps=8
    )
    with launch.on(points.device):
        for centre in range(n_clusters):
            draw(centre)
            weigh(centre)
        draw(n_clusters)
    return candidates.gather(3, winners[:, :, 1:, None])[..., 0]
