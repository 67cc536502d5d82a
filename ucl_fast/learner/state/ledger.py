"""Every row that a learner holds: its id, its file, its label, and what it is used for.

Rows come in blocks, which never change. A row that gets another label is marked as gone and added
again. A block is made anew once most of it is gone, and small blocks are joined.
"""

import functools
import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.images.pixels import to_float
from ucl_fast.data.rows import Rows
from ucl_fast.learner.state.blocks import Block
from ucl_fast.store.parts import Part, bytes_by_row

POOL, JUNK, REJECTED = -1, -2, -3  # the labels of rows that are in no class
USED, HELD_OUT, COPY, GONE = range(4)  # the roles
_LARGEST_BLOCK = 32 << 20  # in bytes: the most that a save writes anew to erase one row
_SMALL_BLOCK = 1 << 20  # in bytes: a block under this is joined with its neighbour


def keys_of(values: Tensor) -> np.ndarray:
    """Each row's id: 63 bits of the SHA-256 of its framed pixels, or of its embedding."""
    digests = b"".join(hashlib.sha256(row).digest()[:8] for row in bytes_by_row(values))
    return np.frombuffer(digests, "<i8") & np.iinfo(np.int64).max


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Images become floats unless all are bytes."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len({part.dtype for part in parts}) > 1:
        parts = [to_float(part) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def places_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    """Returns the places at which each label stands, in rising order."""
    order = labels.argsort(kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts)[1:], strict=True))


class Index:
    """Finds ids. Of equal ones, the last."""

    def __init__(self, keys: np.ndarray, places: np.ndarray | None = None) -> None:
        order = keys.argsort(kind="stable")
        self._keys = np.concatenate([[-1], keys[order]])
        self._places = np.concatenate([[-1], order if places is None else places[order]])

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        """The place of each, or -1."""
        at = np.searchsorted(self._keys, keys, side="right") - 1
        return np.where(self._keys[at] == keys, self._places[at], -1)


@dataclass(frozen=True)
class Keyed:
    """Rows as the learner keeps them, with the id of each, and its file or None."""

    rows: Rows
    keys: np.ndarray
    files: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: np.ndarray) -> "Keyed":
        if index.dtype == bool and index.all():
            return self
        return Keyed(self.rows[torch.from_numpy(index)], self.keys[index], self.files[index])

    @staticmethod
    def join(parts: "Sequence[Keyed]") -> "Keyed":
        values = joined([part.rows.values.cpu() for part in parts])
        return Keyed(
            Rows(values, parts[0].rows.are_features),
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.files for part in parts]),
        )


def file_array(files: Sequence[str | None] | None, n_rows: int) -> np.ndarray:
    return np.full(n_rows, None) if files is None else np.array(files, dtype=object)


def _row_bytes(values: Tensor) -> int:
    """Returns what one row takes in a block, with its id, its label and its batch."""
    return values.shape[1:].numel() * values.element_size() + 20


class _Run(NamedTuple):
    """Rows that are to share a block: the one that they have, from `start`, or else a new one."""

    places: np.ndarray
    empty: Tensor
    block: Block | None = None
    start: int = 0

    def takes(self, later: "_Run") -> bool:
        is_alike = (self.empty.shape, self.empty.dtype) == (later.empty.shape, later.empty.dtype)
        is_small = len(self.places) * _row_bytes(self.empty) < _SMALL_BLOCK
        is_near = len(self.places) <= 2 * len(later.places)
        return (
            is_alike
            and is_small
            and is_near
            and len(later.places) * _row_bytes(later.empty) < _SMALL_BLOCK
        )


@dataclass(frozen=True, eq=False)
class Ledger:
    """A row's place counts through the blocks, and holds until the ledger is `compacted`."""

    blocks: tuple[Block, ...] = ()
    roles: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    ranks: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    """An exemplar's turn in its class's herding, from 0; -1 for other rows."""

    def _column(self, name: str) -> np.ndarray:
        columns = (block.column(name) for block in self.blocks)
        return np.concatenate([np.empty(0, np.int64), *columns])

    @functools.cached_property
    def keys(self) -> np.ndarray:
        return self._column("keys")

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The id that a row was learned with, or POOL, JUNK or REJECTED."""
        return self._column("labels")

    @functools.cached_property
    def batches(self) -> np.ndarray:
        """The number of the call that brought each row."""
        return self._column("batches")

    @functools.cached_property
    def files(self) -> np.ndarray:
        return np.concatenate([file_array(None, 0), *(block.files for block in self.blocks)])

    @functools.cached_property
    def alive(self) -> np.ndarray:
        is_alive: np.ndarray = self.roles != GONE
        return is_alive

    @functools.cached_property
    def has_values(self) -> np.ndarray:
        """Of images that were trained on, only the exemplars' pixels are kept."""
        kept = [block.empty.shape[1] > 0 for block in self.blocks]
        return np.repeat(np.array(kept, bool), np.diff(self._starts))

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.blocks)])

    @functools.cached_property
    def find(self) -> Index:
        return Index(self.keys[self.alive], np.flatnonzero(self.alive))

    def labels_of(self, keys: np.ndarray) -> np.ndarray:
        """POOL also for the rows that it does not hold."""
        labels: np.ndarray = np.append(self.labels, POOL)[self.find(keys)]
        return labels

    @property
    def next_batch(self) -> int:
        return int(self.batches[self.alive].max(initial=0)) + 1

    def places(self, labels: Sequence[int] | np.ndarray, *roles: int) -> np.ndarray:
        """Of the rows with one of these labels, and one of these roles if any is given."""
        has_role = np.isin(self.roles, roles) if roles else self.alive
        return np.flatnonzero(has_role & np.isin(self.labels, labels))

    def exemplars(self, classes: Sequence[int]) -> np.ndarray:
        """Their places: class by class in this order, each in the order of its picks."""
        places = np.flatnonzero(self.ranks >= 0)
        turns = Index(np.array(classes, np.int64))(self.labels[places])
        return places[np.lexsort((self.ranks[places], turns))]

    def values(self, places: np.ndarray) -> Tensor:
        """A copy of these rows, on the CPU."""
        if len(places) == 0:
            shapes = (block.empty for block in self.blocks)
            return next((empty for empty in shapes if empty.shape[1]), torch.empty(0, 0))
        owners = np.searchsorted(self._starts, places, side="right") - 1
        order = owners.argsort(kind="stable")
        blocks, firsts = np.unique(owners[order], return_index=True)
        runs = zip(blocks, np.split(places[order], firsts[1:]), strict=True)
        if len({self.blocks[b].empty.dtype for b in blocks}) > 1:
            values = joined([self.blocks[b].rows(own - self._starts[b]) for b, own in runs])
        else:
            empty = self.blocks[blocks[0]].empty
            values = empty.new_empty(len(places), *empty.shape[1:])
            for (b, own), first in zip(runs, firsts, strict=True):
                self.blocks[b].rows(own - self._starts[b], values[first : first + len(own)])
        return values if (np.diff(owners) >= 0).all() else values[torch.from_numpy(order.argsort())]

    def keyed(self, places: np.ndarray, are_features: bool) -> Keyed:
        return Keyed(Rows(self.values(places), are_features), self.keys[places], self.files[places])

    def marked(
        self, places: np.ndarray, *, role: int | None = None, ranks: np.ndarray | int = -1
    ) -> "Ledger":
        """With these rows' ranks set, and their role if one is given."""
        changed = replace(self, roles=self.roles.copy(), ranks=self.ranks.copy())
        changed.ranks[places] = ranks
        if role is not None:
            changed.roles[places] = role
        return changed

    def without(self, places: np.ndarray) -> "Ledger":
        return self.marked(places, role=GONE) if len(places) else self

    def added(
        self,
        seen: Keyed,
        labels: np.ndarray | int,
        batches: np.ndarray | int,
        roles: np.ndarray | int = USED,
        ranks: np.ndarray | int = -1,
    ) -> "Ledger":
        """With these rows at its end. It keeps their values, so no one else may."""
        if (n := len(seen)) == 0:
            return self
        values, columns = seen.rows.values, (np.full(n, labels), np.full(n, batches))
        size = max(1, _LARGEST_BLOCK // _row_bytes(values))
        blocks = (
            Block.of(values[run], *(column[run] for column in (seen.keys, *columns, seen.files)))
            for run in (slice(start, start + size) for start in range(0, n, size))
        )
        return Ledger(
            (*self.blocks, *blocks),
            np.concatenate([self.roles, np.full(n, roles, np.uint8)]),
            np.concatenate([self.ranks, np.full(n, ranks, np.int32)]),
        )

    def _copied_to(
        self, other: "Ledger", places: np.ndarray, values: Tensor, files: np.ndarray
    ) -> "Ledger":
        seen = Keyed(Rows(values, values.ndim == 2), self.keys[places], files)
        columns = self.labels, self.batches, self.roles, self.ranks
        return other.added(seen, *(column[places] for column in columns))

    def stripped(self, places: np.ndarray) -> "Ledger":
        """With the records of these rows, but not their values."""
        nothing = torch.empty(len(places), 0)
        return self._copied_to(self.without(places), places, nothing, self.files[places])

    def relocated(self, places: np.ndarray, files: np.ndarray) -> "Ledger":
        """With these rows' files at new paths."""
        ledger = self.without(places)
        for alike in (self.has_values[places], ~self.has_values[places]):
            ledger = self._copied_to(
                ledger, places[alike], self.values(places[alike]), files[alike]
            )
        return ledger

    def _files_at(self, places: np.ndarray) -> np.ndarray:
        """Returns the files of these rows, which are in rising order, from their blocks alone."""
        owners = np.searchsorted(self._starts, places, side="right") - 1
        runs = (
            self.blocks[b].files[places[owners == b] - self._starts[b]] for b in np.unique(owners)
        )
        return np.concatenate([file_array(None, 0), *runs])

    def compacted(self) -> "Ledger":
        """Returns the same rows in the same order, without the blocks that are mostly gone.

        A small block is joined with the one before it unless that is over twice its size. So a row
        is copied, and a ledger has small blocks, about as often as their size can double.
        """
        runs: list[_Run] = []
        for block, start in zip(self.blocks, self._starts, strict=False):
            left = start + np.flatnonzero(self.alive[start : start + len(block)])
            if len(left):
                runs.append(
                    _Run(left, block.empty, block if 2 * len(left) > len(block) else None, start)
                )
            while len(runs) > 1 and runs[-2].takes(runs[-1]):
                last, first = runs.pop(), runs.pop()
                runs.append(_Run(np.concatenate([first.places, last.places]), first.empty))
        if tuple(run.block for run in runs) == self.blocks:
            return self
        parts = []
        for run in runs:
            if run.block is None:
                values, files = self.values(run.places), self._files_at(run.places)
                parts.append(self._copied_to(Ledger(), run.places, values, files))
            else:
                whole = slice(run.start, run.start + len(run.block))
                parts.append(Ledger((run.block,), self.roles[whole], self.ranks[whole]))
        return Ledger(
            tuple(block for part in parts for block in part.blocks),
            np.concatenate([Ledger().roles, *(part.roles for part in parts)]),
            np.concatenate([Ledger().ranks, *(part.ranks for part in parts)]),
        )

    def marks(self) -> Part:
        """What `from_parts` needs beside the blocks."""
        places = np.flatnonzero(self.ranks >= 0).astype(np.int32)
        roles = np.frombuffer(zlib.compress(self.roles.tobytes(), 1), np.uint8).copy()
        marks = {"roles": roles, "exemplars": places, "ranks": self.ranks[places]}
        return Part({name: torch.from_numpy(values) for name, values in marks.items()})

    @staticmethod
    def from_parts(blocks: Sequence[Block], marks: Part) -> "Ledger":
        roles, held = roles_in(marks), marks.tensors
        ledger = Ledger(tuple(blocks), roles, np.full(len(roles), -1, np.int32))
        return ledger.marked(held["exemplars"].numpy(), ranks=held["ranks"].numpy())


def roles_in(marks: Part) -> np.ndarray:
    """Returns the role of each row, from what `Ledger.marks` gave."""
    return np.frombuffer(zlib.decompress(marks.tensors["roles"].numpy().tobytes()), np.uint8)
