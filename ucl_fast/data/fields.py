"""Which field of an item, a batch or a table holds the inputs, and which the labels."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ucl_fast.data.label_text import folded

INPUTS = (
    "x", "image", "images", "img", "data", "input", "inputs", "pixel_values", "embedding",
    "embeddings", "features", "vector", "path", "file", "filename", "file_name", "filepath",
    "file_path", "image_path",
)  # fmt: skip
LABELS = ("y", "label", "labels", "class", "class_name", "target", "category")


def plain_name(name: Any) -> str:
    """Returns a name in lower case, with "_" between its words, and without NumPy's leading "#"."""
    return re.sub(r"[\s-]+", "_", folded(str(name)).lstrip("# "))


def usual(names: Collection[Any], known: tuple[str, ...]) -> list[Any]:
    """Those of the names that are among the known ones, whatever their case and spacing."""
    return [name for name in names if plain_name(name) in known]


def inputs_and_labels(item: Any) -> tuple[Any, Any]:
    """Of (inputs, labels, ...), a dict, or inputs alone, whose labels are None."""
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    if not isinstance(item, Mapping):
        return item, None
    inputs, labels = usual(item, INPUTS), usual(item, LABELS)
    if len(inputs) != 1 or len(labels) > 1:
        raise ValueError(
            f"an item has the keys {list(item)}; expected one for the inputs, such as 'image' or "
            "'x', and at most one for the labels, such as 'label'; or give (inputs, labels)"
        )
    return item[inputs[0]], item[labels[0]] if labels else None
