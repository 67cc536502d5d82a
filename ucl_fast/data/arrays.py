"""Reads NumPy's files without unpickling anything, and checks vectors of labels."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ucl_fast.data.label_text import missing_label_error
from ucl_fast.ops.inputs import Array

# An .npz file may unpack to this many bytes. CIFAR-100 takes 0.2 GB. An .npy file has no limit,
# since it is mapped.
MAX_UNPACKED = 64 << 30
_READ_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    ValueError,
    MemoryError,
    RuntimeError,
    OverflowError,
)


class NpzArchive:
    """An open .npz file, whose arrays are read on demand. Its unpacked size is checked first."""

    def __init__(self, path: Path) -> None:
        if not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is not an .npz file, or is cut short")
        self.path = path
        with _explain_read_errors(path):
            self._file = np.load(path)
        self.keys: list[str] = self._file.files
        size = sum(member.file_size for member in self._file.zip.infolist())
        if size > MAX_UNPACKED:
            self._file.close()
            raise ValueError(
                f"{path} unpacks to {size / 2**30:.0f} GB, past the limit of "
                f"{MAX_UNPACKED >> 30} GB; use .npy files, which are read in batches"
            )

    def __getitem__(self, key: str) -> np.ndarray:
        with _explain_read_errors(f"{self.path}:{key}"):
            return np.asarray(self._file[key])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


class FileLabels(NamedTuple):
    """Marks labels that came from a separate file, so a learner resolves them by a file's rules."""

    values: np.ndarray


def map_npy(path: Path) -> np.ndarray:
    """Returns an .npy file as a read-only memory map."""
    with _explain_read_errors(path):
        return np.lib.format.open_memmap(path, mode="r")


@contextlib.contextmanager
def _explain_read_errors(path: object) -> Iterator[None]:
    """Turns the errors of a damaged or pickled file into a ValueError that names `path`."""
    try:
        yield
    except _READ_ERRORS as error:
        if "object" in str(error).lower():
            raise ValueError(
                f"{path} cannot be read: it holds Python objects, as pandas gives for text, and "
                "loading those could run code. Save text as np.array(column, dtype=str), and "
                "numbers as one rectangular array"
            ) from None
        raise ValueError(f"{path} cannot be read: {error}") from None


def label_vector(value: Array, name: str, n_images: int) -> np.ndarray:
    """Returns labels, given as a vector or a column, as a vector of int64 ids or of names.

    Raises:
        ValueError: If there is not one for each image, or one is missing or is a fraction.
    """
    if isinstance(value, list | tuple):
        # Without dtype=object, NumPy would turn a NaN among names into the text "nan".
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
            raise missing_label_error(name, missing, values[missing[0]])
        labels = np.array(values)
    if labels.dtype.kind in "US":
        return np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind not in "iubf" or not (np.isfinite(labels) & (labels == labels // 1)).all():
        raise ValueError(f"{name} holds {labels.dtype} values that are not whole numbers or names")
    return labels.astype(np.int64)


def _is_missing(label: object) -> bool:
    """Returns whether a label is blank, None, NaN, or pandas's NA or NaT, also as text."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    return label is None or text.strip() in ("", "nan", "NaN", "<NA>", "NaT", "#N/A")


def label_codes(value: Array, name: str, n_rows: int) -> np.ndarray:
    """Returns labels as integers: ids as they are, and names by their place in sorted order."""
    labels = label_vector(value, name, n_rows)
    return np.unique(labels, return_inverse=True)[1] if labels.dtype.kind == "U" else labels
