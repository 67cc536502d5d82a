"""From an image file to upright 8-bit pixels, with a word on whatever is lost on the way."""

import contextlib
import functools
import importlib
import importlib.util
import io
import struct
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from PIL import ExifTags, Image, JpegImagePlugin
from torch import Tensor

ValueRange: TypeAlias = tuple[float, float]
# Pillow knows more, but hands some of them to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
PLUG_INS = dict.fromkeys((".heic", ".heif", ".hif"), "pillow-heif") | {".jxl": "pillow-jxl-plugin"}
FAILURES = (
    OSError, ValueError, SyntaxError, EOFError, MemoryError, RuntimeError, TypeError, struct.error,
    Image.DecompressionBombError,
)  # fmt: skip
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STATE_IT = "state the values of black and white with value_range, or --value-range"
_FEW_LEVELS = 32


@functools.cache
def _load_plug_ins() -> None:
    Image.init()
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    if importlib.util.find_spec("pillow_jxl"):
        importlib.import_module("pillow_jxl")


def open_image(file: Path | bytes) -> Image.Image:
    """Reads the header only. Any plug-in that is registered with Pillow may read the file."""
    if isinstance(file, Path) and not file.is_file():  # opening a named pipe would wait for ever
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
    """Pillow takes a JPEG for no image at all if its resolution tag is one letter of text."""

    def _read_dpi_from_exif(self) -> None:
        pass


def why_unreadable(error: BaseException, name: str) -> str:
    if not isinstance(error, Image.UnidentifiedImageError):
        return str(error) or type(error).__name__
    if package := PLUG_INS.get(Path(name).suffix.lower()):
        return f"damaged, or it needs a plug-in: pip install {package}"
    return "damaged, or in a format we do not read"


def is_deep(image: Image.Image) -> bool:
    """Whether it is grey with more than 8 bits, so that black and white are a matter of scale."""
    return image.mode.startswith(("I", "F"))


def is_blank(image: Image.Image) -> bool:
    values = np.asarray(image)
    return bool((values == values[0, 0]).all())


def plain_image(
    image: Image.Image, value_range: ValueRange | None = None
) -> tuple[Image.Image, list[str]]:
    """Upright, 8-bit, RGB or grey, on white where it is transparent; and what that cost it."""
    losses = []
    if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO: a photo's preview
        losses.append("have several pages or frames, and all but the first are left out")
    is_narrowed = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
    white_is_zero = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    image.load()
    # ImageOps.exif_transpose also writes the tags anew, and fails on one of a wrong type.
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if is_deep(image):
        levels = _eight_bits(image, value_range, losses)
        image = Image.fromarray(255 - levels if white_is_zero else levels)
    elif is_narrowed and np.atleast_3d(np.asarray(image))[:, :, :3].max() < _FEW_LEVELS * 2:
        losses.append("are dark 16-bit colour, of which Pillow reads only the top 8 bits")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image if image.mode in ("L", "RGB") else image.convert("RGB")
    return image.copy() if turn is None else image.transpose(turn), losses


def _eight_bits(image: Image.Image, stated: ValueRange | None, losses: list[str]) -> np.ndarray:
    """Pillow's own conversion would clip the values at 255."""
    values = np.asarray(image, dtype=np.float32)
    least, most = float(values.min()), float(values.max())
    low, high = stated or (0, 1 if image.mode == "F" else 65535)
    is_inside = low <= least <= most <= high
    is_unknown = not stated and (not is_inside or (image.mode == "I" and 0 < most <= 255))
    if is_unknown or not np.isfinite([least, most]).all():
        raise ValueError(
            f"its values run from {least:g} to {most:g}, on an unknown scale; {_STATE_IT}"
        )
    if not is_inside:
        losses.append(f"have values outside {low:g} to {high:g}, which are cut off; {_STATE_IT}")
    elif 0 < (most - least) * 255 / (high - low) < _FEW_LEVELS:
        losses.append(f"keep few grey levels on a scale of {low:g} to {high:g}; {_STATE_IT}")
    return ((values - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)


def as_pixels(image: Image.Image) -> Tensor:
    """uint8 (1, c, h, w), of a plain image."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]
