"""Inputs that are read one at a time: files, PIL images, and the items of a Dataset."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from ucl_fast.data.arrays import label_vector
from ucl_fast.data.base import Source, some
from ucl_fast.data.fields import inputs_and_labels
from ucl_fast.data.folders import ImageFolder, unreadable
from ucl_fast.data.images import decoding, deep_grey
from ucl_fast.data.images.pixels import MAX_CHANNELS, as_embeddings, as_images
from ucl_fast.data.images.resize import Framing
from ucl_fast.ops.inputs import InputWarning, as_tensor

_PICTURES = str | os.PathLike | bytes | Image.Image


class ItemsSource(Source):
    """Each item is a path, a file's bytes, a PIL image, or an image's or embedding's array."""

    def __init__(self, items: Sequence[Any], labels: Any = None, root: Path | None = None) -> None:
        self._items, self._labels, self._root = items, labels, root or Path()
        self._remarks: dict[str, set[int]] = {}  # the rows that each is about
        self._told: set[str] = set()
        if isinstance(items, list) and all(isinstance(x, str | os.PathLike) for x in items):
            self.files = [Path(item).as_posix() for item in items]

    def __len__(self) -> int:
        return len(self._items)

    def paths(self) -> list[str] | None:
        if self.files is None:
            return None
        files = (self._root / Path(self._item(index)).expanduser() for index in range(len(self)))
        return [os.path.normpath(file.absolute()) for file in files]

    def holds_embeddings(self) -> bool:
        first = self._item(0)
        return not isinstance(first, _PICTURES) and np.ndim(first) == 1

    def labels(self) -> np.ndarray | None:
        return None if self._labels is None else label_vector(self._labels, "labels", len(self))

    def image_shape(self) -> tuple[int, ...]:
        if not isinstance(item := self._item(0), _PICTURES):
            return tuple(self._array(item, 0).shape[1:])
        with self._opened(item, 0) as image:
            decoding.check_readable_whole(image)
            plain, _ = decoding.plain_image(image, decoding.Decoding(is_strict=False))
            return 3, plain.height, plain.width

    def deep_spans(self) -> list[deep_grey.Span]:
        if not isinstance(self._item(0), _PICTURES):
            return []
        spans = []
        for index in range(len(self)):
            if isinstance(item := self._item(index), _PICTURES):
                with self._opened(item, index) as image:
                    if decoding.is_deep(image):
                        spans.append(deep_grey.span_of(np.asarray(image)))
        return spans

    def batches(self, framing: Framing | None, size: int) -> Iterator[Tensor]:
        yield from super().batches(framing, size)
        for remark in self._remarks.keys() - self._told:
            names = some([*map(self._name, sorted(self._remarks[remark]))])
            warnings.warn(f"these images {remark}: {names}", InputWarning, stacklevel=2)
            self._told.add(remark)

    def read(self, rows: slice, framing: Framing | None) -> Tensor:
        indices = range(len(self))[rows]
        if self.files:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                items = list(pool.map(self._one, indices, [framing] * len(indices)))
        else:  # a user's Dataset need not be safe in threads
            items = [self._one(index, framing) for index in indices]
        if len(kinds := {(tuple(item.shape[1:]), item.dtype) for item in items}) > 1:
            raise ValueError(f"the items differ in shape or type: {kinds}")
        return torch.cat(items)

    def _item(self, index: int) -> Any:
        item = self._items[index]
        if isinstance(item, Mapping) and item.keys() == {"bytes", "path"}:  # Hugging Face's
            return item["bytes"] or item["path"]
        return item

    def _name(self, index: int) -> str:
        return self.files[index] if self.files else f"item {index}"

    def _unreadable(self, listed: str) -> ValueError:
        return ValueError(f"an image cannot be read: {listed}")

    @contextlib.contextmanager
    def _opened(self, item: Any, index: int) -> Iterator[Image.Image]:
        try:
            if isinstance(item, Image.Image):
                yield item
                return
            file = item if isinstance(item, bytes) else self._root / Path(item).expanduser()
            with decoding.open_image(file) as image:
                yield image
        except decoding.LostContentError as error:
            raise ValueError(f"{self._name(index)} {error}") from None
        except decoding.FAILURES as error:
            name = self._name(index)
            raise self._unreadable(f"{name} ({decoding.why_unreadable(error, name)})") from None

    def _one(self, index: int, framing: Framing | None) -> Tensor:
        item = self._item(index)
        if not isinstance(item, _PICTURES):
            if framing is None:
                return as_embeddings(as_tensor(item, self._name(index))[None], self._name(index))
            return framing(self._array(item, index)).clone()
        if framing is None:
            raise ValueError(
                f"{self._name(index)} is an image, and this learner has no backbone; expected "
                "embeddings (n, d)"
            )
        with self._opened(item, index) as image:
            if (
                image is not item and framing.transform is None
            ):  # a library's starts from all pixels
                image.draft(None, (3 * max(framing.height, framing.width),) * 2)
            plain, remarks = decoding.plain_image(image, framing)
            pixels = framing(decoding.as_pixels(plain)).clone()
            if framing.is_strict:
                _check_not_blanked(plain, pixels)
        for remark in remarks:
            self._remarks.setdefault(remark, set()).add(index)
        return pixels

    def _array(self, item: Any, index: int) -> Tensor:
        values = as_tensor(item, self._name(index))[None]
        if values.dtype == torch.uint8 and values.ndim == 4 and values.shape[3] > MAX_CHANNELS:
            values = values.permute(0, 2, 3, 1)  # torchvision's uint8 images have channels first
        return as_images(values, self._name(index))


def _check_not_blanked(plain: Image.Image, pixels: Tensor) -> None:
    """An image that was nearly even may become wholly so, and a frame of one pixel always is."""
    height, width = pixels.shape[2:]
    is_blank = height * width > 1 and (pixels == pixels[:, :, :1, :1]).all()
    if is_blank and decoding.contrast(plain) >= deep_grey.FEW_LEVELS:
        raise decoding.LostContentError(
            f"is blank once it is scaled and its centre is cropped to {width} x {height}; leave it "
            "out, crop or pad it so that its content is in the middle, or use a larger image_size"
        )


class FolderSource(ItemsSource):
    label_origin = "file"

    def __init__(self, folder: ImageFolder) -> None:
        super().__init__(folder.files, root=folder.root)
        self.folder = folder

    def _item(self, index: int) -> Any:
        return self._root.absolute() / self._items[index]  # so that a name may start with ~

    def labels(self) -> np.ndarray:
        return np.array(self.folder.labels())

    def _unreadable(self, listed: str) -> ValueError:
        return unreadable(self.folder.root, listed)


class DatasetSource(ItemsSource):
    """Items are inputs, or tuples or dicts that hold an input and its label."""

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError("images is a Dataset with no length or no index; expected both")
        if len(dataset) == 0:
            raise ValueError("images is an empty Dataset; expected at least one item")
        super().__init__(dataset)
        self.class_names = getattr(dataset, "classes", None)

    def _item(self, index: int) -> Any:
        return inputs_and_labels(self._items[index])[0]

    def labels(self) -> np.ndarray | None:
        if inputs_and_labels(self._items[0])[1] is None:
            return None
        labels = [inputs_and_labels(self._items[index])[1] for index in range(len(self))]
        plain = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
        return label_vector(plain, "the Dataset's labels", len(self))
