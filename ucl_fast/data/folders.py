"""Lists the images in a folder, and takes their classes from the names of its subfolders."""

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

from ucl_fast.data.base import shorten_list
from ucl_fast.data.images import decoding
from ucl_fast.data.images.deep_grey import FEW_LEVELS
from ucl_fast.ops.inputs import check_count

_DEFAULT_DECODING = decoding.Decoding(least_levels=FEW_LEVELS, adapts_ground=True)
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
# These formats are images that we cannot read. They are listed here, since which of them
# `mimetypes` knows depends on the machine.
_UNSUPPORTED_IMAGE = re.compile(
    r"\.(dcm|dicom|nii(\.gz)?|nrrd|mh[ad]|fits?|czi|nd2|lif|exr|hdr|tga|pcx|psd|svg"
    r"|dng|raw|cr[23]|nef|arw|orf|raf|rw2)$",
    re.IGNORECASE,
)
_SPLIT_NAME = re.compile(
    r"(.*[\W_])?(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval|holdout)([\W_]*(set|data|images|\d+))?",
    re.IGNORECASE,
)


class SkippedFilesWarning(UserWarning):
    """Warns that a folder has files that are not images, or unreadable images that were skipped."""


class ImageFolder:
    """The images under a folder, at any depth, in the order of their paths.

    A learner takes a folder's path directly. Make one of these to see which file each row of a
    result belongs to, to choose the level of the classes, or to go on past unreadable images.

    JPEG, PNG, WebP, TIFF, BMP, GIF, PPM, AVIF and JPEG 2000 are read, and so is any format whose
    plug-in is registered with Pillow. For HEIC, installing `pillow-heif` is enough. Hidden and
    system files are ignored, links are followed, and files that are not images get a
    `SkippedFilesWarning`. DICOM, NIfTI, FITS, camera raw and the like count as unreadable images,
    as does one with more than twice Pillow's `Image.MAX_IMAGE_PIXELS`.

    Images are turned upright by their EXIF tag. A transparent one is laid on white, or on mid-grey
    if over a tenth of its outline is white itself. Grey of more than 8 bits is read on the
    learner's `value_range`.

    An image that would lose what it shows raises a ValueError that names it, when it is read:

    - It has pages or frames that differ. A photo's or a TIFF's previews do not count.
    - It is 16-bit colour with under 32 levels in its top 8 bits, which are all that Pillow reads.
    - It holds NaN or infinity.
    - It is wholly transparent, with a picture in its colours.
    - It is blank once a learner has scaled it and cropped its centre.

    Args:
        root: The folder.
        skip_unreadable: Whether to decode every image once now, and leave out with a warning those
            that are unreadable or of the first three kinds above. Otherwise only the headers are
            read now, and such images are an error.
        class_level: Which folder of a path is the class: 1 is the first under `root`, and 2 suits
            `root/train/cat`. None means 1, but `labels` then refuses folders that suggest
            otherwise.

    Attributes:
        root: The folder, as a `Path`.
        files: Each image's path, relative to `root`.

    Raises:
        FileNotFoundError: If `root` is not a folder.
        ValueError: If it holds no images, an image is unreadable and not to be skipped, or
            `class_level` is under 1.
        TypeError: If `class_level` is not an integer.

    Examples:
        >>> import tempfile
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> import ucl_fast as uf
        >>> with tempfile.TemporaryDirectory() as root:
        ...     for name in ("cat", "dog"):
        ...         Path(root, "train", name).mkdir(parents=True)
        ...         Image.new("RGB", (8, 8)).save(Path(root, "train", name, "1.png"))
        ...     uf.ImageFolder(root, class_level=2).labels()
        ['cat', 'dog']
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
            problems = list(pool.map(_diagnose, found, [skip_unreadable] * len(found)))
        outcomes = [(p.relative_to(self.root), why) for p, why in zip(found, problems, strict=True)]
        self.files: list[Path] = [file for file, why in outcomes if why is None]
        if strays := [str(file) for file, why in outcomes if why == ""]:
            message = f"{self.root} has files that are not images: {shorten_list(strays)}"
            warnings.warn(message, SkippedFilesWarning, stacklevel=2)
        if bad := [f"{file} ({why})" for file, why in outcomes if why]:
            if not skip_unreadable:
                raise unreadable_error(self.root, shorten_list(bad, 20))
            message = f"skipped unreadable images in {self.root}: {', '.join(bad)}"
            warnings.warn(message, SkippedFilesWarning, stacklevel=2)
        if not self.files:
            raise ValueError(f"{self.root} holds no images")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Image.Image:
        """Returns the same image as `read`."""
        return self.read(index)

    def read(self, index: int) -> Image.Image:
        """Decodes one image at its full size.

        Grey of more than 8 bits is read on a scale of 0 to 65,535, or 0 to 1 for floats.

        Args:
            index: The image's place in `files`.

        Returns:
            The image, upright and opaque, as 8-bit RGB or grey.

        Raises:
            ValueError: If the image is unreadable, or would lose what it shows.
        """
        try:
            with decoding.open_image(self.root / self.files[index]) as image:
                return decoding.decode_image(image, _DEFAULT_DECODING)[0]
        except decoding.LostContentError as error:
            raise ValueError(f"{self.files[index]} {error}") from None
        except decoding.READ_ERRORS as error:
            raise unreadable_error(self.root, f"{self.files[index]} ({error})") from None

    def labels(self) -> list[str]:
        """Takes each image's class from the name of the subfolder that it lies under.

        Returns:
            A name for each of `files`.

        Raises:
            ValueError: If an image lies outside any class's folder, or such a folder has no image.
                With no `class_level`, also if the first level may not be the classes: it has names
                such as `train` and `val`, its subfolders' names recur, or it is a single folder
                with subfolders.
        """
        if self._level is None:
            self._check_first_level()
        level = self._level or 1
        if loose := [str(file) for file in self.files if len(file.parts) <= level]:
            raise ValueError(
                f"{self.root} has images outside any class's folder ({shorten_list(loose)}); "
                "expected one folder for each class, or a number of classes to find"
            )
        used = {file.parts[level - 1] for file in self.files}
        folders = (p.relative_to(self.root) for p in self.root.glob("*/" * level))
        names = {path.name for path in folders if not any(map(_is_hidden, path.parts))}
        if empty := sorted(names - used):
            raise ValueError(f"{self.root} has class folders with no images: {shorten_list(empty)}")
        return [unicodedata.normalize("NFC", file.parts[level - 1]) for file in self.files]

    def _check_first_level(self) -> None:
        """Raises a ValueError if the folders directly under the root may not be the classes."""
        folders = {file.parts[:-1] for file in self.files if len(file.parts) > 1}
        if cause := _why_not_classes(folders):
            tops = sorted({path[0] for path in folders})
            raise ValueError(
                f"{self.root} has the folders {shorten_list(tops)}, which may not be classes, "
                f"since {cause}; give the folder that holds the classes, or say which level they "
                "are with --class-level or ImageFolder(class_level=), which is 1 for these"
            )


def _why_not_classes(folders: set[tuple[str, ...]]) -> str | None:
    """Returns what suggests that the classes lie below these folders' first level, or None."""
    tops, nested = {path[0] for path in folders}, [path for path in folders if len(path) > 1]
    splits = {name for name in tops if _SPLIT_NAME.fullmatch(name)}
    if any(path[0] in splits for path in nested) or (len(splits) > 1 and splits == tops):
        return "they are named like the splits of a data set"
    if len(tops) == 1 and (len(nested) > 1 or len(nested) == len(folders)):
        return "there is only one, and it has subfolders"
    for depth in range(1, max(map(len, folders), default=0)):
        pairs = {(path[0], path[depth].casefold()) for path in nested if len(path) > depth}
        if 1 < len({name for _, name in pairs}) < len(pairs):
            return "the names of their subfolders recur"
    return None


def _diagnose(path: Path, decode: bool) -> str | None:
    """Returns None for a readable image, "" for a file that is no image, or else the fault.

    Only the header is read, unless `decode` is set.
    """
    try:
        with decoding.open_image(path) as image:
            if decode:
                decoding.check_decodes(image)
    except decoding.READ_ERRORS as error:
        suffix, kind = path.suffix.lower(), mimetypes.guess_type(path.name)[0] or ""
        has_image_suffix = Image.registered_extensions().get(suffix) in decoding.FORMATS
        is_image = (
            has_image_suffix or suffix in decoding.PLUG_IN_PACKAGES or kind.startswith("image/")
        )
        is_image = is_image or bool(_UNSUPPORTED_IMAGE.search(path.name))
        is_stray = isinstance(error, UnidentifiedImageError) and not is_image
        return "" if is_stray else decoding.why_unreadable(error, path.name)
    return None


def unreadable_error(root: Path, listed: str) -> ValueError:
    """Returns the error for a folder's unreadable images, which says how to skip them."""
    return ValueError(
        f"{root} has unreadable images: {listed}; mend or remove them, or skip them with "
        "--skip-unreadable or ImageFolder(skip_unreadable=True)"
    )


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _sort_key(path: Path) -> list[str]:
    """Returns a key that orders paths alike however the file system stores their accents."""
    return [unicodedata.normalize("NFC", part) for part in path.parts]


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yields the files that are not hidden. It follows links, except those back to `ancestors`."""
    ancestors |= {folder.resolve()}
    for path in folder.iterdir():
        if _is_hidden(path.name):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in ancestors:
            yield from _walk(path, ancestors)
