"""Max softmax, energy, entropy, max logit and argmax, from one read of the logits.

With m the row's maximum, y = (z - m) log2(e) / T and S the sum of 2^y:
max softmax = 1 / S, energy = -(m + T ln S), entropy = ln S - ln 2 * sum(y 2^y) / S.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.softmax import INF, LN2, add_tile, load_logits, track_top
from ucl_fast.kernels.tiles import score_tile


@triton.jit(do_not_specialize=["n_rows", "class_units", "row_stride_units", "class_stride"])
def scores_kernel(
    logits: tl.tensor,
    max_softmax: tl.tensor,
    energy: tl.tensor,
    entropy: tl.tensor,
    max_logit: tl.tensor,
    argmax: tl.tensor,
    n_rows: tl.int64,
    class_units: tl.int32,
    row_stride_units: tl.int64,
    class_stride: tl.int64,
    softmax_scale: tl.float64,
    energy_scale: tl.float64,
    entropy_scale: tl.float64,
    energy_temperature: tl.float64,
    ONE_TEMPERATURE: tl.constexpr,
    REAL: tl.constexpr,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """An output that is None is not wanted, and the compiler drops the work for it."""
    if DENSE:
        class_stride = 1
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < n_rows
    starts = logits + rows * row_stride_units * UNIT
    n_classes = class_units * UNIT
    scale_a = tl.full((), softmax_scale, REAL)
    scale_b = tl.full((), energy_scale, REAL)
    scale_c = tl.full((), entropy_scale, REAL)

    top = tl.full((ROWS,), -INF, REAL)
    winner = tl.zeros((ROWS,), tl.int32)
    first_nan = tl.full((ROWS,), 2**31 - 1, tl.int32)
    sum_a = tl.zeros((ROWS,), REAL)
    sum_b = tl.zeros((ROWS,), REAL)
    sum_c = tl.zeros((ROWS,), REAL)
    weighted = tl.zeros((ROWS,), REAL)
    for first in range(0, n_classes, CLASSES):
        columns = first + tl.arange(0, CLASSES)
        inside = live[:, None] & (columns < n_classes)[None, :]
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

    has_nan = first_nan < n_classes
    plain = ~has_nan & (tl.abs(top) < INF)
    top = tl.where(has_nan, float("nan"), top)
    if max_softmax is not None:
        tl.store(max_softmax + rows, tl.where(plain, tl.minimum(1 / sum_a, 1), float("nan")), live)
    if energy is not None:
        spread = tl.full((), energy_temperature, REAL) * tl.log(sum_b)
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
    launch.launch(
        scores_kernel,
        -(-n_rows // tile.rows),
        logits,
        *outputs,
        n_rows,
        n_classes // unit,
        logits.stride(0) // unit,
        logits.stride(1),
        *(math.log2(math.e) / temperature for temperature in temperatures),
        temperatures[1],
        ONE_TEMPERATURE=len(wanted) <= 1,
        REAL=tl.float64 if in_double else tl.float32,
        UNIT=unit,
        DENSE=logits.stride(1) == 1,
        ROWS=tile.rows,
        CLASSES=tile.classes,
        num_warps=tile.num_warps,
    )
