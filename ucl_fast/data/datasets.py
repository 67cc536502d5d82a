"""Loads the labelled data sets, with a training and a test split, that experiments run on."""

import contextlib
import functools
import hashlib
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from filelock import FileLock

from ucl_fast.data.arrays import NpzArchive, label_vector
from ucl_fast.data.images.pixels import as_embeddings, as_images
from ucl_fast.ops.inputs import Array, as_tensor

DataSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, Array] | Dataset"
_KEYS = ("x_train", "y_train", "x_test", "y_test")


@dataclass(frozen=True)
class Dataset:
    """The training and test rows of a data set, with labels that index `class_names`."""

    name: str
    x_train: Array
    y_train: np.ndarray
    x_test: Array
    y_test: np.ndarray
    class_names: list[str]

    def holds_embeddings(self) -> bool:
        """Returns whether each row is a vector, and not an image."""
        return np.ndim(self.x_train) == 2

    def checksum(self) -> str:
        """Returns a checksum of all rows and labels, which tells data sets of one name apart."""
        crc = 0
        for part in (self.x_train, self.y_train, self.x_test, self.y_test):
            values = as_tensor(part, "data").detach().cpu().contiguous().view(torch.uint8)
            crc = zlib.crc32(values.numpy().data, crc)
        return f"{crc:08x}"

    @functools.cached_property
    def unordered_checksum(self) -> str:
        """A checksum of the rows and their labels that is the same for every order of the rows."""
        whole = hashlib.sha256()
        for inputs, labels in ((self.x_train, self.y_train), (self.x_test, self.y_test)):
            rows = as_tensor(inputs, "data").detach().cpu().contiguous().flatten(1)
            hashes = (hashlib.sha256(row).hexdigest() for row in rows.view(torch.uint8).numpy())
            whole.update(repr(sorted(zip(labels.tolist(), hashes, strict=True))).encode())
        return whole.hexdigest()


def load_dataset(source: DataSource) -> Dataset:
    """Loads "digits", "cifar100", an .npz file, or a mapping with the keys of such a file.

    The keys are `x_train`, `y_train`, `x_test`, `y_test` and, optionally, `class_names`.
    """
    if isinstance(source, Dataset):
        return source
    if isinstance(source, Mapping):
        return _from_arrays("arrays", source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"data is a {type(source).__name__}; expected a name, a path, or a mapping with the "
            f"keys {', '.join(_KEYS)}"
        )
    if source == "digits":
        return _load_digits()
    if source == "cifar100":
        return _load_cifar100()
    return _load_npz(Path(source).expanduser())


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
        raise FileNotFoundError(f"{path} does not exist; expected digits, cifar100 or an .npz file")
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
    names = [str(label) for label in classes]
    stated_names = arrays.get("class_names")
    if stated_names is not None and classes.dtype.kind == "i" and len(classes):
        if len(stated_names) == len(classes):
            names = np.asarray(stated_names).astype(str).tolist()
        elif classes[0] >= 0 and classes[-1] < len(stated_names):
            # The classes are a subset of a larger data set's, and their ids index its names.
            names = np.asarray(stated_names).astype(str)[classes].tolist()
        else:
            raise ValueError(f"class_names has {len(stated_names)} names; expected {len(classes)}")
    y_train, y_test = classes.searchsorted(y_train), classes.searchsorted(y_test)
    return Dataset(
        name=name,
        x_train=arrays["x_train"],
        y_train=y_train,
        x_test=arrays["x_test"],
        y_test=y_test,
        class_names=names,
    )
