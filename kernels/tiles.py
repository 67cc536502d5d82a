"""Tile sizes, as pure functions of the shape and the GPU."""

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


def score_part(n_classes: int) -> int:
    """How many of a row's logits one program reads. The rows have no say, or their bits would."""
    # Up to four tiles, the second launch costs more than it saves. One program merges 64 parts.
    return n_classes if n_classes <= 16384 else 8192 * -(-n_classes // (64 * 8192))


def slice_width(n_features: int) -> int:
    """Features read at once by the kernels that take 16 rows a program."""
    return power_of_two(n_features, 16, 64)


class AssignTile(NamedTuple):
    points: int
    centroids: int
    features: int  # in one product
    slice: int  # read at once outside the product, where a thread holds them as float32 or float64
    raw: bool  # whether float16 points are multiplied as they are
    num_warps: int
    num_stages: int
    registers: int = 255


def assign_tile(n_features: int, item_size: int, real_size: int, capability: int) -> AssignTile:
    """For the sizes of a point's values and of the type that they are centred in.

    The number of clusters has no say, or it would recompile.
    """
    if capability < 80:
        # Triton uses no tensor cores here, so each thread holds its operands in registers.
        return AssignTile(32, 32, 16, 16, False, 4, 1)
    if real_size == 8:
        return AssignTile(64, 64, power_of_two(n_features, 16, 32), 16, False, 4, 2)
    # Only sm_90 has the shared memory for 128 centroids; the others fit the 99 KB of sm_86.
    centroids = 128 if capability == 90 else 64
    if n_features <= 128:  # the points' codes stay at hand while the centroids stream past
        return AssignTile(64, centroids, power_of_two(n_features, 16, 128), 32, False, 4, 2)
    return AssignTile(64, centroids, 128 // item_size, 32, True, 4, 3)


class NeighboursTile(NamedTuple):
    queries: int
    bank: int
    features: int
    num_warps: int
    num_stages: int
    registers: int = 255


def neighbours_tile(n_features: int, n_queries: int, capability: int) -> NeighboursTile:
    if capability < 80:
        return NeighboursTile(32, 32, 16, 4, 1)
    features = power_of_two(n_features, 16, 64)
    if n_queries <= 32:  # reading the bank is all the cost
        return NeighboursTile(16, 128, features, 4, 3)
    return NeighboursTile(128, 128, features, 8, 3)


def group_size(n_bank: int, k: int, capability: int) -> int:
    """Of the bank's rows, for each of which the product keeps two bounds.

    About k^2 size / (2 n_bank) groups hold two neighbours and are measured whole. The size is the
    largest that keeps their rows below k.
    """
    sizes = (128, 32, 8) if capability >= 80 else (32, 8)
    return next((size for size in sizes if k * size * size <= 2 * n_bank), 2)


class SettleTile(NamedTuple):
    slots: int
    keys: int
    slice: int
    together: int  # rows of a group that are measured at once
    num_warps: int


def settle_tile(n_features: int, k: int) -> SettleTile:
    slots = max(32, 1 << (k - 1).bit_length())
    num_warps = 4 if slots <= 1024 else 8
    width = power_of_two(n_features, 16, 512)
    return SettleTile(slots, 4096, width, min(32, 2048 // width), num_warps)


class NormTile(NamedTuple):
    rows: int
    parts: int
    num_warps: int


def norm_tile(channels: int) -> NormTile:
    """For a power of two up to 64 channels."""
    # Every program reads all partial sums, so those are held to 16 KB. A thread takes 16 values.
    return NormTile(4096 // channels, 2048 // channels, 8)
