"""Converts the image files that a browser, and so an annotation tool, cannot show."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ucl_fast.data.images import decoding

_BROWSER_SUFFIXES = {
    "JPEG": (".jpg", ".jpeg"),
    "MPO": (".jpg", ".jpeg"),
    "PNG": (".png",),
    "GIF": (".gif",),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
}


class BrowserFormat(NamedTuple):
    """Says which suffix a shared image gets, and whether it must be converted."""

    suffix: str
    """The suffix fits the content, since servers tell a file's type by it."""
    is_converted: bool = False


def choose_browser_format(path: Path) -> BrowserFormat:
    """Chooses how to share a file. One that cannot be opened, such as a drawing, stays as it is."""
    try:
        with decoding.open_image(path) as image:
            kind, is_deep = image.format or "", decoding.is_deep_grey(image)
    except decoding.READ_ERRORS:
        return BrowserFormat(path.suffix)
    if kind in _BROWSER_SUFFIXES and not is_deep:
        suffixes = _BROWSER_SUFFIXES[kind]
        return BrowserFormat(path.suffix if path.suffix.lower() in suffixes else suffixes[0])
    # A phone's photo would be ten times as large as a PNG.
    return BrowserFormat(".jpg" if kind in ("HEIF", "AVIF") else ".png", is_converted=True)


def convert_for_browser(path: Path, out: Path, options: decoding.Decoding) -> None:
    """Writes an image at its full size, upright and on the grey scale that a learner sees it on."""
    try:
        with decoding.open_image(path) as image:
            plain = decoding.decode_image(image, replace(options, is_strict=False))[0]
    except decoding.READ_ERRORS as error:
        why = decoding.why_unreadable(error, path.name)
        raise ValueError(f"{path} cannot be converted for a browser: {why}") from None
    plain.save(out, quality=92, icc_profile=None, exif=b"")
