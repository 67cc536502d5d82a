"""Reads the table in a Parquet file or in a folder of Parquet parts, with its class names."""

import json
import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ucl_fast.data.base import shorten_list
from ucl_fast.data.fields import LABEL_NAMES, matching_names
from ucl_fast.data.images import decoding

_SUFFIXES = (".parquet", ".parq", ".pq")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval|holdout)"
    r"(?:set|data)?(?![a-z])"
)
_NO_SPLIT = "other"


class ParquetTable(NamedTuple):
    """The rows of a Parquet table, and the class names that its metadata lists."""

    cells: Any
    """The rows, as a DataFrame."""
    class_names: dict[str, list[str]]
    """The names of the ids in each column that Hugging Face `datasets` wrote as a ClassLabel."""


def is_parquet(path: Path) -> bool:
    """Returns whether this is a Parquet file, or a folder with some and with no image."""
    folder, _ = parse_folder_and_split(path)
    if not folder.is_dir():
        return path.suffix.lower() in _SUFFIXES
    has_parts = False
    for file in _walk(folder):
        if file.suffix.lower() in _SUFFIXES:
            has_parts = True
        elif _is_image(file):
            return False
    return has_parts


def parse_folder_and_split(path: Path) -> tuple[Path, str | None]:
    """Returns the two parts of FOLDER:SPLIT, or any other path and None."""
    name, _, split = path.name.rpartition(":")
    if name and not path.exists() and (path.parent / name).is_dir():
        return path.parent / name, split
    return path, None


def read_parquet(path: Path) -> ParquetTable:
    """Returns the rows of a file, of a folder's parts in order, or of those of FOLDER:SPLIT."""
    import pandas

    try:
        import pyarrow
        import pyarrow.dataset
    except ImportError:
        raise ImportError(f"{path} needs pyarrow: pip install 'ucl-fast[parquet]'") from None

    base, split = parse_folder_and_split(path)
    files = _find_parts(base, split) if base.is_dir() else [path]
    try:
        dataset = pyarrow.dataset.dataset(
            [file.absolute().as_posix() for file in files],
            format="parquet",
            partitioning="hive" if base.is_dir() else None,
            partition_base_dir=base.absolute().as_posix(),
        )
        parts = []
        for fragment in dataset.get_fragments():
            keys = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
            table = fragment.to_table()
            parts.append(ParquetTable(table.to_pandas().assign(**keys), _class_names(table.schema)))
    except (FileNotFoundError, PermissionError):
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    for file, part in zip(files, parts, strict=True):
        pair = f"{files[0]} and {file}"
        if unshared := {*part.cells.columns} ^ {*parts[0].cells.columns}:
            raise ValueError(
                f"{pair} differ in the columns {shorten_list(sorted(map(repr, unshared)))}; give "
                "a folder with the parts of one table, or one file"
            )
        if part.class_names != parts[0].class_names:
            raise ValueError(
                f"{pair} differ in their class names, so an id may mean two classes; give one "
                "file at a time"
            )
    filled = [part.cells for part in parts if len(part.cells)] or [parts[0].cells]
    return ParquetTable(pandas.concat(filled), parts[0].class_names)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the names of each ClassLabel column, from the metadata that Hugging Face writes."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }


def _find_parts(folder: Path, split: str | None) -> list[Path]:
    """Returns the files of one split, which need not be named if the folder has no other."""
    splits = defaultdict(list)
    for file in sorted(_walk(folder), key=_natural_sort_key):
        inner = file.relative_to(folder)
        is_unfinished = any(name.startswith("_") and "=" not in name for name in inner.parts)
        if file.suffix.lower() in _SUFFIXES and not is_unfinished:
            splits[_split_name(inner)].append(file)
    if not splits:
        raise ValueError(f"{folder} holds no Parquet file whose path has no leading '_'")
    if split is None and len(splits) == 1:
        (split,) = splits
    if split is None or split not in splits:
        example = "train" if "train" in splits else min(splits)
        raise ValueError(
            f"{folder} holds the splits {shorten_list(sorted(splits))}; say which to read, as in "
            f"{folder}:{example}"
        )
    subsets = {str(file.parent) for file in splits[split] if _SHARD.fullmatch(file.name)}
    if len(subsets) > 1:
        raise ValueError(
            f"{folder} holds the subsets {shorten_list(sorted(subsets))}; give one of these folders"
        )
    return splits[split]


def _split_name(file: Path) -> str:
    """Returns the split that a part's name gives, or else the nearest of its folders' names."""
    shard = _SHARD.fullmatch(file.name)
    if shard and _SPLIT.search(shard[1].lower()):
        return shard[1]
    # A folder such as label=train holds a class.
    steps = [
        step for step in file.parts if not matching_names([step.partition("=")[0]], LABEL_NAMES)
    ]
    named = _SPLIT.findall("/".join(steps).lower())
    if named:
        return str(named[-1])
    return shard[1] if shard else _NO_SPLIT


def _natural_sort_key(file: Path) -> list[str | int]:
    """Returns a key that sorts part-2 before part-10."""
    pieces = re.split(r"(\d+)", file.as_posix())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def _walk(folder: Path) -> Iterator[Path]:
    """Yields the files that are not hidden, and follows a link to any one folder only once."""
    seen = {folder.resolve()}
    for parent, folders, files in os.walk(folder, followlinks=True):
        shown = (name for name in sorted(folders) if not name.startswith((".", "__MACOSX")))
        new = {real: n for n in shown if (real := Path(parent, n).resolve()) not in seen}
        seen.update(new)
        folders[:] = new.values()
        yield from (Path(parent, name) for name in files if not name.startswith("."))


def _is_image(file: Path) -> bool:
    if (mimetypes.guess_type(file.name)[0] or "").startswith("image/"):
        return True
    try:
        decoding.open_image(file).close()
    except decoding.READ_ERRORS:
        return False
    return True
