"""Prepares a part of a bank for search, on each backend.

Every query has a list of its k nearest rows so far, ordered by distance and then by index. A part
merges its rows into those lists. So a bank can be cut up in any way, and the result is the same.
"""

import contextlib
import mmap
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.assign import squared_distances
from ucl_fast.ops.devices import widest_float
from ucl_fast.ops.inputs import check_finite, row_blocks, unit_rows

_UNFILLED = 1 << 62  # A list's empty places have indices from this one up.
_BLOCK = 1024  # The reference compares this many queries with this many rows of the bank at once.

_TRIAL_ENDS = 120, 1200  # After these many queries, the C++ search reviews its choice of codes.


class NeighbourLists(NamedTuple):
    """Holds each query's nearest rows so far and their squared distances, both (n, k)."""

    indices: Tensor
    distances: Tensor

    @classmethod
    def empty(cls, queries: Tensor, k: int) -> "NeighbourLists":
        """Returns lists with no neighbours yet: indices out of range, at infinite distances."""
        indices = torch.arange(_UNFILLED, _UNFILLED + k, device=queries.device)
        shape = queries.shape[0], k
        return cls(
            indices.expand(shape).contiguous(),
            queries.new_full(shape, torch.inf, dtype=widest_float(queries)),
        )


class BankPart(Protocol):
    """Stands for some rows of a bank that are ready to be searched."""

    def search(
        self, queries: Tensor, at: Tensor, others_only: bool, indices: Tensor, distances: Tensor
    ) -> None:
        """Merges this part's rows into the lists `indices` and `distances` of the queries `at`.

        With `others_only`, query i does not find row i of the bank.
        """


def prepare_part(rows: Tensor, ids: Tensor, cosine: bool, backend: str, name: str) -> BankPart:
    """Prepares the rows `ids` of a bank. Only the C++ part checks that they are finite."""
    if backend == "native":
        return NativePart(rows, ids, cosine, name)
    if backend == "torch":
        return TorchPart(rows, ids, cosine)
    from ucl_fast.kernels.neighbours import TritonPart

    return TritonPart(rows, ids, cosine)


def _aligned_bytes(size: int) -> Tensor:
    """Allocates aligned bytes. Large blocks are mapped, as they would fragment glibc's heap."""
    if size < 1 << 22:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has large pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class NativePart:
    """Searches in C++, on int8 codes at first and on int16 if those rule out too few rows."""

    def __init__(self, rows: Tensor, ids: Tensor, cosine: bool, name: str) -> None:
        self.rows, self.ids, self.cosine, self.name = rows, ids, cosine, name
        self._wasted = 0  # This counts the exact distances beyond what int8 codes are worth.
        self._encode(coarse=True)

    def _encode(self, coarse: bool) -> None:
        """Encodes the rows, as int8 if `coarse` and the processor multiplies that faster."""
        size = backends.native.bank_bytes(len(self.ids), self.rows.shape[1], coarse)
        codes = coarse, _aligned_bytes(size)
        if not backends.native.prepare_bank(
            *self._kernel_arguments(*codes), torch.get_num_threads()
        ):
            check_finite(self.rows, self.name)
        self._codes = codes  # One assignment keeps the pair consistent for other threads.

    def _kernel_arguments(
        self, coarse: bool, memory: Tensor
    ) -> tuple[object, object, bool, bool, object]:
        """Returns the arguments that describe this part to the C++ kernels."""
        return to_dlpack(self.rows), to_dlpack(self.ids), self.cosine, coarse, to_dlpack(memory)

    def search(
        self, queries: Tensor, at: Tensor, others_only: bool, indices: Tensor, distances: Tensor
    ) -> None:
        # A few queries go first, so that a large batch does not stay on codes that do not pay.
        is_on_trial = self._codes[0] and len(at) > _TRIAL_ENDS[-1]
        for some in at.tensor_split(_TRIAL_ENDS) if is_on_trial else [at]:
            self._search_some(queries, some, others_only, indices, distances)

    def _search_some(
        self, queries: Tensor, at: Tensor, others_only: bool, indices: Tensor, distances: Tensor
    ) -> None:
        is_coarse = self._codes[0]
        if is_coarse and self._wasted > len(self.ids):  # That is what encoding again costs.
            self._encode(coarse=False)
        measured = backends.native.neighbours(
            *self._kernel_arguments(*self._codes),
            to_dlpack(queries),
            to_dlpack(at),
            others_only,
            to_dlpack(indices),
            to_dlpack(distances),
            torch.get_num_threads(),
        )
        # One exact distance takes as long as int8 saves on about a hundred pairs.
        allowance = len(at) * (2 * indices.shape[1] + len(self.ids) // 100)
        self._wasted = max(0, self._wasted + measured - allowance)


class TorchPart:
    """Searches in float64, a block of queries and of the bank at a time. This is the reference."""

    def __init__(self, rows: Tensor, ids: Tensor, cosine: bool) -> None:
        self.rows, self.ids, self.cosine = rows, ids, cosine

    def _read(self, rows: Tensor) -> Tensor:
        rows = rows.to(widest_float(rows))
        return unit_rows(rows) if self.cosine else rows

    def search(
        self, queries: Tensor, at: Tensor, others_only: bool, indices: Tensor, distances: Tensor
    ) -> None:
        k = indices.shape[1]
        for block in at.split(_BLOCK):
            x = self._read(queries[block])
            bad = ~x.isfinite().all(1, keepdim=True)
            x = x.masked_fill(bad, 0)
            lists = NeighbourLists(indices[block], distances[block])
            for ids in self.ids.split(_BLOCK):
                found = self._nearest(x, self._read(self.rows[ids]), ids, block, others_only, k)
                lists = _merge_lists(lists, found, k)
            indices[block] = torch.where(bad, torch.arange(k, device=x.device), lists.indices)
            distances[block] = lists.distances.masked_fill(bad, torch.nan)

    def _nearest(
        self, x: Tensor, y: Tensor, ids: Tensor, query_ids: Tensor, others_only: bool, k: int
    ) -> NeighbourLists:
        """Returns the rows of `y` that may be among the first k, with distances from differences.

        A matrix product finds them. `ids` and `query_ids` are the indices of the rows of `y` and
        `x`.
        """
        estimates = squared_distances(x, y)
        has_zero_row = ((x == 0).all(1)[:, None] | (y == 0).all(1)) & self.cosine
        itself = (query_ids[:, None] == ids) & others_only
        estimates = estimates.masked_fill(has_zero_row, 2).masked_fill(itself, torch.inf)
        last = estimates.topk(min(k, len(y)), largest=False).values[:, -1:]
        count = int((estimates <= last * (1 + 1e-6) + 1e-30 * self.cosine).sum(1).max())
        places = estimates.topk(count, largest=False, sorted=False).indices
        blocks = row_blocks(len(x), count * x.shape[1])
        exact = torch.cat([(x[rows, None] - y[places[rows]]).square().sum(2) for rows in blocks])
        if self.cosine:
            exact = exact.masked_fill(exact < 1e-30, 0).masked_fill(
                has_zero_row.gather(1, places), 2
            )
        is_self = itself.gather(1, places)
        return NeighbourLists(
            ids[places].masked_fill(is_self, _UNFILLED + k), exact.masked_fill(is_self, torch.inf)
        )


def _merge_lists(first: NeighbourLists, second: NeighbourLists, k: int) -> NeighbourLists:
    """Returns the first k of both lists together, by distance and then by index."""
    indices, by_index = torch.cat([first.indices, second.indices], 1).sort(1)
    distances = torch.cat([first.distances, second.distances], 1).gather(1, by_index)
    distances, order = distances.sort(dim=1, stable=True)
    return NeighbourLists(indices.gather(1, order[:, :k]), distances[:, :k])
