"""A block holds some of a ledger's rows, both in memory and as a file in a learner's folder."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ucl_fast.store import paths
from ucl_fast.store.parts import ROWS, Part
from ucl_fast.store.tensors import json_to_tensor, tensor_to_json

_COLUMNS = "keys", "labels", "batches"
_FILES = "files"


class Block:
    """A block is an immutable set of rows, each with its id, label, batch number and file.

    Args:
        folder: The resolved folder that the part was read from. Its paths are relative to that.
    """

    def __init__(self, part: Part, folder: Path | None = None) -> None:
        self._part, self._folder = part, folder
        self._stored: tuple[object, Part] | None = None

    @staticmethod
    def of(
        values: Tensor, keys: np.ndarray, labels: np.ndarray, batches: np.ndarray, files: np.ndarray
    ) -> "Block":
        """Returns a block of these rows. The caller must not change `values` afterwards."""
        columns = keys.astype(np.int64), labels.astype(np.int64), batches.astype(np.int32)
        tensors = dict(zip(_COLUMNS, map(torch.from_numpy, columns), strict=True))
        tensors[ROWS] = values.detach().cpu().contiguous()
        if any(files):
            tensors[_FILES] = json_to_tensor(files.tolist())
        return Block(Part(tensors))

    def __len__(self) -> int:
        return len(self._part.tensors["keys"])

    def column(self, name: str) -> np.ndarray:
        values: np.ndarray = self._part.tensors[name].numpy()
        return values

    def rows(self, index: np.ndarray, out: Tensor | None = None) -> Tensor:
        """Returns a copy of these rows, in `out` if that is given."""
        return self._part.rows(index, out)

    @functools.cached_property
    def empty(self) -> Tensor:
        """Returns zero rows of this block's shape and type. With no values kept, the width is 0."""
        return self.rows(np.empty(0, np.int64))

    @functools.cached_property
    def files(self) -> np.ndarray:
        """Returns each row's absolute path, or None for a row with no file."""
        if _FILES not in self._part.tensors:
            return np.full(len(self), None)
        listed = tensor_to_json(self._part.tensors[_FILES])
        return np.array(
            paths.make_absolute(listed, self._folder) if self._folder else listed, object
        )

    def stored(self, folder: Path | None, needed: np.ndarray) -> Part:
        """Returns the part to write for this block. The rows that are not `needed` are zeroed.

        Args:
            folder: Paths are written relative to this resolved folder, or with None absolute.
        """
        is_moved = _FILES in self._part.tensors and self._folder != folder
        is_stale = bool(self.column("keys")[~needed].any())
        if not is_moved and not is_stale:
            return self._part
        key = folder, np.packbits(needed).tobytes()
        if self._stored is None or self._stored[0] != key:
            tensors = self._zero_unneeded(needed) if is_stale else self._part.contents()
            if _FILES in self._part.tensors:
                files = np.where(needed, self.files, np.array(None)).tolist()
                tensors[_FILES] = json_to_tensor(
                    paths.make_relative(files, folder) if folder else files
                )
            self._stored = key, Part(tensors)
        return self._stored[1]

    def _zero_unneeded(self, needed: np.ndarray) -> dict[str, Tensor]:
        """Returns the block's tensors, except the paths, with zeros in the rows not `needed`."""
        tensors = {name: torch.from_numpy(self.column(name) * needed) for name in _COLUMNS}
        tensors[ROWS] = self.empty.new_zeros(len(self), *self.empty.shape[1:])
        tensors[ROWS][torch.from_numpy(needed)] = self.rows(np.flatnonzero(needed))
        return tensors
