"""Writes self-contained HTML pages, in which all text from users is escaped."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ucl_fast.store.safe_files import write_atomically

Picture = tuple[str, str]
"""A picture is its caption or name, and its data URI."""
ContactSheet = tuple[str, Sequence[Picture]]
"""A contact sheet is a caption, and small pictures that are shown in a grid."""


@dataclass(frozen=True)
class Section:
    """Holds one heading of a page, and what is shown under it."""

    title: str
    note: str = ""
    images: Sequence[Picture] = ()
    rows: Sequence[Sequence[str]] = ()
    """These rows make a table, and the first is its header."""
    sheets: Sequence[ContactSheet] = ()
    command: str = ""
    """This shell command is shown for the reader to copy."""
    alert: str = ""
    """This warning is highlighted under the note."""


def to_data_uri(kind: str, content: bytes) -> str:
    """Returns an image as a URI to embed in a page. `kind` is its MIME subtype, like "png"."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def write_page(
    path: Path, title: str, sections: Sequence[Section], settings: Mapping[str, str]
) -> None:
    """Writes the sections as a page. Each of the `settings` becomes a folded block at its end."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    page = environment.get_template("page.html").render(
        title=title, sections=sections, settings=settings
    )
    write_atomically(path, page.encode(errors="backslashreplace"))
