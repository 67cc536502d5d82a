"""Max softmax, energy, entropy, max logit and argmax, from one read of the logits.

With m the row's maximum, y = (z - m) log2(e) / T and S the sum of 2^y:
max softmax = 1 / S, energy = -(m + T ln S), entropy = ln S - ln 2 * sum(y 2^y) / S.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.softmax import INF, LN2, add_tile, exponents, load_logits, track_top
from ucl_fast.kernels.tiles import score_part, score_tile

_PARTS = tl.constexpr(64)
_FIELDS = tl.constexpr(7)  # of a part: its maximum, winner and first NaN, and four sums


@triton.jit(
    do_not_specialize=["n_rows", "class_units", "part_units", "row_stride_units", "class_stride"]
)
def scores_kernel(
    logits: tl.tensor,
    max_softmax: tl.tensor,
    energy: tl.tensor,
    entropy: tl.tensor,
    max_logit: tl.tensor,
    argmax: tl.tensor,
    parts: tl.tensor,
    softmax_scale: tl.float64,
    energy_scale: tl.float64,
    entropy_scale: tl.float64,
    energy_temperature: tl.float64,
    n_rows: tl.int64,
    class_units: tl.int32,
    part_units: tl.int32,
    row_stride_units: tl.int64,
    class_stride: tl.int64,
    ONE_TEMPERATURE: tl.constexpr,
    REAL: tl.constexpr,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """An output that is None is not wanted, and the compiler drops the work for it.

    With `parts`, a program reads one part of its row, and leaves its sums there to be merged.
    """
    if DENSE:
        class_stride = 1
    program, begin, end = tl.program_id(0).to(tl.int64), 0, class_units * UNIT
    if parts is not None:
        n_parts = tl.cdiv(class_units, part_units)
        program, begin = program // n_parts, tl.program_id(0) % n_parts * part_units * UNIT
        end = tl.minimum(end, begin + part_units * UNIT)
    rows = program * ROWS + tl.arange(0, ROWS)
    live = rows < n_rows
    starts = logits + rows * row_stride_units * UNIT
    scale_a = tl.full((), softmax_scale, REAL)
    scale_b = tl.full((), energy_scale, REAL)
    scale_c = tl.full((), entropy_scale, REAL)

    top = tl.full((ROWS,), -INF, REAL)
    winner = tl.zeros((ROWS,), tl.int32) + begin
    first_nan = tl.full((ROWS,), 2**31 - 1, tl.int32)
    sum_a = tl.zeros((ROWS,), REAL)
    sum_b = tl.zeros((ROWS,), REAL)
    sum_c = tl.zeros((ROWS,), REAL)
    weighted = tl.zeros((ROWS,), REAL)
    for first in range(begin, end, CLASSES):
        columns = first + tl.arange(0, CLASSES)
        inside = live[:, None] & (columns < end)[None, :]
        z = load_logits(starts, class_stride, columns, inside, REAL)
        old_top = top
        z, top, winner, first_nan = track_top(z, columns, top, winner, first_nan)
        sum_c, weighted = add_tile(sum_c, weighted, z, old_top, top, scale_c)
        if not ONE_TEMPERATURE:
            sum_a = add_tile(sum_a, weighted, z, old_top, top, scale_a)[0]
            sum_b = add_tile(sum_b, weighted, z, old_top, top, scale_b)[0]
    if ONE_TEMPERATURE:
        sum_a = sum_c
        sum_b = sum_c
    found = top, winner, first_nan, sum_a, sum_b, sum_c, weighted
    if parts is None:
        temperature = tl.full((), energy_temperature, REAL)
        _store(max_softmax, energy, entropy, max_logit, argmax, rows, live, found, temperature)
    else:
        at = parts + tl.program_id(0).to(tl.int64) * _FIELDS + tl.arange(0, ROWS)
        for field in tl.static_range(_FIELDS):
            tl.store(at + field, found[field])


@triton.jit(do_not_specialize=["n_parts"])
def merge_scores_kernel(
    parts: tl.tensor,
    max_softmax: tl.tensor,
    energy: tl.tensor,
    entropy: tl.tensor,
    max_logit: tl.tensor,
    argmax: tl.tensor,
    softmax_scale: tl.float64,
    energy_scale: tl.float64,
    entropy_scale: tl.float64,
    energy_temperature: tl.float64,
    n_parts: tl.int32,
) -> None:
    """One row a program: its parts' sums are moved to the row's maximum, and added."""
    row, real = tl.program_id(0).to(tl.int64), tl.arange(0, _PARTS) < n_parts
    at = parts + (row * n_parts + tl.arange(0, _PARTS)) * _FIELDS
    tops = tl.load(at, real, -INF)
    top = tl.max(tops)
    winner = tl.min(tl.where(tops == top, tl.load(at + 1, real, INF), INF)).to(tl.int32)
    first_nan = tl.min(tl.load(at + 2, real, INF)).to(tl.int32)
    shift_a = exponents(tops, top, tl.full((), softmax_scale, tl.float64))
    shift_b = exponents(tops, top, tl.full((), energy_scale, tl.float64))
    shift_c = exponents(tops, top, tl.full((), entropy_scale, tl.float64))
    sums_c = tl.load(at + 5, real, 0)
    found = (
        top, winner, first_nan, tl.sum(tl.load(at + 3, real, 0) * tl.exp2(shift_a)),
        tl.sum(tl.load(at + 4, real, 0) * tl.exp2(shift_b)), tl.sum(sums_c * tl.exp2(shift_c)),
        tl.sum((tl.load(at + 6, real, 0) + shift_c * sums_c) * tl.exp2(shift_c)),
    )  # fmt: skip
    temperature = tl.full((), energy_temperature, tl.float64)
    _store(max_softmax, energy, entropy, max_logit, argmax, row, n_parts > 0, found, temperature)


@triton.jit
def _store(
    max_softmax: tl.tensor,
    energy: tl.tensor,
    entropy: tl.tensor,
    max_logit: tl.tensor,
    argmax: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    found: tl.tuple,
    energy_temperature: tl.tensor,
) -> None:
    top, winner, first_nan, sum_a, sum_b, sum_c, weighted = found
    has_nan = first_nan < 2**31 - 1
    plain = ~has_nan & (tl.abs(top) < INF)
    top = tl.where(has_nan, float("nan"), top)
    if max_softmax is not None:
        tl.store(max_softmax + rows, tl.where(plain, tl.minimum(1 / sum_a, 1), float("nan")), live)
    if energy is not None:
        spread = energy_temperature * tl.log(sum_b)
        tl.store(energy + rows, -tl.where(plain, top + spread, top), live)
    if entropy is not None:
        nats = tl.log(sum_c) - LN2 * weighted / sum_c
        tl.store(entropy + rows, tl.where(plain, nats, float("nan")), live)
    if max_logit is not None:
        tl.store(max_logit + rows, top, live)
    if argmax is not None:
        tl.store(argmax + rows, tl.where(has_nan, first_nan, winner), live)


def scores(
    logits: Tensor, temperatures: list[float], in_double: bool, outputs: list[Tensor | None]
) -> None:
    """Fills those of the five `outputs` that are not None. The first three have a temperature."""
    n_rows, n_classes = logits.shape
    wanted = {t for t, output in zip(temperatures, outputs, strict=False) if output is not None}
    if len(wanted) == 1:
        temperatures = [*wanted] * 3
    # The energy is T times a logarithm whose float32 error is about 1e-6.
    in_double = in_double or (outputs[1] is not None and temperatures[1] > 4)
    tile = score_tile(n_classes, in_double)
    unit = launch.alignment(n_classes, logits.stride(0))
    scales = [*(math.log2(math.e) / temperature for temperature in temperatures), temperatures[1]]
    part = score_part(n_classes)
    n_parts = -(-n_classes // part)
    parts = None
    if n_parts > 1:  # such rows are wider than a tile, so a program has one
        parts = logits.new_empty(n_rows, n_parts, _FIELDS.value, dtype=torch.float64)
    launch.launch(
        scores_kernel,
        -(-n_rows // tile.rows) * n_parts,
        logits,
        *outputs,
        parts,
        *scales,
        n_rows,
        n_classes // unit,
        part // unit,
        logits.stride(0) // unit,
        logits.stride(1),
        ONE_TEMPERATURE=len(wanted) <= 1,
        REAL=tl.float64 if in_double else tl.float32,
        UNIT=unit,
        DENSE=logits.stride(1) == 1,
        ROWS=tile.rows,
        CLASSES=tile.classes,
        num_warps=tile.num_warps,
    )
    if parts is not None:
        launch.launch(merge_scores_kernel, n_rows, parts, *outputs, *scales, n_parts, num_warps=1)
