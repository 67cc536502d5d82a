"""Each cluster's weighted sum of rows, in fixed point.

Integer atomics give the same bits in any order, where float atomics do not, and a row that leaves
takes out exactly what it put in. So only rows that change cluster touch the sums.

A cluster has d + 1 sums, the last for its weight. Each is a whole part and a fraction, two int64 of
62 - log2(n) bits a term: over 80 bits below the feature's largest value, for a million rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels.nearest import SLICE, load_rows


def fixed_point_scales(points: Tensor, weights: Tensor) -> Tensor:
    """(batch, d + 2) powers of two: each feature's scale, the weight's, and the fraction's."""
    bits = 62 - points.shape[1].bit_length()
    low, high = points.aminmax(dim=1)
    heaviest = weights.amax(1, keepdim=True)
    largest = torch.cat([torch.maximum(-low, high).double() * heaviest, heaviest], 1)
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
) -> None:
    whole = values.to(tl.int64)
    fraction = ((values - whole.to(tl.float64)) * fraction_scale).to(tl.int64)
    tl.atomic_add(new, whole, joins & (whole != 0), sem="relaxed")
    tl.atomic_add(old, -whole, leaves & (whole != 0), sem="relaxed")
    tl.atomic_add(new + 1, fraction, joins & (fraction != 0), sem="relaxed")
    tl.atomic_add(old + 1, -fraction, leaves & (fraction != 0), sem="relaxed")


@triton.jit
def move_rows(
    starts: tl.tensor,
    stride: tl.int64,
    weight: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    joins: tl.tensor,
    sums: tl.tensor,
    members: tl.tensor,
    scales: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Moves the rows at `starts` where `joins` holds, from cluster `old` (or -1) to `new`."""
    joins = joins & (weight > 0)
    leaves = joins & (old >= 0)
    tl.atomic_add(members + new, 1, joins, sem="relaxed")
    tl.atomic_add(members + old, -1, leaves, sem="relaxed")
    old_sums = sums + old.to(tl.int64) * (2 * D + 2)
    new_sums = sums + new.to(tl.int64) * (2 * D + 2)
    fraction_scale = tl.load(scales + D + 1)
    mass = weight * tl.load(scales + D)
    _move(old_sums + 2 * D, new_sums + 2 * D, leaves, joins, mass, fraction_scale)
    for first in range(0, D, SLICE):
        features = first + tl.arange(0, SLICE)
        x = load_rows(starts, joins, stride, first, D, SLICE, tl.float64)
        values = x * weight[:, None] * tl.load(scales + features, features < D, 0)[None, :]
        at = 2 * features[None, :]
        _move(
            old_sums[:, None] + at, new_sums[:, None] + at, leaves[:, None], joins[:, None],
            values, fraction_scale,
        )  # fmt: skip


@triton.jit
def read_sums(
    sums: tl.tensor,
    scales: tl.tensor,
    clusters: tl.tensor,
    features: tl.tensor,
    inside: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """The sums in float64, for indices that broadcast to `inside`. Feature D is the weight."""
    at = sums + clusters.to(tl.int64) * (2 * D + 2) + 2 * features
    whole = tl.load(at, inside, 0, volatile=True).to(tl.float64)
    fraction = tl.load(at + 1, inside, 0, volatile=True).to(tl.float64)
    return (whole + fraction / tl.load(scales + D + 1)) / tl.load(scales + tl.minimum(features, D))
