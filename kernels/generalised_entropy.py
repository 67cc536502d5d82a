"""GEN: the mean over some classes of (p (1 - p))^gamma, with p kept within [1e-7, 1 - 1e-7].

The winner's 1 - p is the sum of the others, which does not cancel. A row comes from memory once,
and twice more from the cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.softmax import INF, load_logits, track_top
from ucl_fast.kernels.tiles import score_tile


@triton.jit
def _term(p: tl.tensor, gamma: tl.tensor) -> tl.tensor:
    floor = tl.full((), 1e-7, p.dtype)
    return tl.exp(gamma * tl.log(tl.maximum(p * (1 - p), floor * (1 - floor))))


@triton.jit(do_not_specialize=["n_rows", "n_classes", "n_counted", "row_stride", "class_stride"])
def generalised_entropy_kernel(
    logits: tl.tensor,
    largest: tl.tensor,
    output: tl.tensor,
    n_rows: tl.int64,
    n_classes: tl.int32,
    n_counted: tl.int32,
    row_stride: tl.int64,
    class_stride: tl.int64,
    gamma: tl.float64,
    REAL: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """`largest` holds each row's counted logits in falling order, or is None if all count."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = (rows < n_rows)[:, None]
    starts = logits + rows * row_stride
    power = tl.full((), gamma, REAL)

    top = tl.full((ROWS,), -INF, REAL)
    winner = tl.zeros((ROWS,), tl.int32)
    first_nan = tl.full((ROWS,), 2**31 - 1, tl.int32)
    for first in range(0, n_classes, CLASSES):
        columns = first + tl.arange(0, CLASSES)
        z = load_logits(starts, class_stride, columns, live & (columns < n_classes)[None, :], REAL)
        z, top, winner, first_nan = track_top(z, columns, top, winner, first_nan)

    others = tl.zeros((ROWS,), tl.float64)
    for first in range(0, n_classes, CLASSES):
        columns = first + tl.arange(0, CLASSES)
        rival = live & (columns < n_classes)[None, :] & (columns[None, :] != winner[:, None])
        z = load_logits(starts, class_stride, columns, rival, REAL)
        others += tl.sum(tl.exp(z - top[:, None]), 1)
    share = (1 / (1 + others)).to(REAL)

    total = _term(others.to(REAL) * share, power).to(tl.float64)
    for first in range(0, n_counted, CLASSES):
        columns = first + tl.arange(0, CLASSES)
        rival = live & (columns < n_counted)[None, :]
        if largest is None:
            rival &= columns[None, :] != winner[:, None]
            z = load_logits(starts, class_stride, columns, rival, REAL)
        else:
            rival &= columns[None, :] != 0
            z = load_logits(largest + rows * n_counted, 1, columns, rival, REAL)
        terms = _term(tl.exp(z - top[:, None]) * share[:, None], power)
        total += tl.sum(tl.where(rival, terms, 0), 1)

    plain = (first_nan >= n_classes) & (tl.abs(top) < INF)
    tl.store(output + rows, tl.where(plain, total / n_counted, float("nan")), rows < n_rows)


def generalised_entropy(logits: Tensor, largest: Tensor, gamma: float, output: Tensor) -> None:
    n_rows, n_classes = logits.shape
    tile = score_tile(n_classes, in_double=True)  # three transcendentals an element need the room
    launch.launch(
        generalised_entropy_kernel,
        -(-n_rows // tile.rows),
        logits,
        None if largest.shape[1] == n_classes else largest.contiguous(),
        output,
        n_rows,
        n_classes,
        largest.shape[1],
        *logits.stride(),
        gamma,
        REAL=tl.float64 if 8 in (logits.itemsize, output.itemsize) else tl.float32,
        ROWS=tile.rows,
        CLASSES=tile.classes,
        num_warps=tile.num_warps,
    )
