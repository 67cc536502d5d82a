"""Finds each query's k nearest rows of a bank, in two launches.

The first is a plain float16 product. Of each group of the bank's rows it keeps only the two lowest
bounds (codes.py). The second takes a query's bounds from the lowest on and measures their rows from
differences, until the next bound is above the k-th distance. When it comes to a group's second
bound, it measures the whole group. A group's rows lie far apart in the bank, so that a bank that is
sorted by class has few neighbours in any one.

Every listed distance comes from one piece of code, a row at a time, so equal rows get equal bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.codes import (
    ABSENT,
    LANES,
    compute_frames,
    encode_matrices,
    key_after,
    keys_of,
    limit_of,
    load_rows,
    pitch,
)
from ucl_fast.kernels.row_tiles import LAST
from ucl_fast.kernels.tiles import group_size, neighbours_tile, settle_tile

_BAND = tl.constexpr(16)  # tiles of queries that go through the bank together, and share its cache
_ONE_DIRECTION = tl.constexpr(1e-30)  # the most that rounding leaves between parallel unit rows
MOST_KEYS = 1 << 26  # the bounds held at once: 256 MB


@triton.jit(do_not_specialize=["n_queries", "n_bank", "n_groups", "d"])
def bounds_kernel(
    query_codes: tl.tensor,
    query_own_terms: tl.tensor,
    bank_codes: tl.tensor,
    bank_own_terms: tl.tensor,
    lowest: tl.tensor,
    n_queries: tl.int32,
    n_bank: tl.int32,
    n_groups: tl.int32,
    d: tl.int32,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    BANK: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Fills `lowest` (n_queries, n_groups, 2). Group g is the rows g, g + n_groups, and so on."""
    COUNT: tl.constexpr = BANK // GROUP
    per_band = _BAND * tl.cdiv(n_groups, COUNT)
    band, inside = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(_BAND, tl.cdiv(n_queries, QUERIES) - band * _BAND)
    queries = ((band * _BAND + inside % height) * QUERIES + tl.arange(0, QUERIES)).to(tl.int64)
    first, lanes = inside // height * COUNT, tl.arange(0, BANK)
    rows = (lanes % GROUP).to(tl.int64) * n_groups + first + lanes // GROUP
    live, real = queries < n_queries, (rows < n_bank) & (first + lanes // GROUP < n_groups)

    mine, theirs = query_codes + queries * pitch(d), bank_codes + rows * pitch(d)
    dots = tl.zeros((QUERIES, BANK), tl.float32)
    for feature in range(0, d, FEATURES):
        x = load_rows(mine, live, 1, feature, pitch(d), FEATURES, tl.float16)
        y = load_rows(theirs, real, 1, feature, pitch(d), FEATURES, tl.float16)
        dots = tl.dot(x, tl.trans(y), dots)
    bounds = tl.load(bank_own_terms + rows, real, ABSENT)[None, :] - 2 * dots
    bounds += tl.load(query_own_terms + queries, live, 0)[:, None]
    keys = tl.reshape(keys_of(bounds, (lanes % GROUP)[None, :]), (QUERIES, COUNT, GROUP))
    best = tl.min(keys, 2)
    groups = first + tl.arange(0, COUNT)[None, :]
    at = lowest + (queries[:, None] * n_groups + groups) * 2
    tl.store(at, best, live[:, None] & (groups < n_groups))
    tl.store(at + 1, key_after(keys, best, 2), live[:, None] & (groups < n_groups))


@triton.jit
def _measure(
    query: tl.tuple,
    bank: tl.tuple,
    factors: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    SLICE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the squared distances to these places of the bank in float64, and their indices."""
    start, stride, own_factor, d = query
    rows, ids, row_stride, bank_stride = bank
    index = tl.load(ids + places, wanted, 0)
    if factors is not None:
        factor = tl.load(factors + places, wanted, 0)
    one = tl.zeros((1,), tl.int32)
    squares = tl.zeros((places.shape[0], SLICE), tl.float64)
    for first in range(0, d, SLICE):
        x = load_rows(start + one, one == 0, stride, first, d, SLICE, tl.float64)
        y = load_rows(rows + index * row_stride, wanted, bank_stride, first, d, SLICE, tl.float64)
        # Written as fused, so that the compiler has no choice of which product to round.
        gap = x - y if factors is None else tl.fma(y, -factor[:, None], x * own_factor)
        squares = tl.fma(gap, gap, squares)
    distance = tl.sum(squares, 1)
    if factors is not None:
        distance = tl.where(distance < _ONE_DIRECTION, 0, distance)
        distance = tl.where(tl.minimum(factor, own_factor) == 0, 2, distance)
    return distance, index


@triton.jit
def _farthest(distances: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the largest distance in a list, and the highest index that has it."""
    distance = tl.max(distances)
    return distance, tl.max(tl.where(distances == distance, ids, -1))


@triton.jit
def _insert(state: tl.tuple, distance: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Puts a row in the place of the list's farthest, if it is nearer."""
    distances, ids, far, far_id = state
    nearer = (distance < far) | (distance == far) & (index < far_id)
    taken = ids == tl.where(nearer, far_id, -2)
    distances, ids = tl.where(taken, distance, distances), tl.where(taken, index, ids)
    far, far_id = _farthest(distances, ids)
    return distances, ids, far, far_id


_SETTLE_SIZES = ["k", "n_bank", "n_groups", "group", "others_only", "d"]
_STRIDES = ["row_stride", "stride", "bank_row_stride", "bank_stride"]


@triton.jit(do_not_specialize=["at", "ids", *_SETTLE_SIZES, *_STRIDES])
def settle_kernel(
    queries: tl.tensor,
    at: tl.tensor,
    query_factors: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    factors: tl.tensor,
    frame: tl.tensor,
    lowest: tl.tensor,
    all_indices: tl.tensor,
    all_distances: tl.tensor,
    k: tl.int32,
    n_bank: tl.int32,
    n_groups: tl.int32,
    group: tl.int32,
    others_only: tl.int32,
    d: tl.int32,
    row_stride: tl.int64,
    stride: tl.int64,
    bank_row_stride: tl.int64,
    bank_stride: tl.int64,
    K: tl.constexpr,
    KEYS: tl.constexpr,
    SLICE: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """Merges this part of the bank into one query's list of neighbours, and sorts the list."""
    program = tl.program_id(0).to(tl.int64)
    row, gain = tl.load(at + program), tl.load(frame + d).to(tl.float64)
    own_factor = 1.0 if query_factors is None else tl.load(query_factors + program)
    query = queries + row * row_stride, stride, own_factor, d
    bank = rows, ids, bank_row_stride, bank_stride
    itself = tl.where(others_only != 0, row, -1)
    slots, one = tl.arange(0, K), tl.zeros((1,), tl.int32)
    distances = tl.load(all_distances + row * k + slots, slots < k, -1)
    indices = tl.load(all_indices + row * k + slots, slots < k, -1)
    finite = tl.zeros((), tl.float64)
    for first in range(0, d, SLICE):
        finite += tl.sum(
            load_rows(query[0] + one, one == 0, stride, first, d, SLICE, tl.float64) * 0
        )
    tl.debug_barrier()  # every thread has read the list before one writes it
    if finite != 0:
        tl.store(all_distances + row * k + slots, float("nan"), slots < k)
        tl.store(all_indices + row * k + slots, slots, slots < k)
        return
    far, far_id = _farthest(distances, indices)
    state = distances, indices, far, far_id

    lowest += program * n_groups * 2
    for first in range(0, 2 * n_groups, KEYS):
        entries = first + tl.arange(0, KEYS)
        keys = tl.load(lowest + entries, entries < 2 * n_groups, LAST)
        key = tl.min(keys)
        while key <= limit_of(state[2] * gain * gain):
            entry = tl.min(tl.where(keys == key, entries, LAST))
            keys = tl.where(entries == entry, LAST, keys)
            lead, is_lead = tl.load(lowest + entry // 2 * 2) & LANES, entry % 2 == 0
            for start in range(
                tl.where(is_lead, lead, 0), tl.where(is_lead, lead + 1, group), TOGETHER
            ):
                lanes, lane = start + tl.arange(0, TOGETHER), start
                places = lanes.to(tl.int64) * n_groups + entry // 2
                wanted = lanes < 0
                # The group's other rows are filtered together, with room for rounding.
                if not is_lead:
                    wanted = (lanes < group) & (lanes != lead) & (places < n_bank)
                    rough = _measure(query, bank, factors, places, wanted, SLICE)[0]
                    wanted &= rough * (1 - 2.0**-22) <= state[2] + _ONE_DIRECTION * 2
                    lane = tl.min(tl.where(wanted, lanes, LAST))
                while lane < LAST:
                    place = tl.cast(lane, tl.int64) * n_groups + entry // 2 + one
                    distance, index = _measure(query, bank, factors, place, place < n_bank, SLICE)
                    if tl.max(index) != itself:
                        state = _insert(state, tl.max(distance), tl.max(index))
                    lane = tl.min(tl.where(wanted & (lanes > lane), lanes, LAST))
            key = tl.min(keys)

    distances, indices, far, far_id = state
    for step in range(k):
        tl.store(all_distances + row * k + k - 1 - step, far)
        tl.store(all_indices + row * k + k - 1 - step, far_id)
        distances = tl.where(indices == far_id, -1, distances)
        far, far_id = _farthest(distances, indices)


class TritonPart:
    """Holds the rows `ids` of a bank as float16 codes. It is the GPU's `BankPart`."""

    def __init__(self, rows: Tensor, ids: Tensor, cosine: bool) -> None:
        self.rows, self.ids, self.cosine = rows, ids, cosine
        wide = cosine or rows.dtype == torch.float64
        self.frame = compute_frames(
            rows[None], torch.float64 if wide else torch.float32, ids, cosine
        )
        self.codes, self.own_terms, self.factors = encode_matrices(
            rows[None], self.frame, ids, cosine
        )

    def search(
        self, queries: Tensor, at: Tensor, others_only: bool, indices: Tensor, distances: Tensor
    ) -> None:
        """Merges these rows into the neighbour lists of the queries `at`."""
        (_, n_features), k, n_bank = queries.shape, indices.shape[1], len(self.ids)
        capability = launch.capability(queries.device)
        frame = self.frame.double() if queries.dtype == torch.float64 else self.frame
        group = group_size(n_bank, k, capability)
        n_groups = -(-n_bank // group)
        settling = settle_tile(n_features, k)
        step = max(1, MOST_KEYS // (2 * n_groups + n_features))
        for block in at.split(step) if len(at) > step else (at,):
            count, tile = block.shape[0], neighbours_tile(n_features, block.shape[0], capability)
            codes, own_terms, factors = encode_matrices(queries[None], frame, block, self.cosine)
            lowest = codes.new_empty(count, n_groups, 2, dtype=torch.int32)
            launch.launch(
                bounds_kernel,
                -(-count // tile.queries) * -(-n_groups * group // tile.bank),
                *(
                    codes,
                    own_terms,
                    self.codes,
                    self.own_terms,
                    lowest,
                    count,
                    n_bank,
                    n_groups,
                    n_features,
                ),
                GROUP=group,
                QUERIES=tile.queries,
                BANK=tile.bank,
                FEATURES=tile.features,
                num_warps=tile.num_warps,
                num_stages=tile.num_stages,
                maxnreg=tile.registers,
            )
            launch.launch(
                settle_kernel,
                count,
                *(queries, block, factors, self.rows, self.ids, self.factors, frame, lowest),
                *(indices, distances, k, n_bank, n_groups, group, int(others_only), n_features),
                *(*queries.stride(), *self.rows.stride()),
                K=settling.slots,
                KEYS=settling.keys,
                SLICE=settling.slice,
                TOGETHER=settling.together,
                num_warps=settling.num_warps,
            )
