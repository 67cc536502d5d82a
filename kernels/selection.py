"""Finds each row's k-th largest value, and what lies above it, from about one read of the row.

A short row is held in registers. The k-th largest is found there by bisection, from counts of the
values that are at least a guess.

A long row is cut down first. A sample gives two pivots that almost surely enclose the k-th largest.
One pass counts and sums what lies outside them, and copies the few values between them to scratch
memory, where the bisection then runs. If the pivots miss, it runs on the row itself, which gives
the same answer after some thirty reads.
"""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.row_tiles import INF, any_of, load_tile
from ucl_fast.kernels.tiles import selection_tile

_COPIED = 1 << 26  # the most values of a strided input that are made contiguous at once
_SCRATCH_SHARE = tl.constexpr(6)  # a row's scratch memory holds one value in so many


@triton.constexpr_function
def _key_type(real: Any) -> Any:
    return tl.int64 if real.primitive_bitwidth == 64 else tl.int32


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Inverts the magnitude bits of negative numbers, which maps float order to integer order."""
    return tl.where(bits < 0, bits ^ 2 ** (bits.dtype.primitive_bitwidth - 1) - 1, bits)


@triton.jit
def key_of(value: tl.tensor) -> tl.tensor:
    """Returns signed integers that are in the order of the values."""
    return _flip_negatives(value.to(_key_type(value.dtype), bitcast=True))


@triton.jit
def value_of(key: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    """Returns the value that has this key, as the inverse of `key_of`."""
    return _flip_negatives(key).to(REAL, bitcast=True)


@triton.jit
def _over_row(
    row: tl.tuple, reduce: tl.constexpr, join: tl.constexpr, operands: tl.tuple
) -> tl.tuple:
    """Reduces a row: the values `held` in registers, and then any that follow them in memory.

    Tiles are padded with NaN, which comparisons, minima and maxima all ignore.
    """
    held, rest, count = row
    HELD: tl.constexpr = held.shape[1]
    result = reduce(held, operands)
    if rest is not None:
        for first in range(HELD, count, HELD // 4):
            tile = load_tile(rest, first, count, float("nan"), held.dtype, HELD // 4, 1)
            result = join(result, reduce(tile, operands))
    return result


@triton.jit
def _extremes(x: tl.tensor, operands: tl.tuple) -> tl.tuple:
    """Returns the least value that is at least `given[0]`, and the largest."""
    return tl.min(tl.where(x >= operands[0][:, None], x, INF), 1), tl.max(x, 1)


@triton.jit
def _join_extremes(one: tl.tuple, other: tl.tuple) -> tl.tuple:
    return tl.minimum(one[0], other[0]), tl.maximum(one[1], other[1])


@triton.jit
def _count_from(x: tl.tensor, operands: tl.tuple) -> tl.tensor:
    """Returns how many values of each row are at least `given[0]`."""
    return tl.sum((x >= operands[0][:, None]).to(tl.int32), 1)


@triton.jit
def _join_counts(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return one + other


@triton.jit
def _summands(x: tl.tensor, POSITIVE: tl.constexpr) -> tl.tensor:
    """Returns the values in float64, with 0 for padding and, with POSITIVE, for negative ones."""
    return (tl.maximum(x, 0) if POSITIVE else tl.where(x == x, x, 0)).to(tl.float64)


@triton.jit
def _sums(x: tl.tensor, operands: tl.tuple) -> tl.tuple:
    """Returns the count and the sum of the values above a bound, and of the finite ones."""
    is_above, wide = x > operands[0][:, None], _summands(x, operands[1])
    return (
        tl.sum(is_above.to(tl.int32), 1),
        tl.sum(tl.where(is_above, wide, 0), 1),
        tl.sum((tl.abs(x) < INF).to(tl.int32), 1),
        tl.sum(wide, 1),
    )


@triton.jit
def _join_sums(one: tl.tuple, other: tl.tuple) -> tl.tuple:
    return one[0] + other[0], one[1] + other[1], one[2] + other[2], one[3] + other[3]


@triton.jit
def _kth_largest(row: tl.tuple, k: tl.tensor) -> tl.tensor:
    """Returns each row's k-th largest value, by bisection on the values' keys.

    At least k values are at or above `low` throughout. With exactly k, the search ends early.
    """
    REAL: tl.constexpr = row[0].dtype
    least, most = _over_row(row, _extremes, _join_extremes, (tl.full(k.shape, -INF, REAL),))
    low, high = key_of(least), key_of(most)
    while any_of(low < high):
        # The guess is the mean of the two keys, rounded up.
        guess = tl.where(low < high, (low | high) - ((low ^ high) >> 1), low)
        count = _over_row(row, _count_from, _join_counts, (value_of(guess, REAL),))
        low = tl.where(count >= k, guess, low)
        high = tl.where(count > k, high, tl.where(count == k, guess, guess - 1))
    return _over_row(row, _extremes, _join_extremes, (value_of(low, REAL),))[0]


@triton.jit
def _pivots(
    start: tl.tensor, d: tl.tensor, k: tl.tensor, REAL: tl.constexpr, HELD: tl.constexpr
) -> tl.tuple:
    """Returns the values of a sample that lie four standard deviations to either side of rank k."""
    size, draws = tl.minimum(d // 4, HELD), tl.arange(0, HELD)[None, :]
    # One value from each of `size` equal stretches, at a place that no period of the row follows.
    jitter = (draws.to(tl.uint32) * 0x9E3779B1) ^ (draws * draws).to(tl.uint32) * 0x85EBCA6B
    places = tl.umulhi(jitter, (d // size).to(tl.uint32)) + draws.to(tl.int64) * d // size
    sample = tl.load(start[:, None] + places, draws < size, float("nan")).to(REAL)
    share = k.to(tl.float32) / d.to(tl.float32)
    margin = 4 * tl.sqrt(tl.abs(size * share * (1 - share))) + 8
    low, high = tl.full(k.shape, -INF, REAL), tl.full(k.shape, INF, REAL)
    for side in range(-1, 2, 2):
        rank = (size * share + side * margin).to(tl.int32)
        pivot = _kth_largest((sample, None, size), rank)
        high = tl.where((side < 0) & (rank >= 1), pivot, high)
        low = tl.where((side > 0) & (rank <= size), pivot, low)
    return low, high


@triton.jit
def _sift(
    row: tl.tuple,
    d: tl.tensor,
    pivots: tl.tuple,
    scratch: tl.tensor,
    POSITIVE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Copies the values between the pivots to `scratch`, as far as it has room.

    Returns `_sums` for the upper pivot; and how many values equal that one, lie between the two,
    and are at or above the lower one.
    """
    low, high = pivots[0][:, None], pivots[1][:, None]
    n_above = tl.zeros((1, COLUMNS), tl.int32)
    n_finite, n_at_high, n_from_low = n_above, n_above, n_above
    above = tl.zeros((1, COLUMNS), tl.float64)
    total, n_between = above, tl.zeros((1,), tl.int32)
    for first in range(0, d, COLUMNS):
        x = load_tile(row, first, d, float("nan"), low.dtype, COLUMNS, 1)
        wide = _summands(x, POSITIVE)
        total += wide
        above += tl.where(x > high, wide, 0)
        n_above += (x > high).to(tl.int32)
        n_finite += (tl.abs(x) < INF).to(tl.int32)
        n_at_high += (x == high).to(tl.int32)
        n_from_low += (x >= low).to(tl.int32)
        is_between = (x > low) & (x < high)
        places = n_between[:, None] + tl.cumsum(is_between.to(tl.int32), 1) - 1
        tl.store(scratch[:, None] + places, x, is_between & (places < d // _SCRATCH_SHARE))
        n_between += tl.sum(is_between.to(tl.int32), 1)
    sums = tl.sum(n_above, 1), tl.sum(above, 1), tl.sum(n_finite, 1), tl.sum(total, 1)
    return sums, tl.sum(n_at_high, 1), n_between, tl.sum(n_from_low, 1)


@triton.jit
def _select_in_long_row(
    row: tl.tuple,
    d: tl.tensor,
    k: tl.tensor,
    scratch: tl.tensor,
    POSITIVE: tl.constexpr,
    REAL: tl.constexpr,
    HELD: tl.constexpr,
) -> tl.tuple:
    """Returns the k-th largest value and the `_sums` above it, for a row too long for registers."""
    scratch += tl.program_id(0).to(tl.int64) * (d // _SCRATCH_SHARE) + tl.arange(0, 1)
    low, high = _pivots(row[0], d, k, REAL, HELD)
    outer, n_at_high, n_between, n_from_low = _sift(
        row, d, (low, high), scratch, POSITIVE, HELD // 4
    )
    tl.debug_barrier()  # the scratch memory is written before it is read
    is_hit = (outer[0] < k) & (k <= n_from_low) & (n_between <= d // _SCRATCH_SHARE)
    rank = tl.where(is_hit, k - outer[0] - n_at_high, k)
    rest = tl.where(is_hit, scratch, row[0]), row[1], 1
    count = tl.max(tl.where(outer[2] < d, 0, tl.where(is_hit, n_between, d)))
    candidates = load_tile(rest, 0, count, float("nan"), REAL, HELD, 1), rest, count
    bound = _kth_largest(candidates, rank)
    bound = tl.where(rank <= 0, high, tl.where(rank > count, low, bound))
    inner = _over_row(candidates, _sums, _join_sums, (bound, POSITIVE))
    n_at_high = tl.where(bound < high, n_at_high, 0)
    at_high = tl.where(n_at_high > 0, n_at_high * _summands(high, POSITIVE), 0)
    n_above = inner[0] + tl.where(is_hit, outer[0] + n_at_high, 0)
    above = inner[1] + tl.where(is_hit, outer[1] + at_high, 0)
    return bound, (n_above, above, outer[2], outer[3])


@triton.jit
def select(
    rows: tl.tuple,
    d: tl.tensor,
    k: tl.tensor,
    scratch: tl.tensor,
    POSITIVE: tl.constexpr,
    REAL: tl.constexpr,
    HELD: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """Returns each row's k-th largest, how many values lie above it, their sum, and the row's sum.

    The first is NaN for a row that is not finite. With POSITIVE, negative values add nothing to the
    sums. A row of over HELD values needs `scratch`, and is alone in its program.
    """
    if scratch is None:
        held = load_tile(rows, 0, d, float("nan"), REAL, HELD, STEPS)
        bound = _kth_largest((held, None, d), k)
        sums = _sums(held, (bound, POSITIVE))
    else:
        bound, sums = _select_in_long_row(rows, d, k, scratch, POSITIVE, REAL, HELD)
    return tl.where(sums[2] == d, bound, float("nan")), sums[0], sums[1], sums[3]


def dense_blocks(rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields the rows with their values side by side, which may take a copy of a block of them."""
    if rows.stride(1) == 1:
        yield slice(None), rows
        return
    step = max(1, _COPIED // rows.shape[1])
    for first in range(0, len(rows), step):
        yield slice(first, first + step), rows[first : first + step].contiguous()


def launch_selections(kernel: Any, rows: Tensor, count: int, *args: Any, **constants: Any) -> None:
    """Runs a kernel that makes `count` selections in dense rows.

    It takes the rows, the scratch memory, `count`, the rows' length and stride, and then `args`.
    """
    d = rows.shape[1]
    unit = launch.alignment(rows.itemsize, d, rows.stride(0))
    tile = selection_tile(d, rows.itemsize, unit)
    scratch = rows.new_empty(count, d // _SCRATCH_SHARE.value) if d > tile.held else None
    launch.launch(
        kernel,
        -(-count // tile.rows),
        *(rows, scratch, count, d // unit, rows.stride(0) // unit, *args),
        **constants,
        UNIT=unit,
        ROWS=tile.rows,
        HELD=tile.held,
        STEPS=tile.steps,
        num_warps=tile.num_warps,
    )
