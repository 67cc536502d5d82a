"""The ledger lists every row that a learner holds, with its id, file, label and role.

Two numbers identify a row throughout this package. Its *key* is the row id that users see: a hash
of its contents, which never changes. Its *place* is its index in one ledger's columns.

Rows are stored in immutable blocks, so that a save writes only the new ones. A row that gets
another label is marked as gone and added again. `Ledger.compacted` rewrites a block once half of it
is gone, and joins small blocks.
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
from ucl_fast.store.parts import Part
from ucl_fast.store.tensors import bytes_by_row

# A row that is in no class has one of these labels.
POOL = -1
"""The row was seen and not learned. It is searched again with later batches."""
JUNK = -2
"""This label marks a row as junk. Groups of similar rows are not proposed as classes."""
REJECTED = -3
"""The row belonged to a proposal that the user rejected."""

# A row's role says whether it is learned from, held out for the threshold, a near-copy of another
# row, or deleted.
USED, HELD_OUT, COPY, GONE = range(4)

NO_PLACES = np.empty(0, np.int64)

_MAX_BLOCK_BYTES = 32 << 20  # This bounds what a save rewrites in order to erase one row.
_SMALL_BLOCK_BYTES = 1 << 20  # A smaller block may be joined with its neighbour.


def hash_rows(values: Tensor) -> np.ndarray:
    """Returns each row's id: 63 bits of the SHA-256 of its resized pixels or its embedding."""
    digests = b"".join(hashlib.sha256(row).digest()[:8] for row in bytes_by_row(values))
    return np.frombuffer(digests, "<i8") & np.iinfo(np.int64).max


def concat_rows(parts: Sequence[Tensor]) -> Tensor:
    """Concatenates rows. If the parts' types differ, all become float images."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len({part.dtype for part in parts}) > 1:
        parts = [to_float(part) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def places_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    """Returns the places at which each label stands, in rising order."""
    order = labels.argsort(kind="stable")
    distinct, starts = np.unique(labels[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts)[1:], strict=True))


class KeyIndex:
    """This maps integer ids to their positions by binary search. Of equal ids, the last wins.

    Args:
        places: What each key maps to. The default is its position in `keys`.
    """

    def __init__(self, keys: np.ndarray, places: np.ndarray | None = None) -> None:
        order = keys.argsort(kind="stable")
        self._keys = np.concatenate([[-1], keys[order]])
        self._places = np.concatenate([[-1], order if places is None else places[order]])

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        """Returns the position of each key, or -1 for one that is absent."""
        at = np.searchsorted(self._keys, keys, side="right") - 1
        return np.where(self._keys[at] == keys, self._places[at], -1)


@dataclass(frozen=True)
class KeyedRows:
    """This holds rows in the form that the ledger stores, each with its id and its file or None."""

    rows: Rows
    keys: np.ndarray
    files: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: np.ndarray) -> "KeyedRows":
        if index.dtype == bool and index.all():
            return self
        return KeyedRows(self.rows[torch.from_numpy(index)], self.keys[index], self.files[index])

    @staticmethod
    def join(parts: "Sequence[KeyedRows]") -> "KeyedRows":
        """Concatenates the parts on the CPU."""
        values = concat_rows([part.rows.values.cpu() for part in parts])
        return KeyedRows(
            Rows(values, parts[0].rows.are_features),
            np.concatenate([part.keys for part in parts]),
            np.concatenate([part.files for part in parts]),
        )


def file_array(files: Sequence[str | None] | None, n_rows: int) -> np.ndarray:
    """Returns the paths as an array of objects, or an array of None if there are no paths."""
    return np.full(n_rows, None) if files is None else np.array(files, dtype=object)


def _row_bytes(values: Tensor) -> int:
    """Returns how many bytes one row takes in a block, with its id, label and batch number."""
    return values.shape[1:].numel() * values.element_size() + 20


class _PlannedBlock(NamedTuple):
    """These rows are to share one block after compaction."""

    places: np.ndarray
    empty: Tensor
    """This tensor has no rows, and gives their shape and type."""
    block: Block | None = None
    """This existing block is kept as it is. With None, a new one is written."""
    start: int = 0
    """The kept block's first row has this place."""

    @property
    def is_small(self) -> bool:
        return len(self.places) * _row_bytes(self.empty) < _SMALL_BLOCK_BYTES

    def can_join(self, later: "_PlannedBlock") -> bool:
        """Returns whether both are small and alike, and this is at most twice the later one."""
        is_alike = (self.empty.shape, self.empty.dtype) == (later.empty.shape, later.empty.dtype)
        is_balanced = len(self.places) <= 2 * len(later.places)
        return is_alike and is_balanced and self.is_small and later.is_small


@dataclass(frozen=True, eq=False)
class Ledger:
    """A ledger is an immutable table of rows. Each column has one entry for each place.

    Places count through the blocks, gone rows included. They stay valid in the ledgers that the
    methods return, except after `compacted`.
    """

    blocks: tuple[Block, ...] = ()
    roles: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    """Each row is USED, HELD_OUT, COPY or GONE."""
    ranks: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    """An exemplar has its position in its class's herding order, from 0. Other rows have -1."""

    def _column(self, name: str) -> np.ndarray:
        columns = (block.column(name) for block in self.blocks)
        return np.concatenate([np.empty(0, np.int64), *columns])

    @functools.cached_property
    def keys(self) -> np.ndarray:
        return self._column("keys")

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Returns the class id that each row was learned with, or POOL, JUNK or REJECTED."""
        return self._column("labels")

    @functools.cached_property
    def batches(self) -> np.ndarray:
        """Returns the number of the call that added each row."""
        return self._column("batches")

    @functools.cached_property
    def files(self) -> np.ndarray:
        return np.concatenate([file_array(None, 0), *(block.files for block in self.blocks)])

    @functools.cached_property
    def alive(self) -> np.ndarray:
        """Returns a mask of the rows that are not gone."""
        is_alive: np.ndarray = self.roles != GONE
        return is_alive

    @functools.cached_property
    def has_values(self) -> np.ndarray:
        """Returns a mask of the rows whose features or pixels are stored.

        A learner that trains drops the pixels of the rows that it trained on, except for exemplars.
        """
        kept = [block.empty.shape[1] > 0 for block in self.blocks]
        return np.repeat(np.array(kept, bool), np.diff(self._starts))

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """Returns the first place of each block, and then the number of places."""
        return np.cumsum([0, *map(len, self.blocks)])

    @functools.cached_property
    def find(self) -> KeyIndex:
        """Returns the function that maps row ids to the places of live rows, or to -1."""
        return KeyIndex(self.keys[self.alive], np.flatnonzero(self.alive))

    def labels_of(self, keys: np.ndarray) -> np.ndarray:
        """Returns the label of each row id. A row that the ledger lacks counts as POOL."""
        labels: np.ndarray = np.append(self.labels, POOL)[self.find(keys)]
        return labels

    @property
    def next_batch(self) -> int:
        return int(self.batches[self.alive].max(initial=0)) + 1

    def places(self, labels: Sequence[int] | np.ndarray, *roles: int) -> np.ndarray:
        """Returns the places of live rows with one of these labels, and of these roles if given."""
        has_role = np.isin(self.roles, roles) if roles else self.alive
        return np.flatnonzero(has_role & np.isin(self.labels, labels))

    def exemplars(self, classes: Sequence[int]) -> np.ndarray:
        """Returns the exemplars' places: in the order of `classes`, and then of herding."""
        places = np.flatnonzero(self.ranks >= 0)
        class_order = KeyIndex(np.array(classes, np.int64))(self.labels[places])
        return places[np.lexsort((self.ranks[places], class_order))]

    def values(self, places: np.ndarray) -> Tensor:
        """Returns a copy of these rows' features or pixels, on the CPU."""
        if len(places) == 0:
            shapes = (block.empty for block in self.blocks)
            return next((empty for empty in shapes if empty.shape[1]), torch.empty(0, 0))
        # The rows are read block by block, and then put back in the order that was asked for.
        owners = np.searchsorted(self._starts, places, side="right") - 1
        order = owners.argsort(kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        blocks = [self.blocks[number] for number in numbers]
        indices = np.split((places - self._starts[owners])[order], firsts[1:])
        if len({block.empty.dtype for block in blocks}) > 1:
            values = concat_rows([*map(Block.rows, blocks, indices)])
        else:
            empty = blocks[0].empty
            values = empty.new_empty(len(places), *empty.shape[1:])
            for block, index, first in zip(blocks, indices, firsts, strict=True):
                block.rows(index, values[first : first + len(index)])
        return values if (np.diff(owners) >= 0).all() else values[torch.from_numpy(order.argsort())]

    def keyed(self, places: np.ndarray, are_features: bool) -> KeyedRows:
        """Returns a copy of these rows, with their ids and files."""
        return KeyedRows(
            Rows(self.values(places), are_features), self.keys[places], self.files[places]
        )

    def with_marks(
        self, places: np.ndarray, *, role: int | None = None, ranks: np.ndarray | int = -1
    ) -> "Ledger":
        """Returns a ledger in which these rows have these ranks, and this role if one is given."""
        changed = replace(self, roles=self.roles.copy(), ranks=self.ranks.copy())
        changed.ranks[places] = ranks
        if role is not None:
            changed.roles[places] = role
        return changed

    def without(self, places: np.ndarray) -> "Ledger":
        """Returns a ledger in which these rows are marked as gone."""
        return self.with_marks(places, role=GONE) if len(places) else self

    def with_rows(
        self,
        rows: KeyedRows,
        labels: np.ndarray | int,
        batches: np.ndarray | int,
        roles: np.ndarray | int = USED,
        ranks: np.ndarray | int = -1,
    ) -> "Ledger":
        """Returns a ledger with these rows appended.

        Their values are not copied, so the caller must not change them afterwards.
        """
        if (n := len(rows)) == 0:
            return self
        values = rows.rows.values
        columns = rows.keys, np.full(n, labels), np.full(n, batches), rows.files
        size = max(1, _MAX_BLOCK_BYTES // _row_bytes(values))
        blocks = (
            Block.of(values[run], *(column[run] for column in columns))
            for run in (slice(start, start + size) for start in range(0, n, size))
        )
        return Ledger(
            (*self.blocks, *blocks),
            np.concatenate([self.roles, np.full(n, roles, np.uint8)]),
            np.concatenate([self.ranks, np.full(n, ranks, np.int32)]),
        )

    def _copy_to(
        self, other: "Ledger", places: np.ndarray, values: Tensor, files: np.ndarray
    ) -> "Ledger":
        """Returns `other` with these rows appended, under the given values and files."""
        rows = KeyedRows(Rows(values, values.ndim == 2), self.keys[places], files)
        columns = self.labels, self.batches, self.roles, self.ranks
        return other.with_rows(rows, *(column[places] for column in columns))

    def without_values(self, places: np.ndarray) -> "Ledger":
        """Returns a ledger that still lists these rows, but no longer stores their values."""
        nothing = torch.empty(len(places), 0)
        return self._copy_to(self.without(places), places, nothing, self.files[places])

    def with_files(self, places: np.ndarray, files: np.ndarray) -> "Ledger":
        """Returns a ledger in which these rows have the given paths."""
        ledger = self.without(places)
        for mask in (self.has_values[places], ~self.has_values[places]):
            ledger = self._copy_to(ledger, places[mask], self.values(places[mask]), files[mask])
        return ledger

    def _files_at(self, places: np.ndarray) -> np.ndarray:
        """Returns the files at these ascending places. Only their own blocks are decoded."""
        owners = np.searchsorted(self._starts, places, side="right") - 1
        parts = (
            self.blocks[b].files[places[owners == b] - self._starts[b]] for b in np.unique(owners)
        )
        return np.concatenate([file_array(None, 0), *parts])

    def compacted(self) -> "Ledger":
        """Returns the same live rows in the same order, with half-empty blocks rewritten.

        A small block is joined with the one before it unless that is over twice its size. So the
        number of small blocks, and how often a row is copied, grow only logarithmically.
        """
        plans: list[_PlannedBlock] = []
        for block, start in zip(self.blocks, self._starts, strict=False):
            live = start + np.flatnonzero(self.alive[start : start + len(block)])
            if len(live):
                kept = block if 2 * len(live) > len(block) else None
                plans.append(_PlannedBlock(live, block.empty, block=kept, start=start))
            while len(plans) > 1 and plans[-2].can_join(plans[-1]):
                last, first = plans.pop(), plans.pop()
                places = np.concatenate([first.places, last.places])
                plans.append(_PlannedBlock(places, first.empty))
        if tuple(plan.block for plan in plans) == self.blocks:
            return self
        parts = []
        for plan in plans:
            if plan.block is None:
                values, files = self.values(plan.places), self._files_at(plan.places)
                parts.append(self._copy_to(Ledger(), plan.places, values, files))
            else:
                whole = slice(plan.start, plan.start + len(plan.block))
                parts.append(Ledger((plan.block,), self.roles[whole], self.ranks[whole]))
        return Ledger(
            tuple(block for part in parts for block in part.blocks),
            np.concatenate([Ledger().roles, *(part.roles for part in parts)]),
            np.concatenate([Ledger().ranks, *(part.ranks for part in parts)]),
        )

    def marks(self) -> Part:
        """Returns the roles and the exemplars' ranks as a part, to be saved beside the blocks."""
        places = np.flatnonzero(self.ranks >= 0).astype(np.int32)
        roles = np.frombuffer(zlib.compress(self.roles.tobytes(), 1), np.uint8).copy()
        marks = {"roles": roles, "exemplars": places, "ranks": self.ranks[places]}
        return Part({name: torch.from_numpy(values) for name, values in marks.items()})

    @staticmethod
    def from_parts(blocks: Sequence[Block], marks: Part) -> "Ledger":
        """Returns the ledger of these blocks and of the part that `marks` returned."""
        roles, tensors = unpack_roles(marks), marks.tensors
        ledger = Ledger(tuple(blocks), roles, np.full(len(roles), -1, np.int32))
        return ledger.with_marks(tensors["exemplars"].numpy(), ranks=tensors["ranks"].numpy())


def unpack_roles(marks: Part) -> np.ndarray:
    """Returns the role of each row, from the part that `Ledger.marks` returned."""
    return np.frombuffer(zlib.decompress(marks.tensors["roles"].numpy().tobytes()), np.uint8)
