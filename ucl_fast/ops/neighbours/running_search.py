"""A neighbour search in progress: it takes the bank a part at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ucl_fast.ops import backends
from ucl_fast.ops.inputs import check_finite
from ucl_fast.ops.neighbours.bank import Lists, Part, prepare

Kept: TypeAlias = dict[tuple[Any, ...], list[tuple[int, Part]]]  # prepared parts, and their sizes

# The values in a part of the bank, and the multiply-adds between two reports of progress.
_PART = {"cpu": 1 << 24, "other": 1 << 27}
_STEP = {"cpu": 1 << 36, "other": 1 << 42}


class Search:
    """One call's queries and bank, and the lists found so far."""

    def __init__(
        self,
        queries: Tensor,
        bank: Tensor | None,
        k: int,
        cosine: bool,
        backend: str,
        kept: Kept | None = None,
    ) -> None:
        self.queries, self.bank, self.k, self.others_only = queries, bank, k, bank is None
        self.rows, self._name = (queries, "queries") if bank is None else (bank, "bank")
        self.cosine, self.backend, self.kept = cosine, backend, kept
        self.lists = Lists.empty(queries, k)
        self._kind = "cpu" if queries.is_cpu else "other"

    def part(self, ids: Tensor) -> Part:
        return prepare(self.rows, ids, self.cosine, self.backend, self._name)

    def add(self, part: Part, at: Tensor) -> None:
        part.search(self.queries, at, self.others_only, *self.lists)

    def everywhere(self, at: Tensor, progress: Callable[[int, int], None] | None = None) -> None:
        """Searches the whole bank for the queries `at`. Progress counts pairs."""
        (n_bank, d), count, done = self.rows.shape, at.shape[0], 0
        for size, part in self._parts():
            step = max(256, _STEP[self._kind] // (size * max(d, 64)))
            for first in range(0, count, step):
                self.add(part, at if count <= step else at[first : first + step])
                done += size * min(step, count - first)
                if progress:
                    progress(done, count * n_bank)
            del part  # before the next is prepared

    def _parts(self) -> Iterable[tuple[int, Part]]:
        if self.kept is None:
            return self._prepared(_PART[self._kind])
        key = self.backend, self.cosine, self.backend == "native" and backends.native.active_isa()
        if key not in self.kept:
            self.kept[key] = list(self._prepared(1 << 30))
        return self.kept[key]

    def _prepared(self, values: int) -> Iterator[tuple[int, Part]]:
        """One part after another, so that only one need be held."""
        if self.backend != "native":
            check_finite(self.rows, self._name)
        n_bank, step = len(self.rows), max(1024, values // max(self.rows.shape[1], 64))
        for first in range(0, n_bank, step):
            ids = torch.arange(first, min(n_bank, first + step), device=self.rows.device)
            yield len(ids), self.part(ids)
