"""NumPy's files, and the labels that they hold. Nothing is unpickled."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ucl_fast.data.label_text import no_label
from ucl_fast.ops.inputs import Array

MAX_UNPACKED = 64 << 30  # CIFAR-100 takes 0.2 GB. An .npy file is mapped, and has no limit.
_FAILURES = (
    zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, ValueError, MemoryError,
    RuntimeError, OverflowError,
)  # fmt: skip


class Archive:
    """An .npz file, whose arrays are read on demand."""

    def __init__(self, path: Path) -> None:
        if not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is not an .npz file, or is cut short")
        self.path = path
        with _reading(path):
            self._file = np.load(path)
        self.keys: list[str] = self._file.files
        if (size := sum(member.file_size for member in self._file.zip.infolist())) > MAX_UNPACKED:
            self._file.close()
            raise ValueError(
                f"{path} unpacks to {size / 2**30:.0f} GB, past the limit of "
                f"{MAX_UNPACKED >> 30} GB; use .npy files, which are read in batches"
            )

    def __getitem__(self, key: str) -> np.ndarray:
        with _reading(f"{self.path}:{key}"):
            return np.asarray(self._file[key])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


class FileLabels(NamedTuple):
    """Labels in a file of their own, which a learner resolves as it does an input's own."""

    values: np.ndarray


def map_npy(path: Path) -> np.ndarray:
    with _reading(path):
        return np.lib.format.open_memmap(path, mode="r")


@contextlib.contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        if "object" in str(error).lower():
            raise ValueError(
                f"{path} cannot be read: it holds Python objects, as pandas gives for text, and "
                "loading those could run code. Save text as np.array(column, dtype=str), and "
                "numbers as one rectangular array"
            ) from None
        raise ValueError(f"{path} cannot be read: {error}") from None


def label_vector(value: Array, name: str, n_images: int) -> np.ndarray:
    """Whole numbers or names, as a vector or as a column."""
    if isinstance(value, list | tuple):  # NumPy would make the text "nan" of a NaN among names
        labels = np.array([v.tolist() if hasattr(v, "tolist") else v for v in value], dtype=object)
    elif isinstance(value, np.ma.MaskedArray):
        labels = np.where(np.ma.getmaskarray(value), np.array(None), value.data)
    else:
        labels = np.asarray(value.detach().cpu() if hasattr(value, "cpu") else value)
    if labels.shape not in ((n_images,), (n_images, 1)):
        raise ValueError(f"{name} has shape {labels.shape}; expected ({n_images},), one an image")
    labels = labels.reshape(n_images)
    if labels.dtype.kind not in "iub":
        values = labels.tolist()
        if missing := [row for row, label in enumerate(values) if _is_missing(label)]:
            raise no_label(name, missing, values[missing[0]])
        labels = np.array(values)
    if labels.dtype.kind in "US":
        return np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind not in "iubf" or not (np.isfinite(labels) & (labels == labels // 1)).all():
        raise ValueError(f"{name} holds {labels.dtype} values that are not whole numbers or names")
    return labels.astype(np.int64)


def _is_missing(label: object) -> bool:
    """None, NaN, pandas's NA and NaT, as they are or as text; and blank text."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    return label is None or text.strip() in ("", "nan", "NaN", "<NA>", "NaT", "#N/A")


def label_codes(value: Array, name: str, n_rows: int) -> np.ndarray:
    """Whole numbers as they are, and names by their place in sorted order."""
    labels = label_vector(value, name, n_rows)
    return np.unique(labels, return_inverse=True)[1] if labels.dtype.kind == "U" else labels
