"""Keeps each cluster's weighted sum of rows, in fixed point.

Integer atomics give the same bits in any order, where float atomics do not, and a row that leaves
takes out exactly what it put in. So only rows that change cluster touch the sums.

A cluster has d + 1 sums, the last for its weight. Each is a whole part and a fraction, two int64 of
62 - log2(n) bits a term: over 80 bits below the feature's largest value, for a million rows. The
whole parts lie together, so that a row's atomics fall in few cache lines.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels.codes import load_rows

_WIDTH = tl.constexpr(128)


def fixed_point_scales(n_samples: int, sizes: Tensor, weights: Tensor | None) -> Tensor:
    """Returns (batch, d + 2) powers of two that scale the features, weight and fraction.

    `sizes` (batch, d) is each feature's largest absolute value, in float64.
    """
    bits = 62 - n_samples.bit_length()
    largest = torch.nn.functional.pad(sizes, (0, 1), value=1)
    if weights is not None:
        largest *= weights.amax(1, keepdim=True)
    exponents = torch.nn.functional.pad(bits - largest.frexp().exponent, (0, 1), value=bits)
    return ((exponents.long().clamp(-1000, 1000) + 1023) << 52).view(torch.float64)


@triton.jit
def _move(
    old: tl.tensor,
    new: tl.tensor,
    leaves: tl.tensor,
    joins: tl.tensor,
    values: tl.tensor,
    fraction_scale: tl.tensor,
    d: tl.tensor,
) -> None:
    """Subtracts `values` from the sums at `old` and adds them to those at `new`, in fixed point."""
    whole = values.to(tl.int64)
    fraction = ((values - whole.to(tl.float64)) * fraction_scale).to(tl.int64)
    tl.atomic_add(new, whole, joins & (whole != 0), sem="relaxed")
    tl.atomic_add(old, -whole, leaves & (whole != 0), sem="relaxed")
    tl.atomic_add(new + d + 1, fraction, joins & (fraction != 0), sem="relaxed")
    tl.atomic_add(old + d + 1, -fraction, leaves & (fraction != 0), sem="relaxed")


@triton.jit
def move_row(
    start: tl.tensor,
    stride: tl.int64,
    weight: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    sums: tl.tensor,
    members: tl.tensor,
    scales: tl.tensor,
    d: tl.tensor,
) -> None:
    """Moves the row at `start` from cluster `old` (or -1) to `new`."""
    one = tl.zeros((1,), tl.int32)
    joins = weight + one > 0
    leaves = joins & (old >= 0)
    tl.atomic_add(members + new + one, 1, joins, sem="relaxed")
    tl.atomic_add(members + old + one, -1, leaves, sem="relaxed")
    old_sums = sums + old.to(tl.int64) * (2 * d + 2)
    new_sums = sums + new.to(tl.int64) * (2 * d + 2)
    fraction_scale = tl.load(scales + d + 1)
    mass = weight * tl.load(scales + d + one)
    _move(old_sums + d + one, new_sums + d + one, leaves, joins, mass, fraction_scale, d)
    for first in range(0, d, _WIDTH):
        features = first + tl.arange(0, _WIDTH)[None, :]
        x = load_rows(start + one, joins, stride, first, d, _WIDTH, tl.float64)
        values = x * weight * tl.load(scales + features, features < d, 0)
        _move(
            old_sums + features,
            new_sums + features,
            leaves[:, None],
            joins[:, None],
            values,
            fraction_scale,
            d,
        )


@triton.jit
def read_sums(
    sums: tl.tensor,
    scales: tl.tensor,
    clusters: tl.tensor,
    features: tl.tensor,
    inside: tl.tensor,
    d: tl.tensor,
) -> tl.tensor:
    """Returns float64 sums at indices that broadcast to `inside`. Feature d is the weight."""
    at = sums + clusters.to(tl.int64) * (2 * d + 2) + features
    whole = tl.load(at, inside, 0).to(tl.float64)
    fraction = tl.load(at + d + 1, inside, 0).to(tl.float64)
    return (whole + fraction / tl.load(scales + d + 1)) / tl.load(scales + tl.minimum(features, d))
