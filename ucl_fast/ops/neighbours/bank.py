"""A part of a bank, prepared for search, on each backend.

Every query has a list of its k nearest rows so far, ordered by distance and then by index. A part
merges its rows into those lists. So a bank can be cut up in any way, and the result is the same.
"""

import mmap
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.assign import squared_distances
from ucl_fast.ops.devices import widest_float
from ucl_fast.ops.inputs import check_finite, row_blocks, unit_rows

_UNFILLED = 1 << 62  # and above: the indices of a list's empty places
_BLOCK = 1024  # the reference holds this many queries by this many rows of the bank


class Lists(NamedTuple):
    indices: Tensor
    distances: Tensor

    @classmethod
    def empty(cls, queries: Tensor, k: int) -> "Lists":
        indices = torch.arange(_UNFILLED, _UNFILLED + k, device=queries.device)
        shape = queries.shape[0], k
        return cls(
            indices.expand(shape).contiguous(),
            queries.new_full(shape, torch.inf, dtype=widest_float(queries)),
        )


class Part(Protocol):
    def search(
        self, queries: Tensor, at: Tensor, others_only: bool, indices: Tensor, distances: Tensor
    ) -> None:
        """For the queries `at`. With `others_only`, query i does not find row i of the bank."""


def prepare(rows: Tensor, ids: Tensor, cosine: bool, backend: str, name: str) -> Part:
    """The rows `ids` of a bank. Only the C++ part checks that they are finite."""
    if backend == "native":
        return NativePart(rows, ids, cosine, name)
    if backend == "torch":
        return TorchPart(rows, ids, cosine)
    from ucl_fast.kernels.neighbours import TritonPart

    return TritonPart(rows, ids, cosine)


def _aligned_bytes(size: int) -> Tensor:
    """Large blocks are mapped: in glibc's heap, one aligned block after another leaves holes."""
    if size < 1 << 22:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)


class NativePart:
    """Starts with int8 codes, and changes to int16 if those leave too many rows to measure."""

    def __init__(self, rows: Tensor, ids: Tensor, cosine: bool, name: str) -> None:
        self.rows, self.ids, self.cosine, self.name = rows, ids, cosine, name
        self.measured = 0  # exact distances so far
        self._wasted = 0
        self._encode(coarse=True)

    def _encode(self, coarse: bool) -> None:
        size = backends.native.bank_bytes(len(self.ids), self.rows.shape[1], coarse)
        codes = coarse, _aligned_bytes(size)
        if not backends.native.prepare_bank(*self._bank(*codes), torch.get_num_threads()):
            check_finite(self.rows, self.name)
        self._codes = codes  # in one step, for other threads that search meanwhile

    def _bank(self, coarse: bool, memory: Tensor) -> tuple[object, object, bool, bool, object]:
        return to_dlpack(self.rows), to_dlpack(self.ids), self.cosine, coarse, to_dlpack(memory)

    def search(
        self, queries: Tensor, at: Tensor, others_only: bool, indices: Tensor, distances: Tensor
    ) -> None:
        if self._codes[0] and self._wasted > len(self.ids):  # as much as encoding again costs
            self._encode(coarse=False)
        measured = backends.native.neighbours(
            *self._bank(*self._codes), to_dlpack(queries), to_dlpack(at), others_only,
            to_dlpack(indices), to_dlpack(distances), torch.get_num_threads(),
        )  # fmt: skip
        self.measured += measured
        # One exact distance takes as long as int8 saves on about a hundred pairs.
        fair = len(at) * (2 * indices.shape[1] + len(self.ids) // 100)
        self._wasted = max(0, self._wasted + measured - fair)


class TorchPart:
    """The reference implementation, in float64, a block of queries and of the bank at a time."""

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
            lists = Lists(indices[block], distances[block])
            for ids in self.ids.split(_BLOCK):
                found = self._nearest(x, self._read(self.rows[ids]), ids, block, others_only, k)
                lists = _merged(lists, found, k)
            indices[block] = torch.where(bad, torch.arange(k, device=x.device), lists.indices)
            distances[block] = lists.distances.masked_fill(bad, torch.nan)

    def _nearest(
        self, x: Tensor, y: Tensor, ids: Tensor, own: Tensor, others_only: bool, k: int
    ) -> Lists:
        """Ranks by a product, and measures from differences all that may be among the first k."""
        ranks = squared_distances(x, y)
        blind = ((x == 0).all(1)[:, None] | (y == 0).all(1)) & self.cosine
        itself = (own[:, None] == ids) & others_only
        ranks = ranks.masked_fill(blind, 2).masked_fill(itself, torch.inf)
        last = ranks.topk(min(k, len(y)), largest=False).values[:, -1:]
        count = int((ranks <= last * (1 + 1e-6) + 1e-30 * self.cosine).sum(1).max())
        places = ranks.topk(count, largest=False, sorted=False).indices
        blocks = row_blocks(len(x), count * x.shape[1])
        exact = torch.cat([(x[rows, None] - y[places[rows]]).square().sum(2) for rows in blocks])
        if self.cosine:
            exact = exact.masked_fill(exact < 1e-30, 0).masked_fill(blind.gather(1, places), 2)
        gone = itself.gather(1, places)
        return Lists(
            ids[places].masked_fill(gone, _UNFILLED + k), exact.masked_fill(gone, torch.inf)
        )


def _merged(first: Lists, second: Lists, k: int) -> Lists:
    indices, by_index = torch.cat([first.indices, second.indices], 1).sort(1)
    distances = torch.cat([first.distances, second.distances], 1).gather(1, by_index)
    distances, order = distances.sort(dim=1, stable=True)
    return Lists(indices.gather(1, order[:, :k]), distances[:, :k])
