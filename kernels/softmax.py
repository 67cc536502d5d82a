"""Finds each row's argmax and softmax denominator, as the first pass of task confidence and GEN.

Task confidence divides each logit by a norm. In float32 the norm's inverse is held as two numbers,
and a fused multiply-add takes the row's maximum off before anything is rounded. So an exponent has
float32's relative precision, however large the logits are.

`divisors` is a pair of arrays by class: for float32 the inverse and what rounding took from it, and
for float64 the norm twice. GEN has None.
"""

import triton
import triton.language as tl

from ucl_fast.kernels.row_tiles import (
    FIRST_PASS,
    INF,
    LAST,
    WHOLE,
    load_parts,
    load_tile,
    store_part,
)

SURVEY_FIELDS = tl.constexpr(4)
_LEAST_EXPONENT = tl.constexpr(-1000.0)  # e^y is 0 in any type, and y e^y is not NaN


@triton.jit
def _load_divisors(
    rows: tl.tuple,
    divisors: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    REAL: tl.constexpr,
    CLASSES: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """Returns the divisors of a tile. Each row loads its own, so that no threads exchange them."""
    if divisors is None:
        pair = tl.full((), 1, REAL), tl.zeros((), REAL)
    else:
        same = tl.zeros(rows[0].shape, tl.int32)
        pair = (
            load_tile((divisors[0] + same, rows[1], 1), first, end, 1, REAL, CLASSES, STEPS),
            load_tile((divisors[1] + same, rows[1], 1), first, end, 0, REAL, CLASSES, STEPS),
        )
    return pair


@triton.jit
def _corrected(z: tl.tensor, divisors: tl.tuple) -> tl.tensor:
    """Returns z / norm, to the precision of the type of `z`."""
    return z / divisors[0] if z.dtype == tl.float64 else z * divisors[0]


@triton.jit
def exponents(z: tl.tensor, divisors: tl.tuple, top: tl.tensor) -> tl.tensor:
    """Returns z / norm - top. A NaN stays one."""
    top = tl.where(top == -INF, 0, top)
    if z.dtype == tl.float64:
        rough = _corrected(z, divisors) - top
        y = rough
    else:
        rough = tl.fma(z, divisors[0], -top)
        y = tl.fma(z, divisors[1], rough)
    return tl.where(rough < _LEAST_EXPONENT, _LEAST_EXPONENT, y)


@triton.jit
def survey(
    rows: tl.tuple,
    divisors: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    REAL: tl.constexpr,
    CLASSES: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """Returns each row's maximum, its first place, the second largest value, and the sum of e^y.

    The sum is NaN for a row with a NaN or with +inf, and 0 for one that is all -inf.
    """
    total = tl.zeros(rows[0].shape, REAL)
    top, second = total - INF, total - INF
    winner = tl.zeros(rows[0].shape, tl.int32) + begin
    for first in range(begin, end, CLASSES):
        columns = first + tl.arange(0, CLASSES)[None, :]
        z = load_tile(rows, first, end, -INF, REAL, CLASSES, STEPS)
        pair = _load_divisors(rows, divisors, first, end, REAL, CLASSES, STEPS)
        values = _corrected(z, pair)
        tile_top = tl.max(values, 1)
        tile_winner = tl.min(tl.where(values == tile_top[:, None], columns, LAST), 1)
        tile_second = tl.max(tl.where(columns == tile_winner[:, None], -INF, values), 1)
        second = tl.maximum(tl.maximum(second, tile_second), tl.minimum(top, tile_top))
        old_top, top = top, tl.maximum(top, tile_top)
        winner = tl.where(top > old_top, tile_winner, winner)
        total *= tl.exp(old_top - tl.where(top == -INF, 0, top))
        total += tl.sum(tl.exp(exponents(z, pair, top[:, None])), 1)
    return top, winner, second, total


@triton.jit
def _merged_survey(row: tl.tuple, REAL: tl.constexpr) -> tl.tuple:
    """Returns the `survey` of a whole row, from those of its parts."""
    tops, winners = load_parts(row, 0, -INF).to(REAL), load_parts(row, 1, LAST).to(tl.int32)
    top = tl.max(tops, 1)
    winner = tl.min(tl.where(tops == top[:, None], winners, LAST), 1)
    seconds = tl.where(winners == winner[:, None], load_parts(row, 2, -INF).to(REAL), tops)
    shifts = tl.exp(tops - tl.where(top == -INF, 0, top)[:, None])
    return top, winner, tl.max(seconds, 1), tl.sum(load_parts(row, 3, 0).to(REAL) * shifts, 1)


@triton.jit
def survey_in_stage(
    rows: tl.tuple,
    divisors: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    split_row: tl.tuple,
    STAGE: tl.constexpr,
    REAL: tl.constexpr,
    CLASSES: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """Returns the `survey` of whole rows. A split row's first pass only stores its part's."""
    if STAGE == WHOLE or STAGE == FIRST_PASS:  # noqa: SIM109 - Triton has no `in`
        found = survey(rows, divisors, begin, end, REAL, CLASSES, STEPS)
    else:
        found = _merged_survey(split_row, REAL)
    if STAGE == FIRST_PASS:
        store_part(split_row[0], 0, found)
    return found


@triton.jit
def merged_sums(split_row: tl.tuple, REAL: tl.constexpr) -> tl.tuple:
    """Adds up the two sums that the second pass left for each part."""
    first = tl.sum(load_parts(split_row, SURVEY_FIELDS, 0).to(REAL), 1)
    return first, tl.sum(load_parts(split_row, SURVEY_FIELDS + 1, 0).to(REAL), 1)
