"""Parts: groups of tensors that never change, and that are named by a hash of their content.

A part that was read is held in memory, so nothing that later happens to its file harms the reader.
"""

import functools
import hashlib
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ucl_fast.store.tensors import bytes_by_row

ROWS = "rows"
"""A tensor of this name is checked row by row as its rows are used, so that loading stays fast."""
_ROW_CHECKSUMS = "checks"


class Part:
    """An unchanging group of tensors on the CPU, named by a hash of its content.

    Args:
        tensors: Contiguous tensors, which nobody may change afterwards.
        path: The file that they were read from. They are checked against its name on first use.
    """

    def __init__(self, tensors: Mapping[str, Tensor], path: Path | None = None) -> None:
        self._tensors, self._path = dict(tensors), path

    @classmethod
    def copied(cls, tensors: Mapping[str, Tensor]) -> "Part":
        """Returns a part with copies of tensors that may still change."""
        dense = torch.contiguous_format
        return cls({k: t.detach().cpu().clone(memory_format=dense) for k, t in tensors.items()})

    @functools.cached_property
    def name(self) -> str:
        """The name is a hash of the tensors, in which the rows count through their checksums."""
        if ROWS in self._tensors and _ROW_CHECKSUMS not in self._tensors:
            self._tensors = self._tensors | {_ROW_CHECKSUMS: _row_checksums(self._tensors[ROWS])}
        return self._path.stem if self._path else self._hash_content()

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """These are all the tensors but the rows, which `rows` returns."""
        if self._path and self._hash_content() != self.name:
            raise self._damage_error()
        return {key: t for key, t in self._tensors.items() if key not in (ROWS, _ROW_CHECKSUMS)}

    def contents(self) -> dict[str, Tensor]:
        """Returns all the tensors, with the rows and their checksums, to be stored elsewhere."""
        rows = {key: t for key, t in self._tensors.items() if key in (ROWS, _ROW_CHECKSUMS)}
        return self.tensors | rows

    def rows(self, index: np.ndarray, out: Tensor | None = None) -> Tensor:
        """Returns a copy of these rows. A row that came from a file is checked on first use."""
        values = torch.index_select(self._tensors[ROWS], 0, torch.from_numpy(index), out=out)
        if self._path and (is_unchecked := self._unchecked_rows[index]).any():
            unchecked = values if is_unchecked.all() else values[torch.from_numpy(is_unchecked)]
            expected = self._tensors[_ROW_CHECKSUMS].numpy()[index[is_unchecked]]
            if (_row_checksums(unchecked).numpy() != expected).any():
                raise self._damage_error()
            self._unchecked_rows[index] = False
        return values

    def serialise(self) -> bytes:
        """Returns the content of the part's file. Read `name` first, which adds the checksums."""
        return safetensors.torch.save(self._tensors)

    @functools.cached_property
    def _unchecked_rows(self) -> np.ndarray:
        return np.ones(len(self._tensors[ROWS]), bool)

    def _hash_content(self) -> str:
        sha256 = hashlib.sha256()
        for key, tensor in sorted(self._tensors.items()):
            sha256.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
            if key != ROWS:
                sha256.update(bytes_by_row(tensor[None]).ravel().data)
        return sha256.hexdigest()[:32]

    def _damage_error(self) -> ValueError:
        return ValueError(f"{self._path} was altered or is damaged: its checksum is wrong")


def _row_checksums(values: Tensor) -> Tensor:
    """Returns the CRC-32 of each row, as int32."""
    checksums = np.fromiter(map(zlib.crc32, bytes_by_row(values)), np.uint32)
    return torch.from_numpy(checksums.view(np.int32))
