"""An online softmax: running sums of a row, relative to its maximum so far."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
# NaN has no such constant: Triton would find it unequal to itself, and so changed, at each launch.
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def load_logits(
    starts: tl.tensor, stride: tl.int64, columns: tl.tensor, inside: tl.tensor, REAL: tl.constexpr
) -> tl.tensor:
    """A tile of the rows at `starts`, with -inf outside."""
    z = tl.load(starts[:, None] + columns[None, :].to(tl.int64) * stride, inside, 0)
    if z.dtype != tl.float64:
        z = z.to(tl.float32)  # the interpreter converts bfloat16 to nothing else
    return tl.where(inside, z.to(REAL), -INF)


@triton.jit
def exponents(z: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """(z - top) * scale, cut off where 2^y is 0 in any type, so that y * 2^y is never NaN."""
    return tl.maximum((z - tl.where(top == -INF, 0, top)) * scale, -1100)


@triton.jit
def add_tile(
    plain: tl.tensor,
    weighted: tl.tensor,
    z: tl.tensor,
    old_top: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's sum of 2^y and of y 2^y, moved from `old_top` to `top`, with the tile added."""
    shift = exponents(old_top, top, scale)
    y = exponents(z, top[:, None], scale)
    terms = tl.exp2(y)
    kept = tl.exp2(shift)
    return (
        plain * kept + tl.sum(terms, 1),
        (weighted + shift * plain) * kept + tl.sum(terms * y, 1),
    )


@triton.jit
def track_top(
    z: tl.tensor, columns: tl.tensor, top: tl.tensor, winner: tl.tensor, first_nan: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile without its NaNs, and each row's maximum, first argmax and first NaN so far."""
    is_nan = z != z
    first_nan = tl.minimum(first_nan, tl.min(tl.where(is_nan, columns[None, :], 2**31 - 1), 1))
    z = tl.where(is_nan, -INF, z)
    tile_top = tl.max(z, 1)
    tile_winner = tl.min(tl.where(z == tile_top[:, None], columns[None, :], 2**31 - 1), 1)
    return z, tl.maximum(top, tile_top), tl.where(tile_top > top, tile_winner, winner), first_nan
