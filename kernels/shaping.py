"""Shapes each row by its k largest values: one read to select those, and one to write the row."""

import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels.launch import power_of_two
from ucl_fast.kernels.row_tiles import INF
from ucl_fast.kernels.selection import dense_blocks, launch_selections, select

PRUNE, BINARISE, SHARPEN, SCALE, RATIO = map(tl.constexpr, range(5))


@triton.jit
def _write_shaped(
    rows: tl.tuple,
    outputs: tl.tensor,
    width: tl.tensor,
    pixels: tl.tensor,
    shaping: tl.tuple,
    RULE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Writes each channel's mean over its pixels. Tiles follow the row's order, for the ties."""
    starts, live, _ = rows
    bound, n_ties, factor = shaping[0][:, None], shaping[1][:, None], shaping[2][:, None]
    lanes = tl.arange(0, CHANNELS * PIXELS)[None, :]
    for first in range(0, width, CHANNELS):
        sums = tl.zeros((starts.shape[0], CHANNELS * PIXELS), bound.dtype)
        for first_pixel in range(0, pixels, PIXELS):
            channel, pixel = first + lanes // PIXELS, first_pixel + lanes % PIXELS
            inside = live[:, None] & (channel < width) & (pixel < pixels)
            x = tl.load(starts[:, None] + channel * pixels + pixel, inside, 0).to(bound.dtype)
            is_kept = inside
            if RULE != SCALE:
                is_tie = inside & (x == bound)
                is_early = tl.cumsum(is_tie.to(tl.int32), 1) <= n_ties
                n_ties -= tl.sum(is_tie.to(tl.int32), 1)[:, None]
                is_kept = inside & (x > bound) | is_tie & is_early
            shaped = x if RULE == PRUNE else factor if RULE == BINARISE else x * factor
            sums += tl.where(is_kept, shaped, 0)
        means = sums
        if PIXELS > 1:
            means = tl.sum(tl.reshape(sums, starts.shape[0], CHANNELS, PIXELS), 2) / pixels
        channels = first + tl.arange(0, CHANNELS)[None, :]
        means = tl.where(bound == bound, means, float("nan"))
        tl.store(outputs[:, None] + channels, means, live[:, None] & (channels < width))


@triton.jit(do_not_specialize=["n_rows", "value_units", "row_units", "pixels"])
def shaping_kernel(
    values: tl.tensor,
    scratch: tl.tensor,
    n_rows: tl.int64,
    value_units: tl.int32,
    row_units: tl.int64,
    kept: tl.tensor,
    output: tl.tensor,
    pixels: tl.int32,
    RULE: tl.constexpr,
    PIXELS: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    HELD: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Selects the `kept` largest values in each of ROWS rows, and writes the shaped rows."""
    REAL: tl.constexpr = output.dtype.element_ty
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, d = index < n_rows, value_units * UNIT
    rows, k = (values + index * row_units * UNIT, live, 1), tl.load(kept + index, live, 1)
    k = k.to(tl.int32)
    bound, n_above, above, total = select(rows, d, k, scratch, RULE == RATIO, REAL, HELD, STEPS)
    n_ties, tie = k - n_above, tl.maximum(bound, 0) if RULE == RATIO else bound
    ratio = total / (above + n_ties.to(tl.float64) * tie.to(tl.float64))
    if RULE == RATIO:
        tl.store(output + index, tl.where(tl.abs(bound) < INF, ratio, float("nan")), live)
    else:
        factor = (total / k.to(tl.float64) if RULE == BINARISE else tl.exp(ratio)).to(REAL)
        TILE: tl.constexpr = HELD // (4 if PIXELS == 1 else 8)  # which leaves registers for masks
        SPAN: tl.constexpr = min(PIXELS, TILE)
        n_pixels, width = (1, d) if PIXELS == 1 else (pixels, d // pixels)
        shaping = bound, n_ties, factor
        _write_shaped(
            rows, output + index * width, width, n_pixels, shaping, RULE, TILE // SPAN, SPAN
        )


def shape(rows: Tensor, kept: Tensor, rule: int, output: Tensor) -> None:
    """Fills `output` with the shaped rows. `rule` is an index into `ops.shaping.RULES`."""
    pixels = 1 if rule == RATIO.value else rows.shape[1] // output.shape[1]
    constants = {"RULE": rule, "PIXELS": power_of_two(pixels, 1, 2048)}
    for at, x in dense_blocks(rows):
        launch_selections(shaping_kernel, x, len(x), kept[at], output[at], pixels, **constants)
