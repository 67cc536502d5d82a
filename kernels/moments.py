"""Computes the variance and the range of K-means' points, from one read of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.codes import load_rows
from ucl_fast.kernels.tiles import slice_width

_PARTS = 1024  # at most; enough programs for any GPU, and few enough to add up


@triton.jit(do_not_specialize=["n_rows", "n_parts", *launch.LAYOUT])
def point_moments_kernel(
    points: tl.tensor,
    output: tl.tensor,
    n_rows: tl.int64,
    n_parts: tl.int32,
    feature_units: tl.int32,
    batch_units: tl.int64,
    row_units: tl.int64,
    stride: tl.int64,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Fills `output` (batch, n_parts, 3, d) with sums, sums of squares and largest magnitudes.

    The sums are about the first row, so that they do not cancel.
    """
    d, stride = feature_units * UNIT, 1 if DENSE else stride
    program = tl.program_id(0).to(tl.int64) // tl.cdiv(d, SLICE)
    first, part = tl.program_id(0) % tl.cdiv(d, SLICE) * SLICE, program % n_parts
    points += program // n_parts * batch_units * UNIT
    one = tl.zeros((1,), tl.int32)
    origin = load_rows(points + one, one == 0, stride, first, d, SLICE, tl.float64)
    sums = tl.zeros((16, SLICE), tl.float64)
    squares, largest = sums, sums
    for begin in range(part * 16, n_rows, n_parts * 16):
        rows = begin + tl.arange(0, 16).to(tl.int64)
        x = load_rows(
            points + rows * row_units * UNIT, rows < n_rows, stride, first, d, SLICE, tl.float64
        )
        gap = tl.where((rows < n_rows)[:, None], x - origin, 0)
        sums += gap
        squares += gap * gap
        largest = tl.maximum(largest, tl.abs(x))
    features = first + tl.arange(0, SLICE)
    at = output + program * 3 * d + features
    tl.store(at, tl.sum(sums, 0), features < d)
    tl.store(at + d, tl.sum(squares, 0), features < d)
    tl.store(at + 2 * d, tl.max(largest, 0), features < d)


def moments(points: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each problem's mean feature variance, and each feature's largest absolute value."""
    batch, n_rows, n_features = points.shape
    width, n_parts = slice_width(n_features), min(_PARTS, -(-n_rows // 256))
    parts = points.new_empty(batch, n_parts, 3, n_features, dtype=torch.float64)
    sizes, constants = launch.layout(points)
    programs = batch * n_parts * -(-n_features // width)
    launch.launch(
        point_moments_kernel,
        programs,
        points,
        parts,
        n_rows,
        n_parts,
        *sizes,
        **constants,
        SLICE=width,
    )
    means, squares = (parts[:, :, :2].sum(1) / n_rows).unbind(1)
    return squares.addcmul(means, means, value=-1).mean(1), parts[:, :, 2].amax(1)
