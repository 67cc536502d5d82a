"""Image files in a form that a browser shows."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ucl_fast.data.images import decoding

_SHOWN = {
    "JPEG": (".jpg", ".jpeg"),
    "MPO": (".jpg", ".jpeg"),
    "PNG": (".png",),
    "GIF": (".gif",),
    "WEBP": (".webp",),
    "BMP": (".bmp",),
}


class BrowserForm(NamedTuple):
    suffix: str
    """One that fits the content, since servers tell a file's type by it."""
    is_converted: bool = False


def browser_form(path: Path) -> BrowserForm:
    """Chooses how to share a file. One that cannot be opened, such as a drawing, stays as it is."""
    try:
        with decoding.open_image(path) as image:
            kind, is_deep = image.format or "", decoding.is_deep(image)
    except decoding.FAILURES:
        return BrowserForm(path.suffix)
    if kind in _SHOWN and not is_deep:
        return BrowserForm(path.suffix if path.suffix.lower() in _SHOWN[kind] else _SHOWN[kind][0])
    # A phone's photo would be ten times as large without loss.
    return BrowserForm(".jpg" if kind in ("HEIF", "AVIF") else ".png", is_converted=True)


def convert(path: Path, out: Path, how: decoding.Decoding) -> None:
    """Writes an image at its full size, upright and on the grey scale that a learner sees it on."""
    try:
        with decoding.open_image(path) as image:
            plain = decoding.plain_image(image, replace(how, is_strict=False))[0]
    except decoding.FAILURES as error:
        why = decoding.why_unreadable(error, path.name)
        raise ValueError(f"{path} cannot be converted for a browser: {why}") from None
    plain.save(out, quality=92, icc_profile=None, exif=b"")
