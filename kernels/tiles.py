"""Chooses tile sizes, as pure functions of the shape and the GPU.

Sizes are arguments at run time, so all inputs that get one tile and alignment share a kernel.
"""

from typing import NamedTuple

from ucl_fast.kernels.launch import power_of_two

MOST_PARTS = 64  # the most parts that a row is split into, since one program merges them


class ScoreTile(NamedTuple):
    """Sizes the kernels that reduce rows of logits."""

    rows: int
    classes: int
    steps: int  # the loads that bring a thread its values of one row
    num_warps: int

    @property
    def narrow(self) -> int:
        """Returns the width that gives each thread two values, for gathers and for float64."""
        return max(1, 64 * self.num_warps // self.rows)


def score_tile(n_classes: int, in_double: bool, unit: int) -> ScoreTile:
    """Returns the tile for logits of which one load can bring `unit`."""
    # 16 floats a thread keep four 16-byte loads in flight. A double takes two registers, and its
    # exp a few dozen more.
    per_thread = 4 if in_double else 16
    # Rows wider than a tile are few, so each gets more threads.
    num_warps = 8 if n_classes > 2048 else 4
    elements = per_thread * 32 * num_warps
    classes = power_of_two(n_classes, 16, elements)
    return ScoreTile(elements // classes, classes, max(1, per_thread // unit), num_warps)


def score_part(n_classes: int) -> int:
    """Returns how many of a row's logits one program reads.

    It does not depend on the number of rows, or a row's result would depend on its batch.
    """
    # Up to four tiles, another launch costs more than it saves.
    return n_classes if n_classes <= 16384 else 8192 * -(-n_classes // (MOST_PARTS * 8192))


class SelectionTile(NamedTuple):
    """Sizes the kernels that select a row's k-th largest value."""

    rows: int
    held: int  # values of a row that stay in registers
    steps: int
    num_warps: int


def selection_tile(length: int, item_size: int, unit: int) -> SelectionTile:
    """Returns the tile for rows of this length. A short row gets one warp, and so no barrier."""
    per_thread = 16 if item_size == 8 else 32
    most = 8 * 32 * per_thread
    # A row that is too long to be held has a sample held, of at most a quarter of it.
    held = (
        power_of_two(length, 64, most) if length <= most else most // (2 if length < 2**16 else 1)
    )
    num_warps = max(1, held // (32 * per_thread))
    rows = 32 * num_warps * per_thread // held
    return SelectionTile(rows, held, per_thread // unit, num_warps)


def slice_width(n_features: int) -> int:
    """Returns how many features are read at once by the kernels that take 16 rows a program."""
    return 16 if n_features <= 16 else 64  # few choices, since each compiles anew


def screen_width(n_features: int, capability: int) -> int:
    """Returns the features in one product of k-means++. Before sm_80, threads hold its operands."""
    return slice_width(n_features) if capability >= 80 else 16


class AssignTile(NamedTuple):
    """Sizes the assignment kernel."""

    points: int
    centroids: int
    features: int  # in one product
    slice: int  # read at once outside the product, where a thread holds them as float32 or float64
    raw: bool  # whether float16 points are multiplied as they are
    num_warps: int
    num_stages: int
    registers: int = 255


def assign_tile(n_features: int, item_size: int, real_size: int, capability: int) -> AssignTile:
    """Returns the tile for points of `item_size` bytes a value, centred in `real_size` bytes.

    It does not depend on the number of clusters, or each number would compile again.
    """
    if capability < 80:
        # Triton uses no tensor cores here, so each thread holds its operands in registers.
        return AssignTile(
            points=32, centroids=32, features=16, slice=16, raw=False, num_warps=4, num_stages=1
        )
    is_blackwell = capability >= 100  # whose compiler spills registers at the larger sizes
    if real_size == 8:
        features = 16 if is_blackwell else power_of_two(n_features, 16, 32)
        return AssignTile(
            points=64,
            centroids=64,
            features=features,
            slice=16,
            raw=False,
            num_warps=4,
            num_stages=2,
        )
    # sm_90 has the shared memory for 128 centroids; the others are held to the 99 KB of sm_86.
    centroids, width = 128 if capability == 90 else 64, 16 if is_blackwell else 32
    holds_points = n_features <= 128  # their codes are loaded once, for all centroids
    return AssignTile(
        points=64,
        centroids=centroids,
        features=power_of_two(n_features, 16, 128) if holds_points else 128 // item_size,
        slice=width,
        raw=not holds_points,
        num_warps=4,
        num_stages=2 if holds_points else 3,
    )


class NeighboursTile(NamedTuple):
    """Sizes the product that bounds the distances from queries to a bank."""

    queries: int
    bank: int
    features: int
    num_warps: int
    num_stages: int
    registers: int = 255


def neighbours_tile(n_features: int, n_queries: int, capability: int) -> NeighboursTile:
    if capability < 80:
        return NeighboursTile(queries=32, bank=32, features=16, num_warps=4, num_stages=1)
    features = slice_width(n_features)
    if n_queries <= 32:  # reading the bank is all the cost
        return NeighboursTile(queries=16, bank=128, features=features, num_warps=4, num_stages=3)
    return NeighboursTile(queries=128, bank=128, features=features, num_warps=8, num_stages=3)


def group_size(n_bank: int, k: int, capability: int) -> int:
    """Returns how many rows of the bank form a group, of which the product keeps two bounds.

    About k^2 size / (2 n_bank) groups hold two neighbours and are measured whole. The size is the
    largest that keeps their rows below k.
    """
    sizes = (128, 32, 8) if capability >= 80 else (32, 8)
    return next((size for size in sizes if k * size * size <= 2 * n_bank), 2)


class SettleTile(NamedTuple):
    """Sizes the kernel that turns a query's bounds into its exact neighbours."""

    slots: int
    keys: int
    slice: int
    together: int  # rows of a group that are measured at once
    num_warps: int


def settle_tile(n_features: int, k: int) -> SettleTile:
    slots = max(32, 1 << (k - 1).bit_length())
    num_warps = 4 if slots <= 1024 else 8
    width = 128 if n_features <= 128 else 512  # a thread has one value, or four
    return SettleTile(
        slots=slots, keys=4096, slice=width, together=1024 // width, num_warps=num_warps
    )


class NormTile(NamedTuple):
    """Sizes the batch norm kernels."""

    rows: int
    channels: int
    parts: int
    num_warps: int


def norm_tile(channels: int) -> NormTile:
    # Every program reads all partial sums, so those are held to 16 KB. A thread takes 16 values.
    block = power_of_two(channels, 8, 64)
    return NormTile(rows=4096 // block, channels=block, parts=2048 // block, num_warps=8)
