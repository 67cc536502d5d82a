"""Whatever a user gives as images or embeddings, as one thing that is read in batches."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from ucl_fast.data.arrays import Archive, label_vector, map_npy
from ucl_fast.data.folders import ImageFolder, as_pixels, plain_image
from ucl_fast.data.framing import Framing
from ucl_fast.data.images import as_embeddings, as_images
from ucl_fast.ops.inputs import Array, as_tensor

# An array, a torch Dataset, an ImageFolder, or the path of a folder, an .npy or an .npz file.
Inputs: TypeAlias = Any
_INPUT_KEYS = ("x", "X", "images", "embeddings", "features")
_LABEL_KEYS = ("y", "labels")


class Source:
    """Embeddings (n, d) if no framing is given to its methods, else images (n, c, h, w)."""

    files: list[str] | None = None
    """Each row's file, for a folder."""
    class_names: list[str] | None = None
    """The name of each whole-number label, where the input says."""

    def __len__(self) -> int:
        raise NotImplementedError

    def holds_embeddings(self) -> bool:
        return False

    def labels(self) -> np.ndarray | None:
        """The input's own labels: whole numbers or names."""
        raise NotImplementedError

    def image_shape(self) -> tuple[int, ...]:
        """The first image's (c, h, w). Files count as colour, since the others may be."""
        raise NotImplementedError

    def read(self, rows: slice, framing: Framing | None) -> Tensor:
        raise NotImplementedError

    def batches(self, framing: Framing | None, size: int) -> Iterator[Tensor]:
        """At least one, which is empty if the input is."""
        return (self.read(slice(i, i + size), framing) for i in range(0, max(1, len(self)), size))


class ArraySource(Source):
    def __init__(self, values: Array, name: str = "images", labels: Array | None = None) -> None:
        self.values, self.name, self._labels = as_tensor(values, name), name, labels
        if self.values.ndim == 0:
            raise ValueError(f"{name} is a single number; expected rows of images or embeddings")

    def __len__(self) -> int:
        return len(self.values)

    def holds_embeddings(self) -> bool:
        return self.values.ndim == 2

    def labels(self) -> np.ndarray | None:
        return None if self._labels is None else label_vector(self._labels, "labels", len(self))

    def image_shape(self) -> tuple[int, ...]:
        return tuple(as_images(self.values, self.name, slice(0)).shape[1:])

    def read(self, rows: slice, framing: Framing | None) -> Tensor:
        if framing is None:
            return as_embeddings(self.values, self.name, rows)
        images = as_images(self.values, self.name, rows)
        if not framing.stretch and images.shape[1:] != framing.shape:
            raise ValueError(
                f"{self.name} has (c, h, w) = {tuple(images.shape[1:])}; expected {framing.shape}, "
                "as in the first task"
            )
        return framing(images)


class FolderSource(Source):
    def __init__(self, folder: ImageFolder) -> None:
        self.folder, self.files = folder, [file.as_posix() for file in folder.files]

    def __len__(self) -> int:
        return len(self.folder)

    def labels(self) -> np.ndarray:
        return np.array(self.folder.labels())

    def image_shape(self) -> tuple[int, ...]:
        return 3, *self.folder[0].size[::-1]

    def read(self, rows: slice, framing: Framing | None) -> Tensor:
        if framing is None:
            raise ValueError(
                f"{self.folder.root} is a folder of images, and this learner has no backbone; "
                "expected embeddings (n, d)"
            )

        def one(index: int) -> Tensor:
            image = self.folder.read(index, 3 * max(framing.height, framing.width))
            return framing(as_pixels(image)).clone()

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.cat(list(pool.map(one, range(len(self))[rows])))


class DatasetSource(Source):
    """Items are inputs, or tuples of an input and its label."""

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError("images is a Dataset with no length or no index; expected both")
        if len(dataset) == 0:
            raise ValueError("images is an empty Dataset; expected at least one item")
        self.dataset, self.class_names = dataset, getattr(dataset, "classes", None)

    def __len__(self) -> int:
        return len(self.dataset)

    def labels(self) -> np.ndarray | None:
        if not isinstance(first := self.dataset[0], tuple | list) or len(first) < 2:
            return None
        labels = [np.asarray(self.dataset[index][1]) for index in range(len(self))]
        return label_vector(labels, "the Dataset's labels", len(self))

    def image_shape(self) -> tuple[int, ...]:
        channels, *sides = self._item(0, True).shape[1:]
        return 3 if isinstance(self._input(0), Image.Image) else channels, *sides

    def read(self, rows: slice, framing: Framing | None) -> Tensor:
        items = [self._item(index, framing is not None) for index in range(len(self))[rows]]
        items = [framing(item).clone() if framing else item for item in items]
        if len(kinds := {(tuple(item.shape[1:]), item.dtype) for item in items}) > 1:
            raise ValueError(f"the Dataset's items differ in shape or type: {kinds}")
        return torch.cat(items)

    def _input(self, index: int) -> Any:
        item = self.dataset[index]
        return item[0] if isinstance(item, tuple | list) else item

    def _item(self, index: int, is_image: bool) -> Tensor:
        x, name = self._input(index), f"item {index} of the Dataset"
        if isinstance(x, Image.Image) and is_image:
            return as_pixels(plain_image(x))
        values = as_tensor(x, name)[None]
        if not is_image:
            return as_embeddings(values, name)
        if values.dtype == torch.uint8 and values.ndim == 4 and values.shape[3] > 4:
            values = values.permute(0, 2, 3, 1)  # torchvision's uint8 images have channels first
        return as_images(values, name)


def open_source(inputs: Inputs, *, for_learning: bool = False) -> Source:
    if isinstance(inputs, Source):
        return inputs
    if isinstance(inputs, ImageFolder):
        return FolderSource(inputs)
    if isinstance(inputs, Dataset):
        return DatasetSource(inputs)
    if not isinstance(inputs, str | os.PathLike):
        return ArraySource(inputs)
    path, key = Path(inputs).expanduser(), None
    if not path.exists() and ".npz:" in path.name:
        name, _, key = path.name.rpartition(":")
        path = path.with_name(name)
    if path.is_dir():
        return FolderSource(ImageFolder(path))
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.suffix.lower() == ".npy":
        return ArraySource(map_npy(path), path.name)
    if path.suffix.lower() == ".npz":
        return _open_npz(path, key, for_learning)
    raise ValueError(f"{path} is a single file; expected a folder of images, an .npy or an .npz")


def _open_npz(path: Path, key: str | None, for_learning: bool) -> Source:
    with Archive(path) as archive:
        usual = [k for k in archive.keys if k in _INPUT_KEYS or (for_learning and k == "x_train")]
        choices = [key] if key else usual or archive.keys
        if len(choices) != 1 or choices[0] not in archive.keys:
            raise ValueError(
                f"{path} holds {', '.join(archive.keys) or 'nothing'}; say which are the inputs, "
                f"as in {path.name}:NAME"
            )
        (key,) = choices
        if not for_learning:
            return ArraySource(archive[key], f"{path.name}:{key}")
        names = ["y" + key[1:]] if key.startswith("x_") else _LABEL_KEYS
        labels = next((archive[name] for name in names if name in archive.keys), None)
        source = ArraySource(archive[key], f"{path.name}:{key}", labels)
        if "class_names" in archive.keys:
            source.class_names = archive["class_names"].astype(str).ravel().tolist()
        return source
