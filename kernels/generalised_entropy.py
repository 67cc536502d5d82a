"""Computes GEN: the mean over some classes of (p (1 - p))^gamma, with p in [1e-7, 1 - 1e-7].

The winner's 1 - p is the sum of the others, which does not cancel. A row is read twice; unless it
is split, the second time from the cache.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ucl_fast.kernels.row_tiles import (
    FIRST_PASS,
    INF,
    MERGE,
    SECOND_PASS,
    SIZES,
    launch_on_rows,
    load_tile,
    program_part,
    store_part,
)
from ucl_fast.kernels.softmax import SURVEY_FIELDS, merged_sums, survey_in_stage


@triton.jit
def _term(p: tl.tensor, gamma: tl.tensor) -> tl.tensor:
    """Returns (p (1 - p))^gamma, with p kept 1e-7 away from 0 and 1."""
    floor = tl.full((), 1e-7, p.dtype)
    product = tl.maximum(p * (1 - p), floor * (1 - floor))
    logarithm = tl.log2(product) if p.dtype == tl.float64 else libdevice.fast_log2f(product)
    return tl.exp2(gamma * logarithm)


@triton.jit
def _sum_other_classes(
    rows: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    winner: tl.tensor,
    found: tl.tuple,
    gamma: tl.tensor,
    CLASSES: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """Returns the sums of p and of the terms from `begin` to `end`, leaving out the winner."""
    top, share = found[0], 1 / found[3]
    others = tl.zeros(top.shape, top.dtype)
    terms = others
    for first in range(begin, end, CLASSES):
        columns = first + tl.arange(0, CLASSES)[None, :]
        is_rival = (columns < end) & (columns != winner[:, None])
        z = load_tile(rows, first, end, -INF, top.dtype, CLASSES, STEPS)
        p = tl.exp(z - top[:, None]) * share[:, None]
        others += tl.sum(tl.where(is_rival, p, 0), 1)
        terms += tl.sum(tl.where(is_rival, _term(p, gamma), 0), 1)
    return others, terms


@triton.jit(do_not_specialize=[*SIZES, "n_counted"])
def generalised_entropy_kernel(
    logits: tl.tensor,
    parts: tl.tensor,
    n_rows: tl.int64,
    class_units: tl.int32,
    part_units: tl.int32,
    row_units: tl.int64,
    class_stride: tl.int64,
    largest: tl.tensor,
    output: tl.tensor,
    n_counted: tl.int32,
    gamma: tl.float64,
    STAGE: tl.constexpr,
    REAL: tl.constexpr,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    STEPS: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """Runs one stage of GEN on a tile of rows.

    `largest` holds each row's counted logits in falling order, or is None if all count.
    """
    index, begin, end = program_part(class_units, part_units, STAGE, UNIT, ROWS)
    live, power = index < n_rows, gamma.to(REAL)
    rows = logits + index * row_units * UNIT, live, 1 if DENSE else class_stride
    split_row = parts, index, tl.cdiv(class_units, part_units)
    found = survey_in_stage(rows, None, begin, end, split_row, STAGE, REAL, CLASSES, STEPS)
    if STAGE == FIRST_PASS:
        return
    top, winner, _, total = found
    if STAGE == MERGE:
        others, terms = merged_sums(split_row, REAL)
    else:
        others, terms = _sum_other_classes(rows, begin, end, winner, found, power, CLASSES, STEPS)
        if largest is not None:
            counted, last = (largest + index * n_counted, live, 1), tl.minimum(end, n_counted)
            terms = _sum_other_classes(counted, begin, last, winner * 0, found, power, NARROW, 1)[1]
    if STAGE == SECOND_PASS:
        store_part(parts, SURVEY_FIELDS, (others, terms))
        return
    mean = (terms + _term(others, power)) / n_counted.to(REAL)
    is_finite = (tl.abs(top) < INF) & (total == total)
    tl.store(output + index, tl.where(is_finite, mean, float("nan")), live)


def generalised_entropy(logits: Tensor, largest: Tensor, gamma: float, output: Tensor) -> None:
    """Fills `output` with each row's score over the logits in `largest` (n, counted)."""
    n_counted = largest.shape[1]
    launch_on_rows(
        generalised_entropy_kernel,
        logits,
        None if n_counted == logits.shape[1] else largest.contiguous(),
        output,
        n_counted,
        gamma,
        passes=2,
        in_double=8 in (logits.itemsize, output.itemsize),
    )
