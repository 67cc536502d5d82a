"""Rows of images or embeddings that are read in batches; and arrays as such rows."""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np
from torch import Tensor

from ucl_fast.data.arrays import label_vector
from ucl_fast.data.images.deep_grey import Span, ValueRange
from ucl_fast.data.images.pixels import MAX_CHANNELS, OVERSHOOT, as_embeddings, as_images
from ucl_fast.data.images.resize import Framing, check_value_range
from ucl_fast.ops.inputs import Array, as_tensor

LabelOrigin: TypeAlias = Literal["code", "frame", "csv", "file"]


def some(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" * (len(names) > most)
    return ", ".join(names[:most]) + more


class Source:
    """Embeddings (n, d) if no framing is given to its methods, else images (n, c, h, w)."""

    files: list[str] | None = None
    """Each row's file, where it has one."""
    class_names: list[str] | None = None
    """The name of each whole-number label, where the input says."""
    has_labels = True
    """False where `labels` would raise for want of a column."""
    label_origin: LabelOrigin = "code"
    """Where its own labels come from: a program, a table in memory, a CSV file, or another file."""

    def __len__(self) -> int:
        raise NotImplementedError

    def paths(self) -> list[str] | None:
        """Each row's file as a whole path, where it has one."""
        return None

    def holds_embeddings(self) -> bool:
        return False

    def labels(self) -> np.ndarray | None:
        """The input's own labels: whole numbers or names."""
        raise NotImplementedError

    def label_cells(self) -> list[str]:
        """Returns a CSV file's labels as they are written, for a learner to resolve."""
        raise NotImplementedError

    def image_shape(self) -> tuple[int, ...]:
        """The first image's (c, h, w). Files count as colour, since the others may be."""
        raise NotImplementedError

    def deep_spans(self) -> list[Span]:
        """Measures the values of each grey image file of more than 8 bits."""
        return []

    def deepest(self) -> float | None:
        """Returns the largest value of those files but for hot pixels, or None without any."""
        return max((span.high for span in self.deep_spans()), default=None)

    def read(self, rows: slice, framing: Framing | None) -> Tensor:
        raise NotImplementedError

    def batches(self, framing: Framing | None, size: int) -> Iterator[Tensor]:
        """At least one, which is empty if the input is."""
        return (self.read(slice(i, i + size), framing) for i in range(0, max(1, len(self)), size))


class ArraySource(Source):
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

    def _images(self, rows: slice, framing: Framing | None) -> Tensor:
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
    """An array of images whose layout or range is not the usual one.

    Args:
        channels: "first" for (n, c, h, w), "last" for (n, h, w, c), or "none" for (n, h, w).
        value_range: The values of black and of white. The default is 0 to 255 for uint8, and 0 to 1
            for floats; other types need it.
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

    def _images(self, rows: slice, framing: Framing | None) -> Tensor:
        images = self.values[rows]
        images = images[..., None] if self._channels == "none" else images
        images = images if self._channels == "first" else images.permute(0, 3, 1, 2)
        if self._range:
            low, high = self._range
            images = (images.float() - low) / (high - low)
            if not ((images >= -OVERSHOOT) & (images <= 1 + OVERSHOOT)).all():
                raise ValueError(f"images has values outside value_range, {low:g} to {high:g}")
        return as_images(images if images.is_floating_point() else images.permute(0, 2, 3, 1))
