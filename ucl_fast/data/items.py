"""Reads inputs one item at a time: files, PIL images, and the items of a Dataset."""

import contextlib
import hashlib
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
from ucl_fast.data.base import Source, digest_rows, shorten_list
from ucl_fast.data.fields import split_item
from ucl_fast.data.folders import ImageFolder, unreadable_error
from ucl_fast.data.images import decoding, deep_grey
from ucl_fast.data.images.pixels import MAX_CHANNELS, as_embeddings, as_images
from ucl_fast.data.images.resize import Framing
from ucl_fast.ops.inputs import InputWarning, as_tensor

_IMAGE_TYPES = str | os.PathLike | bytes | Image.Image


class ItemsSource(Source):
    """The rows of a sequence of paths, encoded images, PIL images or arrays.

    Relative paths start from `root`. Files are decoded in parallel.
    """

    def __init__(self, items: Sequence[Any], labels: Any = None, root: Path | None = None) -> None:
        self._items, self._labels, self._root = items, labels, root or Path()
        # This maps each warning from decoding to the rows that it is about.
        self._remarks: dict[str, set[int]] = {}
        self._warned: set[str] = set()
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
        return not isinstance(first, _IMAGE_TYPES) and np.ndim(first) == 1

    def labels(self) -> np.ndarray | None:
        return None if self._labels is None else label_vector(self._labels, "labels", len(self))

    def image_shape(self) -> tuple[int, ...]:
        if not isinstance(item := self._item(0), _IMAGE_TYPES):
            return tuple(self._array_as_image(item, 0).shape[1:])
        with self._open_image(item, 0) as image:
            decoding.check_fully_readable(image)
            plain, _ = decoding.decode_image(image, decoding.Decoding(is_strict=False))
            return 3, plain.height, plain.width

    def deep_spans(self) -> list[deep_grey.Span]:
        if not isinstance(self._item(0), _IMAGE_TYPES):
            return []
        spans = []
        for index in range(len(self)):
            if isinstance(item := self._item(index), _IMAGE_TYPES):
                with self._open_image(item, index) as image:
                    if decoding.is_deep_grey(image):
                        spans.append(deep_grey.measure_span(np.asarray(image)))
        return spans

    def batches(self, framing: Framing | None, size: int) -> Iterator[Tensor]:
        """Yields the batches, and then warns once of each remark that their decoding gave."""
        yield from super().batches(framing, size)
        for remark in self._remarks.keys() - self._warned:
            names = shorten_list([*map(self._name, sorted(self._remarks[remark]))])
            warnings.warn(f"these images {remark}: {names}", InputWarning, stacklevel=2)
            self._warned.add(remark)

    def read(self, rows: slice, framing: Framing | None) -> Tensor:
        indices = range(len(self))[rows]
        if self.files:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                items = list(pool.map(self._read_item, indices, [framing] * len(indices)))
        else:  # A user's Dataset need not be thread-safe.
            items = [self._read_item(index, framing) for index in indices]
        if len(kinds := {(tuple(item.shape[1:]), item.dtype) for item in items}) > 1:
            raise ValueError(f"the items differ in shape or type: {kinds}")
        return torch.cat(items)

    def subset(self, rows: np.ndarray) -> Source:
        return _ItemsSubset(self, rows.tolist())

    def row_digests(self) -> list[str]:
        """Returns each row's SHA-256. It also raises now if an image is damaged, and keeps none."""
        if not self.files:
            return [*map(self._digest, range(len(self)))]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(self._digest, range(len(self))))

    def _digest(self, index: int) -> str:
        """Returns the SHA-256 of a file's bytes, a PIL image's pixels, or an array's values."""
        item = self._item(index)
        if not isinstance(item, _IMAGE_TYPES):
            values = as_tensor(item, self._name(index))[None]
            if values.ndim == 2:
                as_embeddings(values, self._name(index))
            else:
                self._array_as_image(item, index)
            return digest_rows(values)[0]
        with self._open_image(item, index) as image:
            if isinstance(item, Image.Image):
                header = image.mode, image.size, image.getpalette()
                return hashlib.sha256(repr(header).encode() + image.tobytes()).hexdigest()
            decoding.check_decodes(image)
            if not isinstance(item, bytes):
                item = (self._root / Path(item).expanduser()).read_bytes()
        return hashlib.sha256(item).hexdigest()

    def _item(self, index: int) -> Any:
        """Returns one row's input, without any wrapper or label."""
        item = self._items[index]
        # Hugging Face gives an undecoded image as such a dict.
        if isinstance(item, Mapping) and item.keys() == {"bytes", "path"}:
            return item["bytes"] or item["path"]
        return item

    def _name(self, index: int) -> str:
        """Returns what a message calls this row."""
        return self.files[index] if self.files else f"item {index}"

    def _unreadable_error(self, listed: str) -> ValueError:
        return ValueError(f"an image cannot be read: {listed}")

    @contextlib.contextmanager
    def _open_image(self, item: Any, index: int) -> Iterator[Image.Image]:
        """Opens an item as a PIL image. Errors in using it become a ValueError that names it."""
        try:
            if isinstance(item, Image.Image):
                yield item
                return
            file = item if isinstance(item, bytes) else self._root / Path(item).expanduser()
            with decoding.open_image(file) as image:
                yield image
        except decoding.LostContentError as error:
            raise ValueError(f"{self._name(index)} {error}") from None
        except decoding.READ_ERRORS as error:
            name = self._name(index)
            raise self._unreadable_error(
                f"{name} ({decoding.why_unreadable(error, name)})"
            ) from None

    def _read_item(self, index: int, framing: Framing | None) -> Tensor:
        """Returns one row as a batch of one: a framed image, or an embedding."""
        item = self._item(index)
        if not isinstance(item, _IMAGE_TYPES):
            if framing is None:
                return as_embeddings(as_tensor(item, self._name(index))[None], self._name(index))
            return framing(self._array_as_image(item, index)).clone()
        if framing is None:
            raise ValueError(
                f"{self._name(index)} is an image, and this learner has no backbone; expected "
                "embeddings (n, d)"
            )
        with self._open_image(item, index) as image:
            # A large JPEG is decoded smaller, unless a library's transform must see all its pixels.
            if image is not item and framing.transform is None:
                image.draft(None, (3 * max(framing.height, framing.width),) * 2)
            plain, remarks = decoding.decode_image(image, framing)
            pixels = framing(decoding.as_pixels(plain)).clone()
            if framing.is_strict:
                _check_not_blanked(plain, pixels)
        for remark in remarks:
            self._remarks.setdefault(remark, set()).add(index)
        return pixels

    def _array_as_image(self, item: Any, index: int) -> Tensor:
        """Returns an item that is an array as a batch of one image, (1, c, h, w)."""
        values = as_tensor(item, self._name(index))[None]
        if values.dtype == torch.uint8 and values.ndim == 4 and values.shape[3] > MAX_CHANNELS:
            # torchvision's uint8 images have their channels first.
            values = values.permute(0, 2, 3, 1)
        return as_images(values, self._name(index))


class _ItemsSubset(ItemsSource):
    """Some rows of another source of items, which are read only when they are asked for."""

    def __init__(self, whole: ItemsSource, rows: list[int]) -> None:
        super().__init__(rows, root=whole._root)
        self._whole = whole
        self.files = whole.files and [whole.files[row] for row in rows]

    def paths(self) -> None:
        return None

    def _item(self, index: int) -> Any:
        return self._whole._item(self._items[index])

    def _name(self, index: int) -> str:
        return self._whole._name(self._items[index])

    def _unreadable_error(self, listed: str) -> ValueError:
        return self._whole._unreadable_error(listed)


def _check_not_blanked(plain: Image.Image, pixels: Tensor) -> None:
    """Raises a LostContentError if scaling and cropping left an image with contrast blank.

    An image that was nearly uniform may become wholly so, and a frame of one pixel always is. Both
    of those pass.
    """
    height, width = pixels.shape[2:]
    is_blank = height * width > 1 and (pixels == pixels[:, :, :1, :1]).all()
    if is_blank and decoding.contrast(plain) >= deep_grey.FEW_LEVELS:
        raise decoding.LostContentError(
            f"is blank once it is scaled and its centre is cropped to {width} x {height}; leave it "
            "out, crop or pad it so that its content is in the middle, or use a larger image_size"
        )


class FolderSource(ItemsSource):
    """The images of an `ImageFolder`, labelled by their subfolders."""

    label_origin = "file"

    def __init__(self, folder: ImageFolder) -> None:
        super().__init__(folder.files, root=folder.root)
        self.folder = folder

    def _item(self, index: int) -> Any:
        # An absolute path keeps a name that starts with ~ from being expanded.
        return self._root.absolute() / self._items[index]

    def labels(self) -> np.ndarray:
        return np.array(self.folder.labels())

    def _unreadable_error(self, listed: str) -> ValueError:
        return unreadable_error(self.folder.root, listed)


class DatasetSource(ItemsSource):
    """The rows of a Dataset, whose items are inputs, or tuples or dicts that also hold a label."""

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError("images is a Dataset with no length or no index; expected both")
        if len(dataset) == 0:
            raise ValueError("images is an empty Dataset; expected at least one item")
        super().__init__(dataset)
        self.class_names = getattr(dataset, "classes", None)

    def _item(self, index: int) -> Any:
        return split_item(self._items[index])[0]

    def labels(self) -> np.ndarray | None:
        if split_item(self._items[0])[1] is None:
            return None
        labels = [split_item(self._items[index])[1] for index in range(len(self))]
        plain = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
        return label_vector(plain, "the Dataset's labels", len(self))
