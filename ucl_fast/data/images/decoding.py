"""Decodes image files to upright 8-bit pixels, and refuses those that would lose their content."""

import contextlib
import functools
import importlib
import importlib.util
import io
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, JpegImagePlugin
from torch import Tensor

from ucl_fast.data.images import deep_grey
from ucl_fast.data.images.deep_grey import FEW_LEVELS, RANGE_ADVICE, ValueRange

# Only these formats are opened. Pillow knows more, but hands some of those to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
PLUG_IN_PACKAGES = dict.fromkeys((".heic", ".heif", ".hif"), "pillow-heif") | {
    ".jxl": "pillow-jxl-plugin"
}
# Pillow and its plug-ins raise any of these for a damaged file.
READ_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    MemoryError,
    RuntimeError,
    TypeError,
    struct.error,
    Image.DecompressionBombError,
)
_EXIF_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# In these formats, the images after the first are previews, depth maps and the like.
_WITH_A_MAIN_IMAGE = ("MPO", "HEIF")
_NEARLY_WHITE = 240


class LostContentError(ValueError):
    """Reports that an image is sound, but a learner's way of reading it would lose its content."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """The settings by which image files become 8-bit pixels.

    A saved learner stores the fields by name. Older saves lack some, so the defaults must give the
    pixels that those learners saw.

    Attributes:
        value_range: Black and white in grey files of more than 8 bits. None is 0 to 65,535, or 0 to
            1 for floats.
        is_range_guessed: Whether the range comes from the first task, and not from the user.
        least_levels: The grey levels that such a file must keep, unless the range was stated.
        adapts_ground: Whether a transparent image with a white outline is laid on grey, and not
            white.
        is_strict: Whether an image is refused if it loses what it shows. Previews turn this off.
    """

    value_range: ValueRange | None = None
    is_range_guessed: bool = False
    least_levels: float = 1.0
    adapts_ground: bool = False
    is_strict: bool = True


@functools.cache
def _load_plug_ins() -> None:
    """Registers Pillow's own formats, and HEIF and JPEG XL if their packages are installed."""
    Image.init()
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    if importlib.util.find_spec("pillow_jxl"):
        importlib.import_module("pillow_jxl")


def open_image(file: Path | bytes) -> Image.Image:
    """Opens an image in one of `FORMATS` or a registered plug-in's, and reads only its header."""
    # Opening a named pipe would wait for ever.
    if isinstance(file, Path) and not file.is_file():
        raise OSError("it is not a regular file" if file.exists() else "it does not exist")
    _load_plug_ins()
    formats = [
        name
        for name, (factory, _) in Image.OPEN.items()
        if name in FORMATS or not factory.__module__.startswith("PIL.")
    ]
    try:
        return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=formats)
    except Image.UnidentifiedImageError:
        with contextlib.suppress(SyntaxError):
            return _JpegWithoutResolution(io.BytesIO(file) if isinstance(file, bytes) else file)
        raise


class _JpegWithoutResolution(JpegImagePlugin.JpegImageFile):
    """Reads a JPEG whose resolution tag is one letter of text, which Pillow takes for no image."""

    def _read_dpi_from_exif(self) -> None:
        pass


def why_unreadable(error: BaseException, name: str) -> str:
    """Returns the cause of a failure in words for the user, naming a plug-in that may help."""
    if not isinstance(error, Image.UnidentifiedImageError):
        return str(error) or type(error).__name__
    if package := PLUG_IN_PACKAGES.get(Path(name).suffix.lower()):
        return f"damaged, or it needs a plug-in: pip install {package}"
    return "damaged, or in a format we do not read"


def is_deep_grey(image: Image.Image) -> bool:
    """Returns whether an image is grey with more than 8 bits, so that it needs a value range."""
    return image.mode.startswith(("I", "F"))


def contrast(image: Image.Image) -> int:
    """Returns the largest difference between two values of one channel of an 8-bit image."""
    values = np.atleast_3d(np.asarray(image))
    return int(np.ptp(values, axis=(0, 1)).max())


def check_decodes(image: Image.Image) -> None:
    """Decodes an opened file, as small as its format allows, so that any damage raises now."""
    image.draft(None, (64, 64))
    check_fully_readable(image)
    decode_image(image, Decoding(is_strict=False))


def check_fully_readable(image: Image.Image) -> None:
    """Raises a ValueError if Pillow would give only one page of many, or few colour levels."""
    is_narrowed = not is_deep_grey(image) and any(
        re.search(r";16[BLN]|, 65535\)", str(tile.args)) for tile in getattr(image, "tile", ())
    )
    if _has_other_pages(image):
        raise ValueError(
            "it has pages or frames that differ, and a row is one image; save each that you want "
            "as a file of its own, or give a PIL image's copy()"
        )
    if is_narrowed and np.ptp(np.asarray(image.convert("RGB"))) < 2 * FEW_LEVELS:
        raise ValueError(
            "it is 16-bit colour, of which Pillow reads only the top 8 bits, and those hold few "
            "levels; scale it to 8 bits, or save it as 16-bit grey"
        )


def _has_other_pages(image: Image.Image) -> bool:
    """Returns whether a file has pages or frames that differ from the first.

    A TIFF's previews do not count, and an image that the user has moved to a later page passes.
    """
    if image.format in _WITH_A_MAIN_IMAGE or not getattr(image, "is_animated", False):
        return False
    if image.tell() > 0:
        return False

    def page_content() -> tuple[tuple[int, int], bytes]:
        return image.size, (image if is_deep_grey(image) else image.convert("RGBA")).tobytes()

    first = page_content()
    try:
        for page in range(1, getattr(image, "n_frames", 1)):
            image.seek(page)
            is_preview = getattr(image, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & 1
            if not is_preview and page_content() != first:
                return True
    finally:
        image.seek(0)
    return False


def decode_image(image: Image.Image, how: Decoding) -> tuple[Image.Image, list[str]]:
    """Returns the image upright, opaque and as 8-bit RGB or grey, and warnings for the user."""
    if how.is_strict:
        check_fully_readable(image)
    remarks: list[str] = []
    white_is_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    image.load()
    # ImageOps.exif_transpose also writes the tags anew, and fails on one of a wrong type.
    turn = _EXIF_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if is_deep_grey(image):
        levels = _to_eight_bits(image, how, remarks)
        image = Image.fromarray(255 - levels if white_is_zero else levels)
    if image.has_transparency_data:
        image = _add_background(image.convert("RGBA"), how)
    image = image if image.mode in ("L", "RGB") else image.convert("RGB")
    return image.copy() if turn is None else image.transpose(turn), remarks


def _add_background(image: Image.Image, how: Decoding) -> Image.Image:
    """Lays an RGBA image on white, or on grey if its outline would vanish on white."""
    ground = "grey" if how.adapts_ground and _has_white_outline(image) else "white"
    opaque = Image.alpha_composite(Image.new("RGBA", image.size, ground), image)
    if how.is_strict and opaque.getcolors(1) and contrast(image) >= FEW_LEVELS:
        cause = f"is blank on {ground}" if image.getbbox() else "is wholly transparent"
        raise LostContentError(
            f"{cause}; save it without transparency, on a ground that shows what it holds"
        )
    return opaque


def _has_white_outline(image: Image.Image) -> bool:
    """Returns whether over a tenth of the edges between more and less opaque pixels are white."""
    red, green, blue, alpha = map(np.asarray, image.split())
    padded = np.pad(alpha, 1, mode="edge")
    sides = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    edges = alpha - functools.reduce(np.minimum, sides, alpha)
    is_white = np.minimum(np.minimum(red, green), blue) >= _NEARLY_WHITE
    return bool(edges[is_white].sum() > edges.sum() / 10)


def _to_eight_bits(image: Image.Image, how: Decoding, remarks: list[str]) -> np.ndarray:
    """Scales deep grey to 8 bits on the value range. Pillow's own conversion would clip at 255.

    Values outside the range are clipped. An image that keeps under 16 grey levels adds a warning to
    `remarks`.

    Raises:
        LostContentError: If the image becomes blank. Unless the user stated the range, also if much
            of it is clipped, or it keeps fewer levels than `how.least_levels`.
    """
    values = np.asarray(image)
    deep_grey.check_finite(values)
    low, high = scale = how.value_range or deep_grey.default_range(image.mode == "F")
    levels = ((values.astype(np.float32) - low) * (255 / (high - low))).round().clip(0, 255)
    if not how.is_strict:
        return levels.astype(np.uint8)
    span = deep_grey.measure_span(values)
    least, most = float(values.min()), float(values.max())
    is_stated = how.value_range is not None and not how.is_range_guessed
    is_rounded_away = least < most and levels.min() == levels.max() and not how.is_range_guessed
    can_lose_levels = span.width and (span.is_float or high - low > 255)
    levels_kept = span.levels(scale) if can_lose_levels else 255
    loss = None
    if is_rounded_away or deep_grey.is_blanked(levels, span, scale):
        loss = "leaves it blank"
    elif not is_stated and deep_grey.is_cut_off(values, span, scale):
        loss = "cuts off much of it"
    elif not is_stated and levels_kept < how.least_levels:
        loss = "leaves it few grey levels"
    if loss:
        raise LostContentError(
            f"has values from {least:g} to {most:g}, and the {'stated' if is_stated else 'guessed'}"
            f" scale of {low:g} to {high:g} {loss}; leave it out, or {RANGE_ADVICE}"
        )
    if levels_kept < FEW_LEVELS:
        remarks.append(f"have few grey levels on the scale of {low:g} to {high:g} (value_range)")
    return levels.astype(np.uint8)


def as_pixels(image: Image.Image) -> Tensor:
    """Returns an 8-bit RGB or grey image as a uint8 tensor (1, c, h, w)."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]
