"""A row's picture for the review page: from its file, from its stored pixels, or a label."""

import functools
import io
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from markupsafe import escape
from PIL import Image

from ucl_fast.data.images import decoding
from ucl_fast.data.images.pixels import to_float
from ucl_fast.learner.novelty import discover as discovering
from ucl_fast.learner.state.state import State

SMALL, LARGE = 256, 1600
_LOSSLESS = 128  # up to this side, since the browser enlarges such images and JPEG's flaws too
_KEPT = 2048


class Thumbnail(NamedTuple):
    content: bytes
    mimetype: str
    problem: str = ""
    """Why the row's file is not shown."""


class Thumbnails:
    def __init__(
        self, state: State, found: discovering.Discovery, files: Mapping[int, str]
    ) -> None:
        self._state, self._found, self._files = state, found, files
        self.numbers = {row: n for n, row in reversed([*enumerate(found.rows.tolist())])}
        """Where each row first stands in the batch."""

    def caption(self, row: int) -> str:
        if row in self._files:
            return Path(self._files[row]).name.encode(errors="replace").decode()
        return f"row {self.numbers[row]}" if row in self.numbers else f"id {str(row)[:6]}"

    def of(self, row: int, side: int) -> Thumbnail:
        problem, framing = "", self._state.framing
        if framing is not None and (file := self._files.get(row)):
            try:
                stat = Path(file).stat()
                read = _from_file if side > SMALL else _from_file_or_cache
                return read(file, (stat.st_mtime_ns, stat.st_size), side, framing.tile(side))
            except FileNotFoundError:
                problem = "the file is missing"
            except decoding.FAILURES as error:
                problem = f"the file is unreadable: {decoding.why_unreadable(error, file)}"
        if (stored := self._stored(row)) is not None:
            return _encoded(stored, side)._replace(problem=problem)
        return _label(self.caption(row), problem)

    def _stored(self, row: int) -> Image.Image | None:
        if self._state.keeps_features or self._state.framing is None:
            return None
        try:
            rows = discovering.rows_of(self._found, self._state, [row])
        except ValueError:  # a learner that trains keeps few of the images it learned
            return None
        if rows.are_features:
            return None
        pixels = (to_float(rows.values.cpu())[0] * 255).round().byte()
        shown = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
        return Image.fromarray(np.ascontiguousarray(shown.permute(1, 2, 0).numpy()))


def _from_file(file: str, version: object, side: int, how: decoding.Decoding) -> Thumbnail:
    with decoding.open_image(Path(file)) as image:
        image.draft(None, (side, side))
        return _encoded(decoding.plain_image(image, how)[0], side)


_from_file_or_cache = functools.lru_cache(_KEPT)(_from_file)


def _encoded(image: Image.Image, side: int) -> Thumbnail:
    image.thumbnail((side, side))
    kind, out = "png" if max(image.size) <= _LOSSLESS else "jpeg", io.BytesIO()
    image.save(out, kind, quality=88, icc_profile=None)
    return Thumbnail(out.getvalue(), f"image/{kind}")


def _label(caption: str, problem: str) -> Thumbnail:
    short = "".join(c if c.isprintable() else "?" for c in caption)
    short = short if len(short) <= 13 else f"…{short[-12:]}"
    note = "missing" if problem.endswith("is missing") else "unreadable" if problem else "no image"
    back, ink = ("#fbe9e7", "#a23b2a") if problem else ("#e8ecf3", "#5b6577")
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 96 96" width="96" height="96" '
        f'font-family="sans-serif" text-anchor="middle"><path d="M0 0h96v96H0z" fill="{back}"/>'
        f'<text x="48" y="47" font-size="12" fill="#1c2128">{escape(short)}</text>'
        f'<text x="48" y="63" font-size="10" fill="{ink}">{note}</text></svg>'
    )
    return Thumbnail(svg.encode(), "image/svg+xml", problem)
