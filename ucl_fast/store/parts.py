"""A folder of files that never change, and one JSON file that says which of them count.

A save adds the files that are new and then replaces the JSON, so it costs what changed, and a kill
leaves the old state or the new one. A part that is read is held in memory, so nothing that happens
to its file later can harm the reader.
"""

import functools
import hashlib
import json
import re
import time
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ucl_fast.store.files import unpack, write_whole

ROWS = "rows"  # a tensor of this name is checked row by row, as its rows are read
_CHECKS = "checks"
_FOLDER = "parts"
_NAME = re.compile("[0-9a-f]{32}")
_CLOCK_STEP = 2_000_000_000  # in nanoseconds: the coarsest that a file system keeps its times in

Stamps: TypeAlias = dict[str, tuple[int, ...] | None]
"""By a part's name, its file's inode, size and times when that was known to hold the part."""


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
    def read(cls, folder: Path, name: str, stamps: Stamps) -> "Part":
        """Reads a part of this folder, and notes its file in `stamps`."""
        if not _NAME.fullmatch(str(name)):
            raise ValueError(f"{folder} is damaged: {name!r} names no part")
        stamps[name] = _stamp_of(path := _path_of(folder, name))
        return cls(unpack(path, None), path)

    @functools.cached_property
    def name(self) -> str:
        if ROWS in self._tensors and _CHECKS not in self._tensors:
            self._tensors = self._tensors | {_CHECKS: _row_checks(self._tensors[ROWS])}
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

    def rows(self, index: np.ndarray, out: Tensor | None = None) -> Tensor:
        """Returns a copy of these rows. One that came from a file is checked at its first use."""
        values = torch.index_select(self._tensors[ROWS], 0, torch.from_numpy(index), out=out)
        if self._path and (is_new := self._unchecked[index]).any():
            checks = _row_checks(values if is_new.all() else values[torch.from_numpy(is_new)])
            if (checks.numpy() != self._tensors[_CHECKS].numpy()[index[is_new]]).any():
                raise self._damaged()
            self._unchecked[index] = False
        return values

    @functools.cached_property
    def _unchecked(self) -> np.ndarray:
        return np.ones(len(self._tensors[ROWS]), bool)

    def _digest(self) -> str:
        found = hashlib.sha256()
        for key, tensor in sorted(self._tensors.items()):
            found.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
            if key != ROWS:
                found.update(bytes_by_row(tensor[None]).ravel().data)
        return found.hexdigest()[:32]

    def _damaged(self) -> ValueError:
        return ValueError(f"{self._path} was altered or is damaged: its checksum is wrong")

    def write(self, listing: Path, stamps: Stamps) -> None:
        """Makes sure that it lies whole beside the JSON file that will list it.

        A new file gets that one's permissions. A file that has not changed since `stamps` noted it
        is not read again.
        """
        path = _path_of(listing.parent, self.name)
        stamp = _stamp_of(path)
        if stamp is not None and stamp == stamps.get(self.name):
            return
        content = safetensors.torch.save(self._tensors)
        if path.is_file() and path.read_bytes() == content:
            stamps[self.name] = stamp
        else:
            write_whole(path, content, like=listing)


def _stamp_of(path: Path) -> tuple[int, ...] | None:
    """Returns None for no file, and for one so new that a change might leave its times alone."""
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    if time.time_ns() - stat.st_ctime_ns < _CLOCK_STEP:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _path_of(folder: Path, name: str) -> Path:
    return folder / _FOLDER / f"{name}.safetensors"


def commit(path: Path, values: Mapping[str, Any], parts: Iterable[Part], stamps: Stamps) -> None:
    """Writes the parts and then the JSON, and deletes other parts. The caller holds the lock."""
    (folder := path.parent / _FOLDER).mkdir(exist_ok=True)
    named = {part.name: part for part in parts}
    for part in named.values():
        part.write(path, stamps)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    write_whole(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
    ours = re.compile(rf"\.?({_NAME.pattern})\.safetensors(\.partial)?")
    for file in folder.iterdir():
        if (found := ours.fullmatch(file.name)) and (found[2] or found[1] not in named):
            file.unlink(missing_ok=True)
