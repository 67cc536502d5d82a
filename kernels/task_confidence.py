"""Task confidence. It is all in float64: beside the 1e-5 that is added to the entropy, five right
digits need the entropy to within 1e-10."""

import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.softmax import INF, LN2, add_tile, load_logits, track_top
from ucl_fast.kernels.tiles import score_tile


@triton.jit
def _corrected(
    starts: tl.tensor,
    class_stride: tl.int64,
    norms: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    lengths = tl.load(tl.broadcast_to(norms + columns[None, :], inside.shape), inside, 1)
    return load_logits(starts, class_stride, columns, inside, tl.float64) / lengths


@triton.jit(do_not_specialize=["n_rows", "n_classes", "n_tasks", "row_stride", "class_stride"])
def task_confidence_kernel(
    logits: tl.tensor,
    norms: tl.tensor,
    task_ends: tl.tensor,
    output: tl.tensor,
    n_rows: tl.int64,
    n_classes: tl.int32,
    n_tasks: tl.int32,
    row_stride: tl.int64,
    class_stride: tl.int64,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < n_rows
    starts = logits + rows * row_stride
    scale = tl.full((), 1 / LN2, tl.float64)
    zeros = tl.zeros((ROWS,), tl.float64)

    top = tl.full((ROWS,), -INF, tl.float64)
    winner = tl.zeros((ROWS,), tl.int32)
    first_nan = tl.full((ROWS,), 2**31 - 1, tl.int32)
    total = zeros
    for first in range(0, n_classes, CLASSES):
        columns = first + tl.arange(0, CLASSES)
        inside = live[:, None] & (columns < n_classes)[None, :]
        z = _corrected(starts, class_stride, norms, columns, inside)
        old_top = top
        z, top, winner, first_nan = track_top(z, columns, top, winner, first_nan)
        total = add_tile(total, zeros, z, old_top, top, scale)[0]

    begin = tl.zeros((ROWS,), tl.int32)
    end = begin + n_classes
    for first in range(0, n_tasks, CLASSES):
        tasks = first + tl.arange(0, CLASSES)
        ends = tl.load(task_ends + tasks, tasks < n_tasks, n_classes).to(tl.int32)[None, :]
        passed = ends <= winner[:, None]
        begin = tl.maximum(begin, tl.max(tl.where(passed, ends, 0), 1))
        end = tl.minimum(end, tl.min(tl.where(passed, n_classes, ends), 1))

    # Only the winning task's logits are read again, and they are still in the cache.
    task_sum = zeros
    weighted = zeros
    for first in range(tl.min(begin), tl.max(end), CLASSES):
        columns = first + tl.arange(0, CLASSES)
        in_task = (columns[None, :] >= begin[:, None]) & (columns[None, :] < end[:, None])
        z = _corrected(starts, class_stride, norms, columns, live[:, None] & in_task)
        task_sum, weighted = add_tile(task_sum, weighted, z, top, top, scale)

    nats = tl.log(task_sum) - weighted / (scale * task_sum)
    entropy = tl.where(end - begin == 1, 1, nats / tl.log((end - begin).to(tl.float64)))
    plain = (first_nan >= n_classes) & (tl.abs(top) < INF)
    confidence = 1 / (total * (entropy + tl.full((), 1e-5, tl.float64)))
    tl.store(output + rows, tl.where(plain, confidence, float("nan")), live)


def task_confidence(logits: Tensor, norms: Tensor, task_ends: Tensor, output: Tensor) -> None:
    n_rows, n_classes = logits.shape
    tile = score_tile(n_classes, in_double=True)
    launch.launch(
        task_confidence_kernel,
        -(-n_rows // tile.rows),
        logits,
        norms,
        task_ends,
        output,
        n_rows,
        n_classes,
        len(task_ends),
        *logits.stride(),
        ROWS=tile.rows,
        CLASSES=tile.classes,
        num_warps=tile.num_warps,
    )
