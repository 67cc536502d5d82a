"""Computes max softmax, energy, entropy, max logit and argmax, from one read of the logits.

With m the row's maximum, y = (z - m) log2(e) / T and S the sum of 2^y:
max softmax = 1 / S, energy = -(m + T ln S), entropy = ln S - ln 2 * sum(y 2^y) / S.

A high temperature multiplies the rounding of ln S. But then S is near the number of classes K, and
ln S = ln K + log1p(mean(2^y - 1)), whose small terms float32 holds well. T ln K comes from the
host. The few rows that could still be off by 1e-5, as where m cancels it, are done again in
float64.
"""

import math

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from ucl_fast.kernels.row_tiles import (
    FIRST_PASS,
    INF,
    LAST,
    MERGE,
    SIZES,
    any_of,
    launch_on_rows,
    load_parts,
    load_tile,
    program_part,
    store_part,
)

_LN2 = tl.constexpr(math.log(2))
_HIGHEST_PLAIN_TEMPERATURE = 4  # the plain float32 logarithm is off by about 1e-6


@triton.jit
def _exponents(z: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns (z - top) * scale, cut off where 2^y is 0 in any type, so y 2^y is never NaN."""
    return tl.maximum((z - tl.where(top == -INF, 0, top)) * tl.cast(scale, z.dtype), -1100)


@triton.jit
def _exp2_minus_one(y: tl.tensor) -> tl.tensor:
    """Returns 2^y - 1 for y <= 0. Near 0, where that would cancel, it takes the Taylor series."""
    x = y * _LN2
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x / 5040)))))
    return tl.where(y > -0.5, x * series, tl.exp2(y) - 1)


@triton.jit
def _rescale_sums(sums: tl.tuple, old_top: tl.tensor, top: tl.tensor, scales: tl.tuple) -> tl.tuple:
    """Returns the sums of `_scan`, rescaled to a new maximum."""
    count, for_softmax, for_energy, shortfall, for_entropy, weighted = sums
    softmax_shift = _exponents(old_top, top, scales[0])
    energy_shift = _exponents(old_top, top, scales[1])
    entropy_shift = _exponents(old_top, top, scales[2])
    return (
        count,
        for_softmax * tl.exp2(softmax_shift),
        for_energy * tl.exp2(energy_shift),
        shortfall * tl.exp2(energy_shift) + count * _exp2_minus_one(energy_shift),
        for_entropy * tl.exp2(entropy_shift),
        (weighted + entropy_shift * for_entropy) * tl.exp2(entropy_shift),
    )


@triton.jit
def _scan(
    rows: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    scales: tl.tuple,
    REAL: tl.constexpr,
    CLASSES: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """Returns each row's maximum, its first place, the first NaN's place, and six sums.

    Those are the count; S for max softmax; S and the sum of 2^y - 1 for the energy; and S and the
    sum of y 2^y for the entropy. The compiler drops the ones that go unused, and shares the ones
    that have one scale.
    """
    zeros = tl.zeros(rows[0].shape, REAL)
    top, sums = zeros - INF, (zeros, zeros, zeros, zeros, zeros, zeros)
    winner = tl.zeros(rows[0].shape, tl.int32) + begin
    first_nan = tl.full(rows[0].shape, LAST, tl.int32)
    for first in range(begin, end, CLASSES):
        columns = first + tl.arange(0, CLASSES)[None, :]
        z = load_tile(rows, first, end, -INF, REAL, CLASSES, STEPS)
        first_nan = tl.minimum(first_nan, tl.min(tl.where(z != z, columns, LAST), 1))
        tile_top = tl.max(z, 1)
        tile_winner = tl.min(tl.where(z == tile_top[:, None], columns, LAST), 1)
        old_top, top = top, tl.maximum(top, tile_top)
        winner = tl.where(top > old_top, tile_winner, winner)
        sums = _rescale_sums(sums, old_top, top, scales)
        energy_y = _exponents(z, top[:, None], scales[1])
        entropy_y = _exponents(z, top[:, None], scales[2])
        sums = (
            sums[0] + tl.minimum(end - first, CLASSES).to(REAL),
            sums[1] + tl.sum(tl.exp2(_exponents(z, top[:, None], scales[0])), 1),
            sums[2] + tl.sum(tl.exp2(energy_y), 1),
            sums[3] + tl.sum(tl.where(columns < end, _exp2_minus_one(energy_y), 0), 1),
            sums[4] + tl.sum(tl.exp2(entropy_y), 1),
            sums[5] + tl.sum(tl.exp2(entropy_y) * entropy_y, 1),
        )
    return (top, winner, first_nan) + sums  # noqa: RUF005 - Triton has no unpacking


@triton.jit
def _merge(row: tl.tuple, scales: tl.tuple, REAL: tl.constexpr) -> tl.tuple:
    """Returns the result of `_scan` for a whole row, from its results for the row's parts."""
    tops = load_parts(row, 0, -INF).to(REAL)
    top = tl.max(tops, 1)
    winner = tl.min(tl.where(tops == top[:, None], load_parts(row, 1, LAST).to(tl.int32), LAST), 1)
    first_nan = tl.min(load_parts(row, 2, LAST).to(tl.int32), 1)
    sums = [load_parts(row, field, 0).to(REAL) for field in (3, 4, 5, 6, 7, 8)]
    totals = [tl.sum(each, 1) for each in _rescale_sums(sums, tops, top[:, None], scales)]
    return (top, winner, first_nan) + totals  # type: ignore[operator]  # noqa: RUF005


@triton.jit
def _high_temperature_energy(found: tl.tuple, temperature: tl.tensor, offset: tl.tuple) -> tl.tuple:
    """Returns minus the energy at a high temperature in float32, and whether it may be 1e-5 off."""
    top, _, _, count, _, total, shortfall, _, _ = found
    is_flat = shortfall > -0.5 * count  # else some logits are far off, and the plain sum is better
    spread = temperature * tl.where(is_flat, libdevice.log1p(shortfall / count), tl.log(total))
    value = tl.where(is_flat, (top + (spread + offset[1])) + offset[0], top + spread)
    error = tl.where(is_flat, -4e-6 * spread, 2e-6 * (temperature + spread)) + 2.4e-7 * tl.abs(top)
    return value, error > 8e-6 * tl.maximum(1, tl.abs(value))


@triton.jit(do_not_specialize=SIZES)
def scores_kernel(
    logits: tl.tensor,
    parts: tl.tensor,
    n_rows: tl.int64,
    class_units: tl.int32,
    part_units: tl.int32,
    row_units: tl.int64,
    class_stride: tl.int64,
    max_softmax: tl.tensor,
    energy: tl.tensor,
    entropy: tl.tensor,
    max_logit: tl.tensor,
    argmax: tl.tensor,
    softmax_scale: tl.float64,
    energy_scale: tl.float64,
    entropy_scale: tl.float64,
    energy_temperature: tl.float64,
    offset: tl.float32,
    offset_rest: tl.float32,
    ONE_TEMPERATURE: tl.constexpr,
    HIGH_TEMPERATURE: tl.constexpr,
    STAGE: tl.constexpr,
    REAL: tl.constexpr,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    STEPS: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """Runs one stage of the scores on a tile of rows, and skips the outputs that are None.

    `offset` and `offset_rest` add up to T ln K.
    """
    index, begin, end = program_part(class_units, part_units, STAGE, UNIT, ROWS)
    live = index < n_rows
    rows = logits + index * row_units * UNIT, live, 1 if DENSE else class_stride
    scales = softmax_scale, energy_scale, entropy_scale
    if ONE_TEMPERATURE:
        scales = energy_scale, energy_scale, energy_scale
    if STAGE == MERGE:
        found = _merge((parts, index, tl.cdiv(class_units, part_units)), scales, REAL)
    else:
        found = _scan(rows, begin, end, scales, REAL, CLASSES, STEPS)
    if STAGE == FIRST_PASS:
        store_part(parts, 0, found)
        return

    top, winner, first_nan, _, for_softmax, for_energy, _, for_entropy, weighted = found
    top = tl.where(first_nan < LAST, float("nan"), top)
    is_finite = tl.abs(top) < INF
    if max_softmax is not None:
        share = tl.minimum(1 / for_softmax, 1)
        tl.store(max_softmax + index, tl.where(is_finite, share, float("nan")), live)
    if energy is not None:
        temperature = energy_temperature.to(REAL)
        if HIGH_TEMPERATURE:
            value, is_doubtful = _high_temperature_energy(found, temperature, (offset, offset_rest))
            is_doubtful &= live & is_finite
            if any_of(is_doubtful):
                wide = _scan(rows, begin, end, scales, tl.float64, NARROW, 1)
                exact = wide[0] + energy_temperature * tl.log(wide[5])
                value = tl.where(is_doubtful, exact.to(REAL), value)
        else:
            value = top + temperature * tl.log(for_energy)
        tl.store(energy + index, -tl.where(is_finite, value, top), live)
    if entropy is not None:
        nats = tl.log(for_entropy) - _LN2 * weighted / for_entropy
        tl.store(entropy + index, tl.where(is_finite, nats, float("nan")), live)
    if max_logit is not None:
        tl.store(max_logit + index, top, live)
    if argmax is not None:
        tl.store(argmax + index, tl.where(first_nan < LAST, first_nan, winner), live)


def scores(
    logits: Tensor, temperatures: list[float], in_double: bool, outputs: list[Tensor | None]
) -> None:
    """Fills those of the five `outputs` that are not None. The first three have a temperature."""
    wanted = {t for t, output in zip(temperatures, outputs, strict=False) if output is not None}
    if len(wanted) == 1:
        temperatures = [*wanted] * 3
    temperature = temperatures[1]
    is_high = not in_double and outputs[1] is not None and temperature > _HIGHEST_PLAIN_TEMPERATURE
    offset = temperature * math.log(logits.shape[1]) if is_high else 0.0
    rounded = float(np.float32(offset))
    launch_on_rows(
        scores_kernel,
        logits,
        *outputs,
        *(math.log2(math.e) / each for each in temperatures),
        temperature,
        rounded,
        offset - rounded,
        passes=1,
        in_double=in_double,
        ONE_TEMPERATURE=len(wanted) <= 1,
        HIGH_TEMPERATURE=is_high,
    )
