"""Renders the picture of a row for the review page."""

import functools
import io
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from markupsafe import escape
from PIL import Image

from ucl_fast.data.images import decoding
from ucl_fast.learner.novelty.discovery import Discovery, fetch_rows
from ucl_fast.learner.state.state import State
from ucl_fast.workspace.reports.pictures import to_rgb_image

SMALL_SIDE, LARGE_SIDE = 256, 1600
# Smaller images are sent without loss, since the browser would enlarge JPEG's flaws with them.
_MAX_PNG_SIDE = 128
_CACHED_THUMBNAILS = 2048


class Thumbnail(NamedTuple):
    """Holds an encoded picture."""

    content: bytes
    mimetype: str
    problem: str = ""
    """This says why the row's file is not shown, if it is not."""


class Thumbnails:
    """Renders rows from their files, or else from stored pixels, or else as placeholders."""

    def __init__(self, state: State, found: Discovery, files: Mapping[int, str]) -> None:
        self._state, self._found, self._files = state, found, files
        self.batch_index = {row: n for n, row in reversed([*enumerate(found.rows.tolist())])}
        """This maps each row id to its first index in the batch."""

    def make_caption(self, row: int) -> str:
        """Returns a row's file name, or else its index in the batch, or else its id's start."""
        if row in self._files:
            return Path(self._files[row]).name.encode(errors="replace").decode()
        return f"row {self.batch_index[row]}" if row in self.batch_index else f"id {str(row)[:6]}"

    def render(self, row: int, side: int) -> Thumbnail:
        """Returns the row's picture, at most `side` pixels wide and high."""
        problem, framing = "", self._state.framing
        if framing is not None and (file := self._files.get(row)):
            try:
                stat = Path(file).stat()
                read = _render_file if side > SMALL_SIDE else _render_file_cached
                return read(
                    file, (stat.st_mtime_ns, stat.st_size), side, framing.for_previews(side)
                )
            except FileNotFoundError:
                problem = "the file is missing"
            except decoding.READ_ERRORS as error:
                problem = f"the file is unreadable: {decoding.why_unreadable(error, file)}"
        if (stored := self._read_stored_pixels(row)) is not None:
            return _encode(stored, side)._replace(problem=problem)
        return _draw_placeholder(self.make_caption(row), problem)

    def _read_stored_pixels(self, row: int) -> Image.Image | None:
        if self._state.keeps_features or self._state.framing is None:
            return None
        try:
            rows = fetch_rows(self._found, self._state, [row])
        except ValueError:  # a learner that trains keeps few of the images it learned
            return None
        return None if rows.are_features else to_rgb_image(rows.values.cpu())


def _render_file(file: str, version: object, side: int, options: decoding.Decoding) -> Thumbnail:
    """Renders a file. `version` is only there to make a changed file miss the cache."""
    with decoding.open_image(Path(file)) as image:
        image.draft(None, (side, side))
        return _encode(decoding.decode_image(image, options)[0], side)


_render_file_cached = functools.lru_cache(_CACHED_THUMBNAILS)(_render_file)


def _encode(image: Image.Image, side: int) -> Thumbnail:
    image.thumbnail((side, side))
    kind, out = "png" if max(image.size) <= _MAX_PNG_SIDE else "jpeg", io.BytesIO()
    image.save(out, kind, quality=88, icc_profile=None)
    return Thumbnail(out.getvalue(), f"image/{kind}")


def _draw_placeholder(caption: str, problem: str) -> Thumbnail:
    """Draws a tile with the end of the caption, and why there is no image."""
    short = "".join(c if c.isprintable() else "?" for c in caption)
    short = short if len(short) <= 13 else f"…{short[-12:]}"
    note = "missing" if problem.endswith("is missing") else "unreadable" if problem else "no image"
    fill, ink = ("#fbe9e7", "#a23b2a") if problem else ("#e8ecf3", "#5b6577")
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 96 96" width="96" height="96" '
        f'font-family="sans-serif" text-anchor="middle"><path d="M0 0h96v96H0z" fill="{fill}"/>'
        f'<text x="48" y="47" font-size="12" fill="#1c2128">{escape(short)}</text>'
        f'<text x="48" y="63" font-size="10" fill="{ink}">{note}</text></svg>'
    )
    return Thumbnail(svg.encode(), "image/svg+xml", problem)
