"""Folders of images, as people have them."""

import mimetypes
import os
import struct
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

# Pillow knows more, but hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
_FAILURES = (
    OSError, ValueError, SyntaxError, EOFError, MemoryError, RuntimeError, TypeError, struct.error,
    Image.DecompressionBombError,
)  # fmt: skip


class SkippedFilesWarning(UserWarning):
    """A folder has files that are not images, or unreadable ones that were to be skipped."""


class ImageFolder:
    """The images under a folder, at any depth, in the order of their paths.

    A learner takes a folder's path directly. Make one of these to see which file each row of a
    result belongs to, or to go on past unreadable images.

    Args:
        skip_unreadable: Decode every image once now, and leave out those that fail, with a warning
            that names them. Otherwise they are an error.

    Attributes:
        files: Each image's path, relative to `root`.
    """

    def __init__(self, root: str | os.PathLike[str], *, skip_unreadable: bool = False) -> None:
        self.root = Path(root).expanduser()
        if not self.root.is_dir():
            raise FileNotFoundError(f"{self.root} is not a folder")
        found = sorted(_walk(self.root, frozenset()), key=_sort_key)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            problems = list(pool.map(_problem, found, [skip_unreadable] * len(found)))
        outcomes = [(p.relative_to(self.root), why) for p, why in zip(found, problems, strict=True)]
        self.files: list[Path] = [file for file, why in outcomes if why is None]
        if strays := [str(file) for file, why in outcomes if why == ""]:
            message = f"{self.root} has files that are not images: {some(strays)}"
            warnings.warn(message, SkippedFilesWarning, stacklevel=2)
        if bad := [f"{file} ({why})" for file, why in outcomes if why]:
            if not skip_unreadable:
                raise _unreadable(self.root, some(bad, 20))
            message = f"skipped unreadable images in {self.root}: {', '.join(bad)}"
            warnings.warn(message, SkippedFilesWarning, stacklevel=2)
        if not self.files:
            raise ValueError(f"{self.root} holds no images")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Image.Image:
        """The image, upright, as 8-bit RGB or grey."""
        return self.read(index, None)

    def read(self, index: int, least_side: int | None) -> Image.Image:
        """As `self[index]`. A large JPEG is decoded smaller, but keeps `least_side` pixels."""
        try:
            return _decode(self.root / self.files[index], least_side)
        except _FAILURES as error:
            raise _unreadable(self.root, f"{self.files[index]} ({error})") from None

    def labels(self) -> list[str]:
        """Each image's class: the name of the subfolder that it lies under."""
        if loose := [str(file) for file in self.files if len(file.parts) == 1]:
            raise ValueError(
                f"{self.root} has images outside any class's folder ({some(loose)}); expected one "
                "folder for each class, or a number of classes to find"
            )
        used = {file.parts[0] for file in self.files}
        folders = (p.name for p in self.root.iterdir() if p.is_dir() and not _is_hidden(p.name))
        if empty := sorted(set(folders) - used):
            raise ValueError(f"{self.root} has class folders with no images: {some(empty)}")
        return [unicodedata.normalize("NFC", file.parts[0]) for file in self.files]


def some(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" * (len(names) > most)
    return ", ".join(names[:most]) + more


def plain_image(image: Image.Image) -> Image.Image:
    """Upright, 8-bit, RGB or grey. What is transparent becomes white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values, top = np.asarray(image, dtype=np.float32), 1 if image.mode == "F" else 65535
        is_ambiguous = image.mode == "I" and 0 < values.max() <= 255
        if is_ambiguous or not 0 <= values.min() <= values.max() <= top:
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, on an unknown scale"
            )
        return Image.fromarray((values * (255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def as_pixels(image: Image.Image) -> Tensor:
    """uint8 (1, c, h, w), of a plain image."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]


def _decode(path: Path, least_side: int | None) -> Image.Image:
    with _open(path) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        return plain_image(image)


def _open(path: Path) -> Image.Image:
    if not path.is_file():  # opening a named pipe would wait for ever
        raise OSError("it is not a regular file")
    known = Image.registered_extensions().values()
    return Image.open(path, formats=[name for name in _FORMATS if name in known])


def _problem(path: Path, decode: bool) -> str | None:
    """None for an image, "" for another kind of file, or why an image cannot be read."""
    try:
        (_decode(path, 64) if decode else _open(path)).close()
    except UnidentifiedImageError:
        kind = mimetypes.guess_type(path.name)[0] or ""
        named_so = Image.registered_extensions().get(path.suffix.lower()) in _FORMATS
        return "damaged, or in a format we do not read" * (named_so or kind.startswith("image/"))
    except _FAILURES as error:
        return str(error) or type(error).__name__
    return None


def _unreadable(root: Path, listed: str) -> ValueError:
    return ValueError(
        f"{root} has unreadable images: {listed}; mend or remove them, or skip them with "
        "--skip-unreadable or ImageFolder(skip_unreadable=True)"
    )


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _sort_key(path: Path) -> list[str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts]


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links to folders, except those that lead back up."""
    above |= {folder.resolve()}
    for path in folder.iterdir():
        if _is_hidden(path.name):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from _walk(path, above)
