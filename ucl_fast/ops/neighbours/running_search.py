"""Holds a neighbour search in progress, which takes the bank a part at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ucl_fast.ops import backends
from ucl_fast.ops.inputs import check_finite
from ucl_fast.ops.neighbours.bank import BankPart, NeighbourLists, prepare_part

# A cache maps a backend, metric and instruction set to the bank's prepared parts and their sizes.
PartCache: TypeAlias = dict[tuple[Any, ...], list[tuple[int, BankPart]]]

# A part of the bank has this many values, unless it is cached.
_PART_VALUES = {"cpu": 1 << 24, "other": 1 << 27}
# Progress is reported after this many multiply-adds.
_PROGRESS_STEP = {"cpu": 1 << 36, "other": 1 << 42}


class RunningSearch:
    """Holds one call's queries and bank, and the neighbour lists found so far.

    With no `bank`, the queries are searched among themselves. With a `cache`, the bank's prepared
    parts are kept there for later searches.
    """

    def __init__(
        self,
        queries: Tensor,
        bank: Tensor | None,
        k: int,
        cosine: bool,
        backend: str,
        cache: PartCache | None = None,
    ) -> None:
        self.queries, self.bank, self.k, self.others_only = queries, bank, k, bank is None
        self.rows, self._name = (queries, "queries") if bank is None else (bank, "bank")
        self.cosine, self.backend, self.cache = cosine, backend, cache
        self.lists = NeighbourLists.empty(queries, k)
        self._device_kind = "cpu" if queries.is_cpu else "other"

    def prepare_part(self, ids: Tensor) -> BankPart:
        """Prepares the bank's rows `ids` for search."""
        return prepare_part(self.rows, ids, self.cosine, self.backend, self._name)

    def search_part(self, part: BankPart, at: Tensor) -> None:
        """Merges the rows of `part` into the lists of the queries `at`."""
        part.search(self.queries, at, self.others_only, *self.lists)

    def search_whole_bank(
        self, at: Tensor, progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Searches the whole bank for the queries `at`. Progress counts query-row pairs."""
        (n_bank, d), count, done = self.rows.shape, at.shape[0], 0
        for size, part in self._get_parts():
            step = max(256, _PROGRESS_STEP[self._device_kind] // (size * max(d, 64)))
            for first in range(0, count, step):
                self.search_part(part, at if count <= step else at[first : first + step])
                done += size * min(step, count - first)
                if progress:
                    progress(done, count * n_bank)
            del part  # This frees it before the next is prepared.

    def _get_parts(self) -> Iterable[tuple[int, BankPart]]:
        """Returns the bank's prepared parts and their sizes, from the cache if there is one."""
        if self.cache is None:
            return self._prepare_parts(_PART_VALUES[self._device_kind])
        key = self.backend, self.cosine, self.backend == "native" and backends.native.active_isa()
        if key not in self.cache:
            self.cache[key] = list(self._prepare_parts(1 << 30))
        return self.cache[key]

    def _prepare_parts(self, values: int) -> Iterator[tuple[int, BankPart]]:
        """Prepares and yields parts of about `values` values, so that only one need be held."""
        if self.backend != "native":
            check_finite(self.rows, self._name)
        n_bank, step = len(self.rows), max(1024, values // max(self.rows.shape[1], 64))
        for first in range(0, n_bank, step):
            ids = torch.arange(first, min(n_bank, first + step), device=self.rows.device)
            yield len(ids), self.prepare_part(ids)
