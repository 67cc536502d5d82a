"""Encodes rows as float16 codes, whose product bounds their squared distance from below.

A row is centred and scaled to v, and rounded to its code; r is what the rounding took. For two
rows, |v - w|^2 = |v|^2 + |w|^2 - 2 v.w, and the codes' product misses v.w by at most
|r_v| |w| + |r_w| |v|. Since 2 a b <= a^2 / t + t b^2 for any t, that error splits into one term for
each row, and so

    |v - w|^2 >= own(v) + own(w) - 2 code(v).code(w).

The residuals are measured, so the bound holds for any values, also those that leave float16's
range. It is tightest where t is the usual |r| / |v|.

Float16 points can be multiplied as they are (RAW). They then have no residual, and the other
side's own term takes the product with the centre.

A frame holds what centres and scales the rows of one problem: the centre's d features, then the
scale (`gain`) and its inverse.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.tiles import slice_width

USUAL_RESIDUAL = tl.constexpr(2.1e-4)  # |r| / |v| for values spread over float16's steps
UNKNOWN = tl.constexpr(-1e37)  # the own term of a row with no bound, which is always a candidate
ABSENT = tl.constexpr(3e38)  # the own term of a lane past the last row, which never is
LANES = tl.constexpr(127)  # masks a key's low bits, which hold its lane in the tile
ROWS = tl.constexpr(16)  # the rows that one program encodes
_SAMPLE = tl.constexpr(32)  # the rows that a frame is estimated from


@triton.jit
def load_rows(
    starts: tl.tensor,
    live: tl.tensor,
    stride: tl.int64,
    first: tl.int32,
    d: tl.tensor,
    WIDTH: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """Returns WIDTH features from `first` on of the rows at `starts`, with zeros outside."""
    features = first + tl.arange(0, WIDTH)
    inside = live[:, None] & (features < d)[None, :]
    return tl.load(starts[:, None] + features[None, :].to(tl.int64) * stride, inside, 0).to(TYPE)


@triton.jit
def load_centre(frame: tl.tensor, first: tl.int32, d: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns WIDTH features of the frame's centre from `first` on, as one row."""
    features = first + tl.arange(0, WIDTH)
    return tl.load(frame + features, features < d, 0)[None, :]


@triton.jit
def encode(x: tl.tensor, centre: tl.tensor, gain: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the codes of a tile, and the elementwise squares of v and of r."""
    v = ((x - centre) * gain).to(tl.float32)
    code = tl.where(tl.abs(v) < 65504, v, 0).to(tl.float16)
    r = v - code.to(tl.float32)
    return code, v * v, r * r


@triton.jit
def own_term(square: tl.tensor, lost: tl.tensor, share: tl.constexpr, d: tl.tensor) -> tl.tensor:
    """Returns own(v), given `square` = |v|^2 and `lost` = |r|^2.

    `share` is USUAL_RESIDUAL, or 0 if the other side has no residual. A tensor core cuts each
    product off one bit or more below float32's last. That, and the float32 sums here, account for
    the part of |v|^2 that grows with d.
    """
    own = square * (1 - share - (d + 128) * 2.0**-23) - lost * (1.01 / USUAL_RESIDUAL + 2) - 1e-30
    return tl.where(tl.abs(own) < 1e36, own, UNKNOWN)


@triton.jit
def encode_rows(
    starts: tl.tensor,
    live: tl.tensor,
    stride: tl.int64,
    factors: tl.tensor,
    frame: tl.tensor,
    codes: tl.tensor,
    d: tl.tensor,
    SLICE: tl.constexpr,
    RAW: tl.constexpr,
) -> tl.tensor:
    """Stores the codes of ROWS rows times `factors`, each at its `codes`. Returns the own terms."""
    gain = tl.load(frame + d)
    square = tl.zeros((ROWS, SLICE), tl.float32)
    lost, shift, far = square, square, square
    for first in range(0, d, SLICE):
        features = first + tl.arange(0, SLICE)[None, :]
        centre = load_centre(frame, first, d, SLICE)
        x = load_rows(starts, live, stride, first, d, SLICE, gain.dtype)
        code, squares, residuals = encode(
            x if factors is None else x * factors[:, None], centre, gain
        )
        tl.store(codes[:, None] + features, code, live[:, None] & (features < pitch(d)))
        square += squares
        lost += residuals
        if RAW:
            product = (centre * gain).to(tl.float32) * code.to(tl.float32)
            shift += product
            far += tl.abs(product)
    own = own_term(tl.sum(square, 1), tl.sum(lost, 1), 0 if RAW else USUAL_RESIDUAL, d)
    if RAW:
        own += 2 * tl.sum(shift, 1) - 2 * tl.sum(far, 1) * ((d + 128) * 2.0**-23)
        own = tl.where(tl.abs(own) < 1e36, own, UNKNOWN)
    return own


@triton.jit
def keys_of(bounds: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Returns integers that sort as the bounds do, with negative bounds first in any order."""
    return bounds.to(tl.int32, bitcast=True) & ~LANES | lanes


@triton.jit
def key_after(keys: tl.tensor, key: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Returns the least of `keys` above `key`. Lower keys wrap to the top of the unsigned range."""
    above = (keys - tl.expand_dims(key + 1, AXIS)).to(tl.uint32, bitcast=True)
    return tl.min(above, AXIS).to(tl.int32, bitcast=True) + key + 1


@triton.jit
def limit_of(scaled: tl.tensor) -> tl.tensor:
    """Returns the largest key that a row within this scaled squared distance can have."""
    return (scaled.to(tl.float32) * (1 + 2.0**-20)).to(tl.int32, bitcast=True) | LANES


@triton.jit
def _unit_factors(
    starts: tl.tensor, live: tl.tensor, stride: tl.int64, d: tl.tensor, SLICE: tl.constexpr
) -> tl.tensor:
    """Returns 1 / length of each row in float64, without overflow, or 0 for a zero row."""
    largest = tl.zeros(starts.shape, tl.float64)
    for first in range(0, d, SLICE):
        x = load_rows(starts, live, stride, first, d, SLICE, tl.float64)
        largest = tl.maximum(largest, tl.max(tl.abs(x), 1))
    shrink = tl.where(largest > 0, 1 / largest, 0)
    squares = tl.zeros((starts.shape[0], SLICE), tl.float64)
    for first in range(0, d, SLICE):
        x = load_rows(starts, live, stride, first, d, SLICE, tl.float64) * shrink[:, None]
        squares = tl.fma(x, x, squares)  # an explicit fma rounds equal rows alike
    square = tl.sum(squares, 1)
    return shrink / tl.sqrt(tl.where(square == 0, 1, square))


@triton.jit(do_not_specialize=["ids", "n_rows", "d", "batch_stride", "row_stride", "stride"])
def frame_kernel(
    rows: tl.tensor,
    ids: tl.tensor,
    frames: tl.tensor,
    n_rows: tl.int64,
    d: tl.int32,
    batch_stride: tl.int64,
    row_stride: tl.int64,
    stride: tl.int64,
    COSINE: tl.constexpr,
) -> None:
    """Writes one problem's frame, from some evenly spaced rows.

    The centre is their mean, and the gain is a power of two that brings their distance from it to
    about 32.
    """
    problem = tl.program_id(0).to(tl.int64)
    frame = frame_of(frames, problem, d)
    count = tl.minimum(n_rows, _SAMPLE)
    live = tl.arange(0, _SAMPLE) < count
    index = tl.arange(0, _SAMPLE) * n_rows // count
    if ids is not None:
        index = tl.load(ids + index, live, 0)
    starts = rows + problem * batch_stride + index * row_stride
    if COSINE:
        factors = _unit_factors(starts, live, stride, d, 64)
    spread = tl.zeros((_SAMPLE, 64), tl.float64)
    for first in range(0, d, 64):
        x = load_rows(starts, live, stride, first, d, 64, tl.float64)
        if COSINE:
            x *= factors[:, None]
        centre, features = tl.sum(x, 0) / count, first + tl.arange(0, 64)
        tl.store(frame + features, centre, features < d)
        spread += tl.where(live[:, None], (x - centre[None, :]) * (x - centre[None, :]), 0)
    variance = tl.sum(spread) / count
    exponent = (variance.to(tl.int64, bitcast=True) >> 52 & 2047) - 1023
    most: tl.constexpr = 40 if rows.dtype.element_ty == tl.float16 else 100
    exponent = tl.where(variance > 0, tl.minimum(tl.maximum(5 - (exponent >> 1), -most), most), 0)
    tl.store(frame + d, ((exponent + 1023) << 52).to(tl.float64, bitcast=True))
    tl.store(frame + d + 1, ((1023 - exponent) << 52).to(tl.float64, bitcast=True))


@triton.jit(do_not_specialize=["ids", "n_rows", "n_runs", *launch.LAYOUT])
def encode_kernel(
    rows: tl.tensor,
    ids: tl.tensor,
    frames: tl.tensor,
    codes: tl.tensor,
    own_terms: tl.tensor,
    factors: tl.tensor,
    n_rows: tl.int64,
    n_runs: tl.int32,
    feature_units: tl.int32,
    batch_units: tl.int64,
    row_units: tl.int64,
    stride: tl.int64,
    UNIT: tl.constexpr,
    DENSE: tl.constexpr,
    SLICE: tl.constexpr,
    RAW: tl.constexpr,
) -> None:
    """Writes the codes and own terms of ROWS rows.

    Each frame serves `n_runs` matrices. With `factors`, rows are scaled to length 1, and the
    factors are stored.
    """
    d, stride = feature_units * UNIT, 1 if DENSE else stride
    tiles = tl.cdiv(n_rows, ROWS)
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    place = (tl.program_id(0) % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = place < n_rows
    index = place if ids is None else tl.load(ids + place, live, 0)
    starts = rows + (matrix * batch_units + index * row_units) * UNIT
    place += matrix * n_rows
    factor = None if factors is None else _unit_factors(starts, live, stride, d, SLICE)
    frame = frame_of(frames, matrix // n_runs, d)
    own = encode_rows(starts, live, stride, factor, frame, codes + place * pitch(d), d, SLICE, RAW)
    tl.store(own_terms + place, own, live)
    if factors is not None:
        tl.store(factors + place, factor, live)


@triton.jit
def pitch(d: tl.tensor) -> tl.tensor:
    """Returns the stored width of a row of codes: a multiple of 16, so that loads are wide."""
    return (d + 15) // 16 * 16


@triton.jit
def frame_of(frames: tl.tensor, problem: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Returns a pointer to one problem's frame."""
    return frames + problem * pitch(d + 2)


def compute_frames(
    rows: Tensor, dtype: torch.dtype, ids: Tensor | None = None, cosine: bool = False
) -> Tensor:
    """Returns a frame for each matrix of `rows` (batch, n, d), or for its rows `ids`."""
    batch, n_rows, n_features = rows.shape
    frames = rows.new_empty(batch, pitch.fn(n_features + 2), dtype=dtype)
    sizes = n_rows if ids is None else len(ids), n_features, *rows.stride()
    launch.launch(frame_kernel, batch, rows, ids, frames, *sizes, COSINE=cosine)
    return frames


def encode_matrices(
    rows: Tensor, frames: Tensor, ids: Tensor | None = None, cosine: bool = False, raw: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the codes of `rows` (batch, n, d), their own terms, and for cosines 1 / length."""
    batch, n_features = len(rows), rows.shape[2]
    n_rows = rows.shape[1] if ids is None else len(ids)
    codes = rows.new_empty(batch, n_rows, pitch.fn(n_features), dtype=torch.float16)
    own_terms = rows.new_empty(batch, n_rows, dtype=torch.float32)
    factors = rows.new_empty(batch, n_rows, dtype=torch.float64) if cosine else None
    sizes, constants = launch.layout(rows)
    launch.launch(
        encode_kernel,
        batch * -(-n_rows // ROWS.value),
        *(rows, ids, frames, codes, own_terms, factors, n_rows, batch // len(frames), *sizes),
        **constants,
        SLICE=slice_width(n_features),
        RAW=raw,
    )
    return codes, own_terms, factors
