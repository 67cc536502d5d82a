"""A folder of files that never change, and one JSON file that says which of them count.

A save adds the files that are new and then replaces the JSON, so it costs what changed, and a kill
leaves the old state or the new one. The files are mapped, so a load reads only what it uses.
"""

import functools
import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ucl_fast.store.files import check_regular, write_whole

ROWS = "rows"  # a tensor of this name is checked row by row, as its rows are read
_CHECKS = "checks"
_FOLDER = "parts"
_NAME = re.compile("[0-9a-f]{32}")


def bytes_by_row(values: Tensor) -> np.ndarray:
    """uint8 (n, the bytes of one row), on the CPU."""
    flat = values.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return flat.numpy().reshape(len(values), len(flat) // max(1, len(values)))


def as_bytes(value: Any) -> Tensor:
    """JSON values as a tensor."""
    return torch.frombuffer(bytearray(zlib.compress(json.dumps(value).encode())), dtype=torch.uint8)


def from_bytes(tensor: Tensor) -> Any:
    return json.loads(zlib.decompress(tensor.numpy().tobytes()))


def _row_checks(values: Tensor) -> Tensor:
    return torch.from_numpy(
        np.fromiter(map(zlib.crc32, bytes_by_row(values)), np.uint32).view(np.int32)
    )


class Part:
    """Tensors on the CPU that nothing changes, named by a hash of what they hold."""

    def __init__(self, tensors: Mapping[str, Tensor], path: Path | None = None) -> None:
        self._tensors, self._path = dict(tensors), path

    @classmethod
    def copied(cls, tensors: Mapping[str, Tensor]) -> "Part":
        dense = torch.contiguous_format
        return cls({k: t.detach().cpu().clone(memory_format=dense) for k, t in tensors.items()})

    @classmethod
    def mapped(cls, folder: Path, name: str) -> "Part":
        """It stays readable after a later save has deleted its file."""
        if not _NAME.fullmatch(str(name)):
            raise ValueError(f"{folder} is damaged: {name!r} names no part")
        check_regular(path := _path_of(folder, name))
        try:
            return cls(safetensors.torch.load_file(path), path)
        except (safetensors.SafetensorError, RuntimeError) as error:
            check_regular(path)
            raise ValueError(f"{path} is cut short or damaged: {error}") from None

    @functools.cached_property
    def name(self) -> str:
        if ROWS in self._tensors and _CHECKS not in self._tensors:
            self._tensors[_CHECKS] = _row_checks(self._tensors[ROWS])
        return self._path.stem if self._path else self._digest()

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """All but the rows, which `rows` gives."""
        if self._path and self._digest() != self.name:
            raise self._damaged()
        return {key: t for key, t in self._tensors.items() if key not in (ROWS, _CHECKS)}

    def contents(self) -> dict[str, Tensor]:
        """All, to be stored elsewhere."""
        return self.tensors | {k: t for k, t in self._tensors.items() if k in (ROWS, _CHECKS)}

    def rows(self, index: np.ndarray) -> Tensor:
        """A copy of these."""
        chosen = torch.from_numpy(index)
        values = self._tensors[ROWS].index_select(0, chosen)
        if self._path and not torch.equal(_row_checks(values), self._tensors[_CHECKS][chosen]):
            raise self._damaged()
        return values

    def _digest(self) -> str:
        found = hashlib.sha256()
        for key, tensor in sorted(self._tensors.items()):
            found.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
            if key != ROWS:
                found.update(bytes_by_row(tensor[None]).ravel().data)
        return found.hexdigest()[:32]

    def _damaged(self) -> ValueError:
        return ValueError(f"{self._path} was altered or is damaged: its checksum is wrong")

    def write(self, listing: Path, *, again: bool) -> None:
        """Writes it beside the JSON file that will list it, with that file's permissions."""
        path = _path_of(listing.parent, self.name)
        if again or not path.is_file():
            write_whole(path, safetensors.torch.save(self._tensors), like=listing)


def _path_of(folder: Path, name: str) -> Path:
    return folder / _FOLDER / f"{name}.safetensors"


def commit(path: Path, values: Mapping[str, Any], parts: Iterable[Part], *, again: bool) -> None:
    """Writes the parts and then the JSON, and deletes all other parts. The caller holds the lock.

    Args:
        again: Also write the parts that are there, which mends damaged ones.
    """
    (folder := path.parent / _FOLDER).mkdir(exist_ok=True)
    named = {part.name: part for part in parts}
    for part in named.values():
        part.write(path, again=again)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    write_whole(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
    ours = re.compile(rf"\.?({_NAME.pattern})\.safetensors(\.partial)?")
    for file in folder.iterdir():
        if (found := ours.fullmatch(file.name)) and (found[2] or found[1] not in named):
            file.unlink(missing_ok=True)
