"""Computes task confidence: max softmax(z / |W|), over the winning task's entropy plus 1e-5.

Beside that 1e-5, five right digits need the entropy to within 1e-10. With y taken from the winner,
R the sum of e^y over the task's other classes and W that of -y e^y, the entropy is
log1p(R) + W / (1 + R). No term is negative, so nothing cancels, and float32 is enough. Rows whose
winner float32 cannot name, or that leave its range, are done again in float64.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ucl_fast.kernels import launch
from ucl_fast.kernels.row_tiles import (
    FIRST_PASS,
    INF,
    MERGE,
    SECOND_PASS,
    SIZES,
    any_of,
    launch_on_rows,
    program_part,
    store_part,
)
from ucl_fast.kernels.softmax import (
    SURVEY_FIELDS,
    exponents,
    merged_sums,
    survey,
    survey_in_stage,
)

_BLOCK = tl.constexpr(256)


@triton.jit(do_not_specialize=["n_classes"])
def divisors_kernel(
    norms: tl.tensor, checked: tl.tensor, inverses: tl.tensor, rests: tl.tensor, n_classes: tl.int32
) -> None:
    """Fills the `divisors` of softmax.py for both types, with NaN for a norm out of range."""
    classes = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    real = classes < n_classes
    norm = tl.load(norms + classes, real, 1)
    norm = tl.where((norm > 0) & (norm < INF), norm, float("nan"))
    inverse = (1 / norm).to(tl.float32)
    inverse = tl.where((inverse > 2.0**-40) & (inverse < 2.0**40), inverse, float("nan"))
    tl.store(checked + classes, norm, real)
    tl.store(inverses + classes, inverse, real)
    tl.store(rests + classes, 1 / norm - inverse, real)


@triton.jit
def _exponents_at(
    rows: tl.tuple, divisors: tl.tuple, columns: tl.tensor, inside: tl.tensor, top: tl.tensor
) -> tl.tensor:
    """Returns z / norm - top in each row's own columns."""
    starts, live, stride = rows
    inside &= live[:, None]
    z = tl.load(starts[:, None] + columns.to(tl.int64) * stride, inside, -INF).to(top.dtype)
    pair = tl.load(divisors[0] + columns, inside, 1), tl.load(divisors[1] + columns, inside, 0)
    return exponents(z, pair, top[:, None])


@triton.jit
def _winning_task(
    rows: tl.tuple, divisors: tl.tuple, tasks: tl.tensor, found: tl.tuple
) -> tl.tuple:
    """Returns where the winner's task begins and ends, and the winner's exponent, near 0."""
    top, winner = found[0], found[1][:, None]
    lead = tl.reshape(_exponents_at(rows, divisors, winner, winner >= 0, top), top.shape)
    return tl.load(tasks + 2 * found[1]), tl.load(tasks + 2 * found[1] + 1), lead


@triton.jit
def _task_sums(
    rows: tl.tuple,
    divisors: tl.tuple,
    found: tl.tuple,
    task: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    NARROW: tl.constexpr,
) -> tl.tuple:
    """Returns R and W over the classes from `begin` to `end`. Their logits are still cached."""
    top, winner, lead = found[0], found[1], task[2]
    begin, end = tl.maximum(task[0], begin), tl.minimum(task[1], end)
    others = tl.zeros((top.shape[0], NARROW), top.dtype)
    weighted = others
    for first in range(0, tl.max(end - begin), NARROW):
        columns = begin[:, None] + first + tl.arange(0, NARROW)[None, :]
        is_rival = (columns < end[:, None]) & (columns != winner[:, None])
        y = _exponents_at(rows, divisors, columns, is_rival, top) - lead[:, None]
        others += tl.exp(y)
        weighted -= y * tl.exp(y)
    return tl.sum(others, 1), tl.sum(weighted, 1)


@triton.jit
def _confidence(found: tl.tuple, task: tl.tuple, sums: tl.tuple) -> tl.tensor:
    """Returns the confidence, from the row's `survey`, its winning task, and the sums R and W."""
    top, total, size = found[0], found[3], task[1] - task[0]
    nats = libdevice.log1p(sums[0]) + sums[1] / (1 + sums[0])
    entropy = tl.where(size == 1, 1, nats / tl.log(size.to(top.dtype)))
    confidence = tl.exp(task[2]) / (total * (entropy + tl.full((), 1e-5, top.dtype)))
    return tl.where(tl.abs(top) < INF, confidence, float("nan"))


@triton.jit(do_not_specialize=SIZES)
def task_confidence_kernel(
    logits: tl.tensor,
    parts: tl.tensor,
    n_rows: tl.int64,
    class_units: tl.int32,
    part_units: tl.int32,
    row_units: tl.int64,
    class_stride: tl.int64,
    norms: tl.tensor,
    inverses: tl.tensor,
    rests: tl.tensor,
    tasks: tl.tensor,
    output: tl.tensor,
    STAGE: tl.constexpr,
    REAL: tl.constexpr,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    STEPS: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """Runs one stage of task confidence on a tile of rows."""
    index, begin, end = program_part(class_units, part_units, STAGE, UNIT, ROWS)
    live = index < n_rows
    rows = logits + index * row_units * UNIT, live, 1 if DENSE else class_stride
    split_row = parts, index, tl.cdiv(class_units, part_units)
    divisors = (norms, norms) if tl.float64 == REAL else (inverses, rests)
    found = survey_in_stage(rows, divisors, begin, end, split_row, STAGE, REAL, CLASSES, STEPS)
    if STAGE == FIRST_PASS:
        return
    task = _winning_task(rows, divisors, tasks, found)
    if STAGE == MERGE:
        sums = merged_sums(split_row, REAL)
    else:
        sums = _task_sums(rows, divisors, found, task, begin, end, NARROW)
    if STAGE == SECOND_PASS:
        store_part(parts, SURVEY_FIELDS, sums)
        return
    confidence = _confidence(found, task, sums)
    if tl.float32 == REAL:
        # A corrected logit is off by under 2^-22 of itself, and its exponent by 2^-46 of it.
        top, second = found[0], found[2]
        is_clear = (top - second > tl.abs(top) * 2.0**-21 + 1e-30) & (tl.abs(top) < 2.0**20)
        is_doubtful = live & ~(is_clear & (confidence == confidence))
        if any_of(is_doubtful):
            wide = survey(rows, (norms, norms), begin, end, tl.float64, NARROW, 1)
            its_task = _winning_task(rows, (norms, norms), tasks, wide)
            its_sums = _task_sums(rows, (norms, norms), wide, its_task, begin, end, NARROW)
            exact = _confidence(wide, its_task, its_sums)
            confidence = tl.where(is_doubtful, exact.to(REAL), confidence)
    tl.store(output + index, confidence, live)


def task_confidence(logits: Tensor, norms: Tensor, tasks: Tensor, output: Tensor) -> None:
    """Fills `output`. A norm that is not a finite number above 0 makes all of it NaN.

    Args:
        norms: The weight norms, (classes,) in float64.
        tasks: Where each class's task begins and ends, (classes, 2) in int32.
    """
    n_classes = len(norms)
    divisors = [torch.empty_like(norms, dtype=t) for t in (torch.float64, *[torch.float32] * 2)]
    launch.launch(divisors_kernel, -(-n_classes // _BLOCK.value), norms, *divisors, n_classes)
    in_double = 8 in (logits.itemsize, output.itemsize)
    launch_on_rows(
        task_confidence_kernel, logits, *divisors, tasks, output, passes=2, in_double=in_double
    )
