"""A JSON document with the tensor files that it names.

Tensor files never change, and are named by a hash of their content. A write adds the new files,
then replaces the JSON, and then deletes the files that it no longer names. So a kill leaves the old
state or the new one, and readers need no lock.
"""

import json
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor

from ucl_fast.store.checksums import add_checksum, hash_bytes, verify_checksum
from ucl_fast.store.documents import FORMATS, read_json, report_as_damaged
from ucl_fast.store.parts import Part
from ucl_fast.store.safe_files import write_atomically
from ucl_fast.store.tensors import pack_tensors, read_tensors

_PART_NAME = "[0-9a-f]{32}"
_CLOCK_STEP_NS = 2_000_000_000  # No file system keeps times more coarsely than this.

Stamps: TypeAlias = dict[str, tuple[int, ...] | None]
"""This maps a part's name to its file's inode, size and times when the file last held the part.

A write does not read a file again whose stamp is unchanged.
"""


@dataclass(frozen=True)
class Contents:
    """What a store held at one moment. It has `tensors` or `parts`, as it was written."""

    values: dict[str, Any]
    tensors: dict[str, Tensor] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)
    stamps: Stamps = field(default_factory=dict)


class Store:
    """Reads, checks, writes and cleans up the file KIND.json in a folder, with its tensors.

    The tensors lie in one file, KIND-HASH.safetensors, or in many, parts/HASH.safetensors. With
    parts, a write costs only what changed; only one store in a folder may use them. Whoever writes
    or removes anything must hold the folder's lock.

    Args:
        folder: The folder that holds the files.
        kind: "learner", "discovery" or "checkpoint".
    """

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self.kind = folder, kind
        self.path = folder / f"{kind}.json"
        self._parts_folder = folder / "parts"

    def exists(self) -> bool:
        return self.path.exists()

    def read_values(self) -> dict[str, Any]:
        """Returns the JSON document alone, with its format and its checksum checked."""
        values = read_json(self.path, FORMATS[self.kind])
        verify_checksum(values, self.path)
        return values

    def read(
        self, list_parts: Callable[[Mapping[str, Any]], Iterable[str]] | None = None
    ) -> Contents:
        """Returns the document with its tensors. It starts again if a writer comes in between.

        Args:
            list_parts: Returns the names of the parts of a document that has no single file.

        Raises:
            FileNotFoundError: If a file is missing.
            ValueError: If a file is damaged, or the document has a later format.
        """
        while True:
            values = self.read_values()
            try:
                if list_parts is None or "tensors" in values:
                    tensors = read_tensors(self._tensors_path(values), values["tensors"])
                    return Contents(values, tensors=tensors)
                with report_as_damaged(self.path):
                    names = {*list_parts(values)}
                stamps = Stamps()
                parts = {name: self._read_part(name, stamps) for name in names}
                return Contents(values, parts=parts, stamps=stamps)
            except (FileNotFoundError, ValueError):
                if self.read_values() == values:
                    raise

    def make_document(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values as they are stored: with today's format number, and a checksum."""
        content = {key: value for key, value in values.items() if key != "format"}
        return add_checksum({"format": FORMATS[self.kind], **content})

    def write(self, values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Replaces the document, and puts its tensors in one file."""
        content = pack_tensors(tensors)
        document = self.make_document({**values, "tensors": hash_bytes(content)})
        tensors_path = self._tensors_path(document)
        write_atomically(tensors_path, content, like=self.path)
        write_atomically(self.path, (json.dumps(document, indent=2) + "\n").encode())
        self._remove_tensor_files(keep=tensors_path)

    def write_parts(
        self, document: Mapping[str, Any], parts: Iterable[Part], stamps: Stamps
    ) -> None:
        """Replaces the document, and writes those of its parts that are missing or damaged.

        Args:
            document: What `make_document` returned.
            parts: All the parts that the document names.
            stamps: Those from the last read or write of this folder. They are updated in place.
        """
        self._parts_folder.mkdir(exist_ok=True)
        by_name = {part.name: part for part in parts}
        for part in by_name.values():
            self._write_part(part, stamps)
        # One line for each key is readable, and is much faster to write than indented JSON.
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        write_atomically(self.path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
        self._remove_parts(keep=by_name)
        self._remove_tensor_files(keep=None)

    def remove_unused(self) -> None:
        """Deletes the files KIND-HASH.safetensors that the document does not name."""
        self._remove_tensor_files(keep=self._tensors_path(self.read_values()))

    def remove(self) -> None:
        """Deletes the document and its single file of tensors, or what a kill left of them."""
        self.path.unlink(missing_ok=True)
        self._remove_tensor_files(keep=None)

    def _tensors_path(self, values: Mapping[str, Any]) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", checksum := str(values.get("tensors"))):
            raise ValueError(f"{self.path} is damaged: it names no tensors")
        return self.folder / f"{self.kind}-{checksum[:16]}.safetensors"

    def _part_path(self, name: str) -> Path:
        if not re.fullmatch(_PART_NAME, str(name)):
            raise ValueError(f"{self.folder} is damaged: {name!r} names no part")
        return self._parts_folder / f"{name}.safetensors"

    def _read_part(self, name: str, stamps: Stamps) -> Part:
        path = self._part_path(name)
        stamps[name] = _read_stamp(path)
        return Part(read_tensors(path, None), path)

    def _write_part(self, part: Part, stamps: Stamps) -> None:
        """Writes a part unless its file holds it. A new file gets the JSON file's permissions."""
        path = self._part_path(part.name)
        stamp = _read_stamp(path)
        if stamp is not None and stamp == stamps.get(part.name):
            return
        content = part.serialise()
        if path.is_file() and path.read_bytes() == content:
            stamps[part.name] = stamp
        else:
            write_atomically(path, content, like=self.path)

    def _remove_tensor_files(self, keep: Path | None) -> None:
        pattern = rf"\.?{self.kind}-[0-9a-f]{{16}}\.safetensors(\.partial)?"
        for path in self.folder.iterdir():
            if path != keep and re.fullmatch(pattern, path.name):
                path.unlink(missing_ok=True)

    def _remove_parts(self, keep: Collection[str]) -> None:
        pattern = re.compile(rf"\.?(?P<name>{_PART_NAME})\.safetensors(?P<partial>\.partial)?")
        for path in self._parts_folder.iterdir():
            match = pattern.fullmatch(path.name)
            if match and (match["partial"] or match["name"] not in keep):
                path.unlink(missing_ok=True)


def _read_stamp(path: Path) -> tuple[int, ...] | None:
    """Returns a file's inode, size and times.

    It returns None if there is no file, or one so new that a change might leave its times alone.
    """
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    if time.time_ns() - stat.st_ctime_ns < _CLOCK_STEP_NS:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
