"""Finds the values of given ranks in each row.

One program selects in a row of moderate length. A very long row, such as all of a matrix, is shared
among programs by radix selection. Each launch counts the next eleven bits of the values that agree
with the answer so far, and the counts tell the next launch those bits of the answer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.row_tiles import INF, any_of
from ucl_fast.kernels.selection import dense_blocks, key_of, launch_selections, select, value_of

LONGEST_FOR_ONE_PROGRAM = 1 << 17
_DIGIT = tl.constexpr(11)
_BINS = tl.constexpr(1 << _DIGIT.value)
_TILE = tl.constexpr(4096)
_LEAST_PART, _MOST_PARTS = 8 * _TILE.value, 1024


@triton.jit(do_not_specialize=["count", "value_units", "row_units", "n_ranks"])
def ranked_kernel(
    values: tl.tensor,
    scratch: tl.tensor,
    count: tl.int64,
    value_units: tl.int32,
    row_units: tl.int64,
    ranks: tl.tensor,
    output: tl.tensor,
    n_ranks: tl.int32,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    HELD: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Writes ROWS elements of the output, each of which is one rank in one row."""
    REAL: tl.constexpr = output.dtype.element_ty
    places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = values + places // n_ranks * row_units * UNIT, places < count, 1
    k = tl.load(ranks + places % n_ranks).to(tl.int32)
    found = select(rows, value_units * UNIT, k, scratch, False, REAL, HELD, STEPS)[0]
    tl.store(output + places, found, places < count)


@triton.jit
def _digits(x: tl.tensor, turn: tl.tensor) -> tl.tuple:
    """Returns the bits that earlier turns counted, and the next ones. Large values come first."""
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    keys = (key_of(x) ^ 2 ** (BITS - 1) - 1).to(
        tl.uint64 if BITS == 64 else tl.uint32, bitcast=True
    )
    turn = turn.to(keys.dtype)
    digits = keys << turn * _DIGIT >> BITS - _DIGIT
    return keys >> 1 >> BITS - 1 - turn * _DIGIT, digits.to(tl.int32)


@triton.jit
def _digits_so_far(
    counts: tl.tensor, k: tl.tensor, turns: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Returns the answer's leading bits, from the counts of the first turns."""
    prefix, bins = tl.zeros((), tl.uint64), tl.arange(0, _BINS)
    for turn in range(turns):
        sizes = tl.load(counts + turn * _BINS + bins)
        is_passed = tl.cumsum(sizes, 0) < k
        k -= tl.sum(tl.where(is_passed, sizes, 0))
        width = tl.minimum(_DIGIT, BITS - turn * _DIGIT).to(tl.uint64)
        prefix = prefix << width | tl.sum(is_passed.to(tl.int32)).to(tl.uint64) >> _DIGIT - width
    return prefix


@triton.jit(do_not_specialize=["value_units", "part_units", "row_units", "n_ranks", "turn"])
def radix_count_kernel(
    values: tl.tensor,
    ranks: tl.tensor,
    counts: tl.tensor,
    output: tl.tensor,
    value_units: tl.int64,
    part_units: tl.int64,
    row_units: tl.int64,
    n_ranks: tl.int32,
    turn: tl.int32,
    TURNS: tl.constexpr,
    UNIT: tl.constexpr,
) -> None:
    """Counts one digit's values in one part of a row, for one rank.

    A row that is not finite gets NaN as its output.
    """
    REAL: tl.constexpr = output.dtype.element_ty
    # The ranks of one part run side by side, so that all but one find it in the cache.
    rank, part = tl.program_id(0) % n_ranks, (tl.program_id(0) // n_ranks).to(tl.int64)
    n_parts = tl.cdiv(value_units, part_units)
    place, begin = part // n_parts * n_ranks + rank, part % n_parts * part_units
    values += (part // n_parts * row_units + begin) * UNIT
    counts += place * TURNS * _BINS
    prefix = _digits_so_far(counts, tl.load(ranks + rank), turn, REAL.primitive_bitwidth)
    sizes, is_bad = tl.zeros((_BINS,), tl.int32), tl.zeros((_TILE,), tl.int1)
    length = tl.minimum(part_units, value_units - begin).to(tl.int32) * UNIT
    for first in range(0, length, _TILE):
        columns = first + tl.arange(0, _TILE)
        x = tl.load(values + columns, columns < length, 0).to(REAL)
        leading, digits = _digits(x, turn)
        sizes += tl.histogram(
            digits, _BINS, (columns < length) & (leading == prefix.to(leading.dtype))
        )
        is_bad |= ~(tl.abs(x) < INF)
    at = counts + turn * _BINS + tl.arange(0, _BINS)
    tl.atomic_add(at, sizes.to(tl.int64), sizes > 0, sem="relaxed")
    tl.store(output + place, float("nan"), any_of(is_bad))


@triton.jit(do_not_specialize=["n_ranks"])
def radix_answer_kernel(
    ranks: tl.tensor, counts: tl.tensor, output: tl.tensor, n_ranks: tl.int32, TURNS: tl.constexpr
) -> None:
    """Turns the counts of all digits into one output, unless that is already NaN."""
    REAL: tl.constexpr = output.dtype.element_ty
    BITS: tl.constexpr = REAL.primitive_bitwidth
    place = tl.program_id(0).to(tl.int64)
    so_far, k = tl.load(output + place), tl.load(ranks + place % n_ranks)
    bits = _digits_so_far(counts + place * TURNS * _BINS, k, TURNS, BITS)
    key = bits.to(tl.int64 if BITS == 64 else tl.int32) ^ 2 ** (BITS - 1) - 1
    tl.store(output + place, value_of(key, REAL), so_far == 0)


def _select_by_radix(rows: Tensor, ranks: Tensor, output: Tensor) -> None:
    """Fills `output` by radix selection, with one launch for each digit."""
    d, turns = rows.shape[1], -(-8 * output.itemsize // _DIGIT.value)
    unit = launch.alignment(rows.itemsize, d, rows.stride(0) * (len(rows) > 1))
    part = _LEAST_PART * -(-d // (_LEAST_PART * _MOST_PARTS))
    counts = rows.new_zeros(*output.shape, turns, _BINS.value, dtype=torch.int64)
    sizes = d // unit, part // unit, rows.stride(0) // unit, len(ranks)
    output.zero_()
    for turn in range(turns):
        launch.launch(
            radix_count_kernel,
            output.numel() * -(-d // part),
            *(rows, ranks, counts, output, *sizes, turn),
            TURNS=turns,
            UNIT=unit,
            num_warps=8,
        )
    launch.launch(
        radix_answer_kernel, output.numel(), ranks, counts, output, len(ranks), TURNS=turns
    )


def ranked(rows: Tensor, ranks: Tensor, output: Tensor) -> None:
    """Fills `output` (rows, ranks). Rank 1 is a row's largest value."""
    for at, x in dense_blocks(rows):
        if rows.shape[1] > LONGEST_FOR_ONE_PROGRAM:
            _select_by_radix(x, ranks, output[at])
        else:
            launch_selections(ranked_kernel, x, len(x) * len(ranks), ranks, output[at], len(ranks))
