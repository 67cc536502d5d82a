"""Screens the candidates of k-means++ on codes of one byte a value.

A row is centred, scaled, and rounded to whole steps of 1/127 of its largest value; its error is the
length of what the rounding took. One tensor-core product gives the distance between two rounded
rows, and the true one differs from that by at most their two errors. This proves, for most rows,
that a candidate is not their nearest centre, and those need not be read in full.

The same distances say about how much each candidate would gain. A candidate is dropped if its gain
is surely below another's. For that, the error counts only as far as it is likely to point along
the line between the two rows. Were that ever too little, a nearly as good candidate would win.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ucl_fast.kernels import launch
from ucl_fast.kernels.codes import ROWS, frame_of, load_centre, load_rows, pitch
from ucl_fast.kernels.tiles import slice_width

SCREENED = tl.constexpr(256)  # the rows that one program screens
# The candidates in one product. Each has one bit of a row's flags, which later ones share.
TRIALS = tl.constexpr(8)
_WHOLE = tl.constexpr(2.0**60)  # gains are added in fixed point, where this is the whole cost


class ByteCodes(NamedTuple):
    """Holds the int8 codes of points (batch, n, d), and three numbers for each row."""

    codes: Tensor
    steps: Tensor
    errors: Tensor
    squares: Tensor
    """The rounded row's squared length."""


@triton.jit(do_not_specialize=["n_rows", *launch.LAYOUT])
def byte_codes_kernel(
    points: tl.tensor,
    frames: tl.tensor,
    codes: tl.tensor,
    steps: tl.tensor,
    errors: tl.tensor,
    squares: tl.tensor,
    n_rows: tl.int64,
    feature_units: tl.int32,
    batch_units: tl.int64,
    row_units: tl.int64,
    stride: tl.int64,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Writes the fields of `ByteCodes` for ROWS rows.

    The step and the error are rounded up to bfloat16, since every centre reads them again.
    """
    d, stride = feature_units * UNIT, 1 if DENSE else stride
    tiles = tl.cdiv(n_rows, ROWS)
    problem = (tl.program_id(0) // tiles).to(tl.int64)
    index = (tl.program_id(0) % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, place = index < n_rows, problem * n_rows + index
    rows = points + (problem * batch_units + index * row_units) * UNIT, live, stride, d
    frame = frame_of(frames, problem, d)
    largest = tl.zeros((ROWS, SLICE), tl.float32)
    square, lost = largest, largest
    for first in range(0, d, SLICE):
        largest = tl.maximum(largest, tl.abs(_centred(rows, frame, first, SLICE)))
    step = tl.maximum(tl.max(largest, 1) * (1.01 / 127), 1e-30).to(tl.bfloat16).to(tl.float32)
    for first in range(0, d, SLICE):
        v, features = _centred(rows, frame, first, SLICE), first + tl.arange(0, SLICE)[None, :]
        code = libdevice.rint(v * (1 / step)[:, None])
        at = codes + place[:, None] * pitch(d) + features
        tl.store(at, code.to(tl.int8), live[:, None] & (features < pitch(d)))
        rounded = code * step[:, None]
        square += rounded * rounded
        lost += (v - rounded) * (v - rounded)
    tl.store(steps + place, step, live)
    tl.store(errors + place, 1.01 * tl.sqrt(tl.sum(lost, 1)) + 1e-15, live)
    tl.store(squares + place, tl.sum(square, 1), live)


@triton.jit
def _centred(rows: tl.tuple, frame: tl.tensor, first: tl.int32, SLICE: tl.constexpr) -> tl.tensor:
    """Returns SLICE features of the rows from `first` on, centred and scaled by the frame."""
    starts, live, stride, d = rows
    gain = tl.load(frame + d)
    x = load_rows(starts, live, stride, first, d, SLICE, gain.dtype)
    return ((x - load_centre(frame, first, d, SLICE)) * gain).to(tl.float32)


@triton.jit(do_not_specialize=["n_samples", "n_clusters", "n_runs", "n_trials", "d", "centre"])
def seed_screen_kernel(
    costs: tl.tensor,
    weights: tl.tensor,
    candidates: tl.tensor,
    winners: tl.tensor,
    leasts: tl.tensor,
    flags: tl.tensor,
    gains: tl.tensor,
    codes: tl.tensor,
    steps: tl.tensor,
    errors: tl.tensor,
    squares: tl.tensor,
    n_samples: tl.int64,
    n_clusters: tl.int32,
    n_runs: tl.int32,
    n_trials: tl.int32,
    d: tl.int32,
    centre: tl.int32,
    SLICE: tl.constexpr,
) -> None:
    """Flags the rows that each candidate may be nearest to, and sums bounds on its gain.

    The runs of one part are side by side, so that all but one find its codes in the cache.
    """
    count = tl.num_programs(0) // tl.cdiv(n_samples, SCREENED)
    run = (tl.program_id(0) % count).to(tl.int64)
    rows = (tl.program_id(0) // count).to(tl.int64) * SCREENED + tl.arange(0, SCREENED)
    live, first_row = rows < n_samples, run // n_runs * n_samples
    best = tl.load(winners + run * (n_clusters + 1) + centre)
    closest = tl.load(
        costs + ((run * 2 + centre % 2) * n_trials + best) * n_samples + rows, live, 0
    )
    least = tl.load(leasts + run)
    mass = closest * tl.where(least > 0, 1 / least, 0)  # its share of all the cost
    if weights is not None:
        mass *= tl.load(weights + first_row + rows, live, 0)
    closest = tl.maximum(closest.to(tl.float32), 1e-30)[:, None]
    worth = mass.to(tl.float32)[:, None] / closest
    step = tl.load(steps + first_row + rows, live, 0).to(tl.float32)[:, None]
    error = tl.load(errors + first_row + rows, live, 0).to(tl.float32)[:, None]
    square = tl.load(squares + first_row + rows, live, 0)[:, None]
    # A random direction in d dimensions has about 1 / sqrt(d) of its length along a given line.
    likely_share = tl.minimum(1, 3 * tl.rsqrt(d.to(tl.float32)))

    nearer, lanes = tl.zeros((SCREENED,), tl.int32), tl.arange(0, TRIALS)
    for first_trial in range(0, n_trials, TRIALS):
        real = first_trial + lanes < n_trials
        trials = (run * n_clusters + centre) * n_trials + first_trial + lanes
        chosen = first_row + tl.load(candidates + trials, real, 0)
        dots = tl.zeros((SCREENED, TRIALS), tl.float32)
        for first in range(0, d, SLICE):
            x = load_rows(
                codes + (first_row + rows) * pitch(d), live, 1, first, pitch(d), SLICE, tl.float16
            )
            c = load_rows(codes + chosen * pitch(d), real, 1, first, pitch(d), SLICE, tl.float16)
            dots = tl.dot(x, tl.trans(c), dots)
        sizes = square + tl.load(squares + chosen)[None, :]
        estimate = sizes - 2 * step * tl.load(steps + chosen).to(tl.float32)[None, :] * dots
        reach = error + tl.load(errors + chosen).to(tl.float32)[None, :]
        rounding = sizes * ((d + 128) * 2.0**-23)
        along = 2 * reach * tl.sqrt(tl.abs(estimate) + rounding)
        across = reach * reach + rounding
        # A row that has left float32's range gives NaN, which counts as unknown in each of these.
        is_further = (estimate - along - across > closest) | ~real[None, :]
        nearer |= tl.sum(tl.where(is_further, 0, 1 << lanes[None, :]), 1)
        doubt = likely_share * along + across
        low = worth * (closest - tl.minimum(estimate + doubt, closest))
        high = worth * (closest - tl.minimum(tl.maximum(estimate - doubt, 0), closest))
        ends = tl.join(tl.sum(low, 0) * (1 - 1e-4), tl.sum(high, 0) * (1 + 1e-4) + 1 / _WHOLE)
        at = gains + 2 * trials[:, None] + tl.arange(0, 2)[None, :]
        tl.atomic_add(at, (ends * _WHOLE).to(tl.int64), real[:, None], sem="relaxed")
    tl.store(flags + run * n_samples + rows, nearer.to(tl.int8), live)


@triton.jit
def least_best_gain(gains: tl.tensor, first_trial: tl.tensor, n_trials: tl.int32) -> tl.tensor:
    """Returns a lower bound on the gain of the best of a centre's candidates."""
    bar = tl.zeros((), tl.int64)
    for trial in range(n_trials):
        bar = tl.maximum(bar, tl.load(gains + 2 * (first_trial + trial)))
    return bar


@triton.jit
def may_be_best(gains: tl.tensor, trial: tl.tensor, bar: tl.tensor) -> tl.tensor:
    """Returns whether the upper bound on a candidate's gain reaches `bar`."""
    return tl.load(gains + 2 * trial + 1) >= bar


def byte_codes(points: Tensor, frames: Tensor) -> ByteCodes:
    """Encodes `points` (batch, n, d) with one byte a value."""
    batch, n_rows, d = points.shape
    coded = ByteCodes(
        codes=points.new_empty(batch, n_rows, pitch.fn(d), dtype=torch.int8),
        steps=points.new_empty(batch, n_rows, dtype=torch.bfloat16),
        errors=points.new_empty(batch, n_rows, dtype=torch.bfloat16),
        squares=points.new_empty(batch, n_rows, dtype=torch.float32),
    )
    layout, alignment = launch.layout(points)
    launch.launch(
        byte_codes_kernel,
        batch * -(-n_rows // ROWS.value),
        *(points, frames, *coded, n_rows, *layout),
        **alignment,
        SLICE=slice_width(d),
    )
    return coded
