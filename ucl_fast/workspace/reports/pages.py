"""HTML pages that are one file, and in which users' text stays text."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ucl_fast.store.files import write_whole

Picture = tuple[str, str]  # its caption or name, and its data URI


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    images: Sequence[Picture] = ()
    rows: Sequence[Sequence[str]] = ()
    sheets: Sequence[tuple[str, Sequence[Picture]]] = ()
    """A caption and small pictures, for each contact sheet."""
    command: str = ""
    alert: str = ""


def data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def write_page(
    path: Path, title: str, sections: Sequence[Section], settings: Mapping[str, str]
) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    page = environment.get_template("page.html").render(
        title=title, sections=sections, settings=settings
    )
    write_whole(path, page.encode(errors="backslashreplace"))
