"""Options that several commands take."""

from typing import Annotated

from typer import Option

Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:1, mps, ...", show_default="cuda if any")
]
