"""Folders of images, as people have them."""

import mimetypes
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from PIL import Image, UnidentifiedImageError

from ucl_fast.data.base import some
from ucl_fast.data.images import decoding
from ucl_fast.data.images.deep_grey import FEW_LEVELS
from ucl_fast.ops.inputs import check_count

_WITHOUT_A_LEARNER = decoding.Decoding(least_levels=FEW_LEVELS, adapts_ground=True)
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
# Images that we cannot read. Which of them `mimetypes` knows depends on the machine.
_OTHER_IMAGES = re.compile(
    r"\.(dcm|dicom|nii(\.gz)?|nrrd|mh[ad]|fits?|czi|nd2|lif|exr|hdr|tga|pcx|psd|svg"
    r"|dng|raw|cr[23]|nef|arw|orf|raf|rw2)$",
    re.IGNORECASE,
)
_SPLIT = re.compile(
    r"(.*[\W_])?(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval|holdout)([\W_]*(set|data|images|\d+))?",
    re.IGNORECASE,
)


class SkippedFilesWarning(UserWarning):
    """A folder has files that are not images, or unreadable ones that were to be skipped."""


class ImageFolder:
    """The images under a folder, at any depth, in the order of their paths.

    A learner takes a folder's path directly. Make one of these to see which file each row of a
    result belongs to, or to go on past unreadable images.

    Args:
        skip_unreadable: Decode every image once now, and leave out those that fail, with a warning
            that names them. Otherwise they are an error.
        class_level: Which folder of a path is the class: 1 is the first under `root`, and 2 suits
            `root/train/cat`. The default is 1, or an error where the folders suggest otherwise.

    Attributes:
        files: Each image's path, relative to `root`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        skip_unreadable: bool = False,
        class_level: int | None = None,
    ) -> None:
        self._level = (
            class_level if class_level is None else check_count(class_level, "class_level")
        )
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
                raise unreadable(self.root, some(bad, 20))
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
            with decoding.open_image(self.root / self.files[index]) as image:
                if least_side:
                    image.draft(None, (least_side, least_side))
                return decoding.plain_image(image, _WITHOUT_A_LEARNER)[0]
        except decoding.LostContentError as error:
            raise ValueError(f"{self.files[index]} {error}") from None
        except decoding.FAILURES as error:
            raise unreadable(self.root, f"{self.files[index]} ({error})") from None

    def labels(self) -> list[str]:
        """Each image's class: the name of the subfolder that it lies under."""
        if self._level is None:
            self._check_the_first_level()
        level = self._level or 1
        if loose := [str(file) for file in self.files if len(file.parts) <= level]:
            raise ValueError(
                f"{self.root} has images outside any class's folder ({some(loose)}); expected one "
                "folder for each class, or a number of classes to find"
            )
        used = {file.parts[level - 1] for file in self.files}
        folders = (p.relative_to(self.root) for p in self.root.glob("*/" * level))
        names = {path.name for path in folders if not any(map(_is_hidden, path.parts))}
        if empty := sorted(names - used):
            raise ValueError(f"{self.root} has class folders with no images: {some(empty)}")
        return [unicodedata.normalize("NFC", file.parts[level - 1]) for file in self.files]

    def _check_the_first_level(self) -> None:
        folders = {file.parts[:-1] for file in self.files if len(file.parts) > 1}
        if cause := _why_not_classes(folders):
            raise ValueError(
                f"{self.root} has the folders {some(sorted({path[0] for path in folders}))}, which "
                f"may not be classes, since {cause}; give the folder that holds the classes, or "
                "say which level they are with --class-level or ImageFolder(class_level=), which "
                "is 1 for these"
            )


def _why_not_classes(folders: set[tuple[str, ...]]) -> str | None:
    """Says what suggests that the classes lie below the first level of these folders of images."""
    tops, nested = {path[0] for path in folders}, [path for path in folders if len(path) > 1]
    splits = {name for name in tops if _SPLIT.fullmatch(name)}
    if any(path[0] in splits for path in nested) or (len(splits) > 1 and splits == tops):
        return "they are named like the splits of a data set"
    if len(tops) == 1 and (len(nested) > 1 or len(nested) == len(folders)):
        return "there is only one, and it has subfolders"
    for depth in range(1, max(map(len, folders), default=0)):
        pairs = {(path[0], path[depth].casefold()) for path in nested if len(path) > depth}
        if 1 < len({name for _, name in pairs}) < len(pairs):
            return "the names of their subfolders recur"
    return None


def _problem(path: Path, decode: bool) -> str | None:
    """None for an image, "" for another kind of file, or why an image cannot be read."""
    try:
        with decoding.open_image(path) as image:
            if decode:
                image.draft(None, (64, 64))
                decoding.check_readable_whole(image)
                decoding.plain_image(image, decoding.Decoding(is_strict=False))
    except decoding.FAILURES as error:
        suffix, kind = path.suffix.lower(), mimetypes.guess_type(path.name)[0] or ""
        named_so = Image.registered_extensions().get(suffix) in decoding.FORMATS
        is_image = named_so or suffix in decoding.PLUG_INS or kind.startswith("image/")
        is_image = is_image or bool(_OTHER_IMAGES.search(path.name))
        is_stray = isinstance(error, UnidentifiedImageError) and not is_image
        return "" if is_stray else decoding.why_unreadable(error, path.name)
    return None


def unreadable(root: Path, listed: str) -> ValueError:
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
