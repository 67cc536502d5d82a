"""Tile sizes, as pure functions of the shape and the card."""

from typing import NamedTuple

from ucl_fast.kernels.launch import power_of_two


class ScoreTile(NamedTuple):
    rows: int
    classes: int
    num_warps: int


def score_tile(n_classes: int, in_double: bool) -> ScoreTile:
    # 16 floats a thread keep four 16-byte loads in flight. A double takes two registers, and its
    # exp a few dozen more.
    per_thread = 4 if in_double else 16
    # Rows wider than a tile are few, so each gets more threads.
    num_warps = 8 if n_classes > 2048 else 4
    elements = per_thread * 32 * num_warps
    classes = power_of_two(n_classes, 16, elements)
    return ScoreTile(elements // classes, classes, num_warps)


class AssignTile(NamedTuple):
    points: int
    centroids: int
    features: int
    num_warps: int
    num_stages: int


def assign_tile(n_features: int, item_size: int, capability: int) -> AssignTile:
    """`item_size` is the operands'. The number of clusters has no say, or it would recompile."""
    if item_size == 8 or capability < 80:
        # No tensor cores, so each thread holds its operands in registers: small tiles.
        return AssignTile(32, 32, 16, 4, 1)
    if item_size == 4:
        # tf32x3 splits each operand in two, which doubles its registers.
        return AssignTile(128, 64, power_of_two(n_features, 16, 32), 8, 2)
    # Up to 128 features, the points stay in shared memory while the centroids stream past.
    features = power_of_two(n_features, 16, 128) if n_features <= 128 else 64
    # Only sm_90 has the shared memory for 128 centroids; the others fit the 99 KB of sm_86.
    return AssignTile(128, 128 if capability == 90 else 64, features, 8, 3)


class NormTile(NamedTuple):
    rows: int
    parts: int
    num_warps: int


def norm_tile(channels: int) -> NormTile:
    """For a power of two up to 64 channels."""
    # Every program reads all partial sums, so those are held to 16 KB. A thread takes 16 values.
    return NormTile(4096 // channels, 2048 // channels, 8)
