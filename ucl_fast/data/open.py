"""Opens whatever a user gives, as a `Source` for a learner or as batches for a detector."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ucl_fast.data.arrays import NpzArchive, map_npy
from ucl_fast.data.base import ArraySource, Source, shorten_list
from ucl_fast.data.fields import LABEL_NAMES, matching_names, split_item
from ucl_fast.data.folders import ImageFolder
from ucl_fast.data.items import DatasetSource, FolderSource, ItemsSource
from ucl_fast.data.tables.columns import find_numbered_series, identifies_rows
from ucl_fast.data.tables.parquet_files import parse_folder_and_split
from ucl_fast.data.tables.table import Table, is_from_library, is_table_path
from ucl_fast.ops.inputs import as_tensor

# This stands for any kind of input that docs/guide/inputs.md lists.
Inputs: TypeAlias = Any
Split: TypeAlias = Literal["train", "test"]
_INPUT_KEYS = ("x", "X", "images", "embeddings", "features")
_LABEL_KEYS = ("y", "labels")
_BATCH_SIZE = 256


def open_source(inputs: Inputs, *, labelled: Split | None = None) -> Source:
    """Returns a `Source` for any input that docs/guide/inputs.md lists.

    Folders and arrays are read in batches. A DataLoader, and a table of embeddings, are read whole.

    Args:
        inputs: An array, a list, a path, a table, a Dataset, a DataLoader or a PIL image.
        labelled: If given, an .npz file's labels are read too, and this split is taken if the file
            has several.
    """
    if isinstance(inputs, Source):
        return inputs
    if isinstance(inputs, str | os.PathLike):
        return _open_path(Path(inputs).expanduser(), labelled)
    if isinstance(inputs, ImageFolder):
        return FolderSource(inputs)
    if isinstance(inputs, Image.Image):
        return ItemsSource([inputs])
    if _is_table(inputs):
        return (inputs if isinstance(inputs, Table) else Table(inputs))._source()
    if isinstance(inputs, Dataset) or is_from_library(inputs, "datasets"):
        return DatasetSource(inputs)
    if isinstance(inputs, DataLoader):
        return _concatenate_batches(labelled_batches(inputs))
    # An array or a pandas column of objects or text is read as a list.
    kind = getattr(getattr(inputs, "dtype", None), "kind", None)
    is_listed = isinstance(inputs, list | tuple) or (kind in ("O", "U", "T") and inputs.ndim == 1)
    if is_listed and len(inputs):
        return _open_list(list(inputs))
    if is_from_library(inputs, "pandas") and hasattr(inputs, "columns"):
        _check_column_order(list(inputs.columns))
    return ArraySource(inputs)


def _check_column_order(columns: list[Any]) -> None:
    """Refuses a DataFrame whose features would be in another order if it had labels too."""
    for series in find_numbered_series(columns).values():
        if len(series) == len(columns) and series != columns:
            raise ValueError(
                f"the DataFrame's columns {shorten_list([*map(str, columns)])} are not in the "
                "order of their numbers; give Table(frame) for that order, or frame.to_numpy() "
                "for this one"
            )


def _is_table(inputs: Inputs) -> bool:
    """Returns whether an input has columns to choose from. A DataFrame of features has not."""
    if is_from_library(inputs, "datasets"):
        # A split with a transform gives its own items, and so is read as a Dataset.
        return getattr(inputs, "format", {}).get("type") != "custom"
    if is_from_library(inputs, "pandas") and hasattr(inputs, "columns"):
        is_plain = all(dtype.kind in "fiub" for dtype in inputs.dtypes)
        has_ids = any(identifies_rows(name, cells) for name, cells in inputs.items())
        return not is_plain or has_ids or bool(matching_names(inputs.columns, LABEL_NAMES))
    return isinstance(inputs, Table)


def _open_list(items: list[Any]) -> Source:
    """Returns the source for a list of labelled items, of images, or of equal arrays."""
    first = items[0]
    if isinstance(first, Mapping) or (isinstance(first, tuple) and not np.isscalar(first[0])):
        return DatasetSource(items)
    is_picture = isinstance(first, str | os.PathLike | bytes | Image.Image)
    is_mixed = len({getattr(item, "shape", None) for item in items}) > 1
    return ItemsSource(items) if is_picture or is_mixed else ArraySource(items)


def _concatenate_batches(batches: Iterable[tuple[Tensor, Any]]) -> Source:
    """Reads all of a loader's batches into one array, with their labels if they have any."""
    if not (pairs := [(x.clone(), y) for x, y in batches]):
        raise ValueError("images is a loader that gave no batch")
    labels = None
    if pairs[0][1] is not None:
        labels = [v for _, y in pairs for v in (y.tolist() if hasattr(y, "tolist") else y)]
    return ArraySource(torch.cat([x for x, _ in pairs]), labels=labels)


def labelled_batches(inputs: Inputs, *, needs_labels: bool = True) -> Iterator[tuple[Tensor, Any]]:
    """Yields batches of a model's inputs as they are, each with its labels or None.

    Image files are refused, since nothing says how the model wants them scaled and normalised.

    Args:
        inputs: An array, a Dataset, an iterable of batches, or a file or table of embeddings.
        needs_labels: Whether a table with no column of labels is an error.
    """
    if isinstance(inputs, Dataset):
        inputs = DataLoader(inputs, _BATCH_SIZE, generator=torch.Generator())
    elif isinstance(inputs, Tensor | np.ndarray):
        inputs = as_tensor(inputs, "the inputs").split(_BATCH_SIZE) if len(inputs) else []
    elif isinstance(inputs, str | os.PathLike | ImageFolder | Source | Table) or any(
        is_from_library(inputs, library) for library in ("pandas", "datasets")
    ):
        source = open_source(inputs, labelled="train")
        if type(source) is ArraySource:
            labels = source.labels() if needs_labels or source.has_labels else None
            starts = range(0, len(source), _BATCH_SIZE)
            values = source.values if source.values.ndim > 2 else source.read(slice(None), None)
            inputs = (
                (
                    values[i : i + _BATCH_SIZE],
                    *([] if labels is None else [labels[i : i + _BATCH_SIZE]]),
                )
                for i in starts
            )
        elif isinstance(source, DatasetSource):
            inputs = DataLoader(inputs, _BATCH_SIZE, generator=torch.Generator())
        else:
            raise ValueError(
                "a detector does not know how its model's images are scaled and normalised; give "
                "it a loader that does that, or use a Learner"
            )
    for batch in inputs:
        x, labels = split_item(batch)
        yield as_tensor(x, "a batch's inputs"), labels


def _open_path(path: Path, labelled: Split | None) -> Source:
    """Opens a table, a folder of images, an .npy file, FILE.npz[:NAME], or else one image."""
    key = None
    if not path.exists() and ".npz:" in path.name:
        name, _, key = path.name.rpartition(":")
        path = path.with_name(name)
    if is_table_path(path) and parse_folder_and_split(path)[0].exists():
        return Table(path)._source()
    if path.is_dir():
        return FolderSource(ImageFolder(path))
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.suffix.lower() == ".npy":
        return ArraySource(map_npy(path), path.name)
    if path.suffix.lower() == ".npz":
        return _open_npz(path, key, labelled)
    return ItemsSource([path])


def _open_npz(path: Path, key: str | None, labelled: Split | None) -> Source:
    """Opens the array `key`, or else the one with a usual name, or else the only one.

    The usual names are `x`, `X`, `images`, `embeddings`, `features`, and `x_train` or `x_test` for
    that split. The labels are `y` or `labels`, or `y_NAME` for `x_NAME`. `class_names` names their
    ids.
    """
    with NpzArchive(path) as archive:
        usual_keys = [k for k in archive.keys if k in _INPUT_KEYS or k == f"x_{labelled}"]
        choices = [key] if key else usual_keys or archive.keys
        if len(choices) != 1 or choices[0] not in archive.keys:
            raise ValueError(
                f"{path} holds {', '.join(archive.keys) or 'nothing'}; say which are the inputs, "
                f"as in {path.name}:NAME"
            )
        (key,) = choices
        if not labelled:
            return ArraySource(archive[key], f"{path.name}:{key}")
        names = ["y" + key[1:]] if key.startswith("x_") else _LABEL_KEYS
        labels = next((archive[name] for name in names if name in archive.keys), None)
        source = ArraySource(archive[key], f"{path.name}:{key}", labels)
        source.label_origin = "file"
        if "class_names" in archive.keys:
            source.class_names = archive["class_names"].astype(str).ravel().tolist()
        return source
