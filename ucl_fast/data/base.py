"""Defines `Source`, the interface that every input is read through, and the sources of arrays."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.arrays import label_vector
from ucl_fast.data.images.deep_grey import Span, ValueRange
from ucl_fast.data.images.pixels import MAX_CHANNELS, OVERSHOOT, as_embeddings, as_images
from ucl_fast.data.images.resize import Framing, check_value_range
from ucl_fast.ops.inputs import Array, as_tensor

# A label's origin decides how a learner matches it to a class.
LabelOrigin: TypeAlias = Literal["code", "frame", "csv", "file"]


def shorten_list(names: Sequence[str], limit: int = 5) -> str:
    """Joins the first `limit` names for a message, as in "a, b and 3 more"."""
    more = f" and {len(names) - limit} more" * (len(names) > limit)
    return ", ".join(names[:limit]) + more


def digest_rows(values: Tensor, prefix: str = "") -> list[str]:
    """Returns the SHA-256 of each row's bytes. A prefix says how they are to be read."""
    rows = values.detach().cpu().contiguous().flatten(1).view(torch.uint8).numpy()
    return [hashlib.sha256(prefix.encode() + row.tobytes()).hexdigest() for row in rows]


class Source:
    """The rows of an input, which are read in batches.

    With a framing, they are read as images (n, c, h, w) of that size. With None, they are read as
    embeddings (n, d).
    """

    files: list[str] | None = None
    """Each row's file as the input names it, or None if the rows are not files."""
    class_names: list[str] | None = None
    """The name of each whole-number label, if the input lists them."""
    has_labels = True
    """False for a table with no column of labels, whose `labels` would raise."""
    label_origin: LabelOrigin = "code"
    """Where the labels come from: a program, a table in memory, a CSV file or another file."""

    def __len__(self) -> int:
        raise NotImplementedError

    def paths(self) -> list[str] | None:
        """Returns each row's file as an absolute path, or None if the rows are not files."""
        return None

    def holds_embeddings(self) -> bool:
        """Returns whether each row is a vector, and not an image."""
        return False

    def labels(self) -> np.ndarray | None:
        """Returns the input's own labels as ids or names, or None if it has none."""
        raise NotImplementedError

    def label_cells(self) -> list[str]:
        """Returns a CSV file's labels as they are written, for a learner to resolve."""
        raise NotImplementedError

    def image_shape(self) -> tuple[int, ...]:
        """Returns the first image's (c, h, w). A file counts as colour, since the others may be."""
        raise NotImplementedError

    def deep_spans(self) -> list[Span]:
        """Returns the span of values in each grey image file of more than 8 bits."""
        return []

    def read(self, rows: slice, framing: Framing | None) -> Tensor:
        """Returns these rows as framed images, or as embeddings if `framing` is None."""
        raise NotImplementedError

    def subset(self, rows: np.ndarray) -> "Source":
        """Returns the rows with these indices, without their labels or paths, which may name them.

        They are read as this source reads them.
        """
        raise NotImplementedError

    def row_digests(self) -> list[str]:
        """Returns the SHA-256 of each row as it is stored, which no framing changes."""
        raise NotImplementedError

    def batches(self, framing: Framing | None, size: int) -> Iterator[Tensor]:
        """Yields all rows in batches of `size`. An empty input gives one empty batch."""
        return (self.read(slice(i, i + size), framing) for i in range(0, max(1, len(self)), size))


class ArraySource(Source):
    """The rows of an array or tensor in one of the default layouts. Messages call it `name`."""

    def __init__(self, values: Array, name: str = "images", labels: Array | None = None) -> None:
        self.values, self.name, self._labels = as_tensor(values, name), name, labels
        self._has_known_rows = labels is not None or isinstance(values, list | tuple)
        if self.values.ndim == 0:
            raise ValueError(f"{name} is a single number; expected rows of images or embeddings")

    def __len__(self) -> int:
        return len(self.values)

    def holds_embeddings(self) -> bool:
        return self.values.ndim == 2

    def labels(self) -> np.ndarray | None:
        return None if self._labels is None else label_vector(self._labels, "labels", len(self))

    def image_shape(self) -> tuple[int, ...]:
        return tuple(self._images(slice(0), None).shape[1:])

    def read(self, rows: slice, framing: Framing | None) -> Tensor:
        if framing is None:
            return as_embeddings(self.values, self.name, rows)
        images = self._images(rows, framing)
        if not framing.stretch and images.shape[1:] != framing.shape:
            raise ValueError(
                f"{self.name} has (c, h, w) = {tuple(images.shape[1:])}; expected {framing.shape}, "
                "as in the first task"
            )
        return framing(images)

    def subset(self, rows: np.ndarray) -> "ArraySource":
        subset = ArraySource(self.values[torch.from_numpy(rows)], self.name)
        subset._has_known_rows = True
        return subset

    def row_digests(self) -> list[str]:
        return digest_rows(self.values)

    def _images(self, rows: slice, framing: Framing | None) -> Tensor:
        """Returns these rows as (n, c, h, w), and refuses three axes that may be one image."""
        images, shape = as_images(self.values, self.name, rows), tuple(self.values.shape)
        if framing and len(shape) == 3 and (1, *shape[1:]) != framing.shape:
            takes_colour = framing.channels == 3 and framing.stretch
            is_grey = framing.learned_from_grey or self._has_known_rows
            if shape[2] <= MAX_CHANNELS or (shape[0] == 3 and takes_colour and not is_grey):
                raise ValueError(
                    f"{self.name} has shape {shape}, which may be one image or {shape[0]} grey "
                    "ones; say which with ImageArray(x[None], channels=...) or "
                    "ImageArray(x, channels='none')"
                )
        return images


class ImageArray(ArraySource):
    """An array of images with a stated layout and range of values.

    A learner takes a plain array if it is uint8 (n, h, w, c) or (n, h, w), or float (n, c, h, w) in
    [0, 1], with up to four channels. Use this class for any other array, and for an ambiguous one:
    uint8 (32, 32, 3) may be one colour image or 32 grey ones, and so is refused as a plain array.
    So is (3, 32, 32) for a colour backbone, unless the learner's first task was grey arrays.

    Values up to 2% of the range past either end, as a filter may leave them, are clipped. Values
    further out raise a ValueError when the images are read.

    Args:
        values: The images, as an array or a tensor whose first axis counts them.
        channels: "first" for (n, c, h, w), "last" for (n, h, w, c), or "none" for (n, h, w).
        value_range: The values of black and of white. The default is 0 to 255 for uint8, and 0 to 1
            for floats. Other types need it.

    Raises:
        ValueError: If `channels` is unknown or does not fit the number of axes, or white is not
            above black.
        TypeError: If `values` is not an array of real numbers, or `value_range` is not two numbers.

    Examples:
        >>> import numpy as np
        >>> import ucl_fast as uf
        >>> scans = np.zeros((40, 16, 16), np.uint16)
        >>> len(uf.ImageArray(scans, channels="none", value_range=(0, 4095)))
        40
    """

    def __init__(
        self,
        values: Array,
        *,
        channels: Literal["first", "last", "none"],
        value_range: ValueRange | None = None,
    ) -> None:
        super().__init__(values)
        if channels not in ("first", "last", "none"):
            raise ValueError(f"channels is {channels!r}; expected 'first', 'last' or 'none'")
        if self.values.ndim != (expected := 3 if channels == "none" else 4):
            raise ValueError(
                f"images has shape {tuple(self.values.shape)}; expected {expected} axes for "
                f"channels={channels!r}, the first for the images"
            )
        self._channels, self._range = channels, check_value_range(value_range)

    def subset(self, rows: np.ndarray) -> "ImageArray":
        """Selects some of the images.

        Args:
            rows: Their indices.

        Returns:
            Those images, with the same channel order and value range.
        """
        subset = copy.copy(self)
        subset.values = self.values[torch.from_numpy(rows)]
        return subset

    def row_digests(self) -> list[str]:
        """Identifies each image by its values, channel order and value range.

        Returns:
            A SHA-256 for each image.
        """
        return digest_rows(self.values, f"{self._channels} {self._range}")

    def _images(self, rows: slice, framing: Framing | None) -> Tensor:
        images = self.values[rows]
        images = images[..., None] if self._channels == "none" else images
        images = images if self._channels == "first" else images.permute(0, 3, 1, 2)
        if self._range:
            low, high = self._range
            images = (images.float() - low) / (high - low)
            if not ((images >= -OVERSHOOT) & (images <= 1 + OVERSHOOT)).all():
                raise ValueError(f"images has values outside value_range, {low:g} to {high:g}")
        # `as_images` takes floats with the channels first, and uint8 with the channels last.
        return as_images(images if images.is_floating_point() else images.permute(0, 2, 3, 1))
