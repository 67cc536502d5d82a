"""Finds the field of an item, a batch or a table that holds the inputs, and the one with labels."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ucl_fast.data.label_text import fold_text

INPUT_NAMES = (
    "x",
    "image",
    "images",
    "img",
    "data",
    "input",
    "inputs",
    "pixel_values",
    "embedding",
    "embeddings",
    "features",
    "vector",
    "path",
    "file",
    "filename",
    "file_name",
    "filepath",
    "file_path",
    "image_path",
)
LABEL_NAMES = ("y", "label", "labels", "class", "class_name", "target", "category")


def normalise_name(name: Any) -> str:
    """Returns a name in lower case, with "_" between its words, and without NumPy's leading "#"."""
    return re.sub(r"[\s-]+", "_", fold_text(str(name)).lstrip("# "))


def matching_names(names: Collection[Any], known: tuple[str, ...]) -> list[Any]:
    """Returns those of `names` that are among the known ones, whatever their case and spacing."""
    return [name for name in names if normalise_name(name) in known]


def split_item(item: Any) -> tuple[Any, Any]:
    """Returns the inputs and the labels of a tuple or a dict. Missing labels are None.

    A tuple's further fields are not read. Any other item is taken for inputs alone.
    """
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    if not isinstance(item, Mapping):
        return item, None
    inputs, labels = matching_names(item, INPUT_NAMES), matching_names(item, LABEL_NAMES)
    if len(inputs) != 1 or len(labels) > 1:
        raise ValueError(
            f"an item has the keys {list(item)}; expected one for the inputs, such as 'image' or "
            "'x', and at most one for the labels, such as 'label'; or give (inputs, labels)"
        )
    return item[inputs[0]], item[labels[0]] if labels else None
