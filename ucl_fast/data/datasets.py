"""Loads the labelled data sets, with a training and a test split, that experiments run on."""

import contextlib
import functools
import hashlib
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from filelock import FileLock

from ucl_fast.data.arrays import NpzArchive, label_vector
from ucl_fast.data.base import ArraySource, Source, shorten_list
from ucl_fast.data.images.pixels import as_embeddings, as_images
from ucl_fast.data.open import Inputs, Split
from ucl_fast.data.splits import match_classes, name_classes, open_split
from ucl_fast.ops.inputs import Array

DataSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, Array] | Sequence[Inputs] | Dataset"
_KEYS = ("x_train", "y_train", "x_test", "y_test")


@dataclass(frozen=True)
class Dataset:
    """The training and test rows of a data set, with labels that index `class_names`.

    Rows that are not arrays stay in their source, and are read a task at a time.
    """

    name: str
    x_train: "Array | Source"
    y_train: np.ndarray
    x_test: "Array | Source"
    y_test: np.ndarray
    class_names: list[str]
    class_labels: list[int] | list[str]
    """These are the labels that the classes have in the training data, in the same order."""

    def holds_embeddings(self) -> bool:
        """Returns whether each row is a vector, and not an image."""
        return self._splits["train"][0].holds_embeddings()

    def select(self, split: Split, classes: np.ndarray) -> tuple[Source, np.ndarray]:
        """Returns a split's rows of these classes, which hold no labels, and then their labels."""
        source, labels = self._splits[split]
        rows = np.flatnonzero(np.isin(labels, classes))
        return source.subset(rows), labels[rows]

    def checksum(self) -> str:
        """Returns a checksum of all rows and labels, which tells data sets of one name apart."""
        crc = 0
        for split, (source, labels) in self._splits.items():
            if type(source) is ArraySource:
                rows = source.values.detach().cpu().contiguous().view(torch.uint8).numpy().data
            else:
                rows = memoryview("".join(self._row_digests[split]).encode())
            crc = zlib.crc32(labels.tobytes(), zlib.crc32(rows, crc))
        return f"{crc:08x}"

    @functools.cached_property
    def unordered_checksum(self) -> str:
        """A checksum of the rows and their labels that is the same for every order of the rows."""
        whole = hashlib.sha256()
        for split, (_, labels) in self._splits.items():
            pairs = zip(labels.tolist(), self._row_digests[split], strict=True)
            whole.update(repr(sorted(pairs)).encode())
        return whole.hexdigest()

    @functools.cached_property
    def _splits(self) -> dict[Split, tuple[Source, np.ndarray]]:
        train, test = (
            rows if isinstance(rows, Source) else ArraySource(rows, name)
            for rows, name in ((self.x_train, "x_train"), (self.x_test, "x_test"))
        )
        return {"train": (train, self.y_train), "test": (test, self.y_test)}

    @functools.cached_property
    def _row_digests(self) -> dict[Split, list[str]]:
        return {split: source.row_digests() for split, (source, _) in self._splits.items()}


def load_dataset(source: DataSource) -> Dataset:
    """Loads a data set from its name, a folder, an .npz file, a mapping, or a (train, test) pair.

    The names are "digits" and "cifar100". A folder holds train/ and test/. The keys of a file or a
    mapping are `x_train`, `y_train`, `x_test`, `y_test` and, optionally, `class_names`. Each side
    of a pair is an input that has labels, or a pair of an input and its labels.
    """
    if isinstance(source, Dataset):
        return source
    if isinstance(source, Mapping):
        return _from_arrays("arrays", source)
    if isinstance(source, tuple | list) and len(source) == 2:
        return _from_splits(None, *source)
    if not isinstance(source, str | os.PathLike):
        length = f" of {len(source)}" if isinstance(source, tuple | list) else ""
        raise TypeError(
            f"data is a {type(source).__name__}{length}; expected a name, a path, a pair (train, "
            f"test), or a mapping with the keys {', '.join(_KEYS)}"
        )
    if source == "digits":
        return _load_digits()
    if source == "cifar100":
        return _load_cifar100()
    path = Path(source).expanduser()
    return _load_folder(path) if path.is_dir() else _load_npz(path)


def _load_folder(path: Path) -> Dataset:
    if missing := [f"{split}/" for split in ("train", "test") if not (path / split).is_dir()]:
        held = shorten_list(sorted(entry.name for entry in path.iterdir())) or "nothing"
        raise ValueError(
            f"{path} lacks {' and '.join(missing)}, and holds {held}; expected train/ and test/, "
            "each with a folder for each class"
        )
    return _from_splits(path.resolve().name, path / "train", path / "test")


def _from_splits(name: str | None, train_inputs: Inputs, test_inputs: Inputs) -> Dataset:
    """Opens two inputs, and numbers the classes of both as the training labels are sorted."""
    train, test = open_split(train_inputs, "train"), open_split(test_inputs, "test")
    kinds = [
        f"embeddings of {source.read(slice(1), None).shape[1]} values"
        if source.holds_embeddings()
        else "images"
        for source in (train.source, test.source)
    ]
    if kinds[0] != kinds[1]:
        raise ValueError(f"the test data holds {kinds[1]}; expected {kinds[0]}, as in train")
    y_test, names = match_classes(train, test)
    are_arrays = type(train.source) is type(test.source) is ArraySource
    return Dataset(
        name=name or ("arrays" if are_arrays else "pair"),
        x_train=train.source,
        y_train=train.codes,
        x_test=test.source,
        y_test=y_test,
        class_names=names,
        class_labels=train.classes.tolist(),
    )


def _load_digits() -> Dataset:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    x_train, x_test, y_train, y_test = train_test_split(
        images, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )
    return _from_arrays("digits", dict(zip(_KEYS, (x_train, y_train, x_test, y_test), strict=True)))


def _load_cifar100() -> Dataset:
    """Loads CIFAR-100 from `UCL_FAST_DATA` or ~/.cache/ucl_fast, downloading it if need be."""
    from torchvision.datasets import CIFAR100

    root = Path(os.environ.get("UCL_FAST_DATA") or "~/.cache/ucl_fast").expanduser()
    try:
        with contextlib.suppress(OSError):  # A read-only folder needs no lock.
            root.mkdir(parents=True, exist_ok=True)
        # Several ranks or runs may start at once: one downloads, and the others wait for it.
        with FileLock(root / ".lock") if os.access(root, os.W_OK) else contextlib.nullcontext():
            train = CIFAR100(root, train=True, download=True)
        test = CIFAR100(root, train=False)
    except (OSError, RuntimeError, HTTPException) as error:
        raise OSError(
            f"could not download CIFAR-100 ({error}); put {CIFAR100.filename} in {root}, or give "
            "an .npz file"
        ) from error
    arrays = dict(zip(_KEYS, (train.data, train.targets, test.data, test.targets), strict=True))
    return _from_arrays("cifar100", {**arrays, "class_names": train.classes})


def _load_npz(path: Path) -> Dataset:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist; expected digits, cifar100, a folder or an .npz file"
        )
    with NpzArchive(path) as archive:
        wanted = (*_KEYS, "class_names")
        return _from_arrays(
            path.name, {k: archive[k] if k in wanted else None for k in archive.keys}
        )


def _from_arrays(name: str, arrays: Mapping[str, Array]) -> Dataset:
    """Checks that the two splits agree, and numbers their classes from 0 in sorted order."""
    if missing := [key for key in _KEYS if key not in arrays]:
        raise ValueError(f"{name} lacks {', '.join(missing)}; it holds {', '.join(arrays)}")
    convert = as_embeddings if np.ndim(arrays["x_train"]) == 2 else as_images
    train, test = (convert(arrays[key], key) for key in ("x_train", "x_test"))
    if train.shape[1:] != test.shape[1:]:
        raise ValueError(
            f"x_test has rows of {tuple(test.shape[1:])}; expected "
            f"{tuple(train.shape[1:])}, as in x_train"
        )
    y_train = label_vector(arrays["y_train"], "y_train", len(train))
    y_test = label_vector(arrays["y_test"], "y_test", len(test))
    classes = np.unique(y_train)
    if unpaired := set(classes.tolist()) ^ set(y_test.tolist()):
        listed = ", ".join(sorted(map(repr, unpaired))[:5])
        raise ValueError(f"y_train and y_test must hold the same classes; only one has {listed}")
    names = name_classes(classes, arrays.get("class_names")) or [str(label) for label in classes]
    y_train, y_test = classes.searchsorted(y_train), classes.searchsorted(y_test)
    return Dataset(
        name=name,
        x_train=arrays["x_train"],
        y_train=y_train,
        x_test=arrays["x_test"],
        y_test=y_test,
        class_names=names,
        class_labels=classes.tolist(),
    )
