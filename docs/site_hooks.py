"""MkDocs hooks that add the README, the files that pages link to, and the command reference.

Links in the manual are written to work in a clone. The site holds only `docs/`, so each linked file
outside it becomes a page under `repository/`, and the links are rewritten to match.
"""

import os
import re
from itertools import groupby
from pathlib import Path
from typing import Any

import typer.main
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from ucl_fast.cli import app

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
README = ROOT / "README.md"
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")
COMMANDS_MARKER = "<!-- commands -->"


def site_path(file: Path) -> str:
    """Returns the path that a file of the repository has among the site's sources."""
    if file == README:
        return "index.md"
    if file.is_relative_to(DOCS):
        return file.relative_to(DOCS).as_posix()
    return f"repository/{file.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def rewrite_links(markdown: str, file: Path) -> str:
    """Returns the Markdown of `file` with its relative links pointing to the site's pages."""
    folder = Path(site_path(file)).parent
    return RELATIVE_LINK.sub(
        lambda link: os.path.relpath(site_path((file.parent / link[0]).resolve()), folder), markdown
    )


def render_file(file: Path) -> str:
    """Returns a page for a file outside `docs/`. Any file but Markdown is shown as code."""
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".md":
        return rewrite_links(text, file)
    return f"# {file.relative_to(ROOT)}\n\n````{file.suffix[1:]}\n{text}````\n"


def render_parameter(parameter: Any) -> str:
    """Returns the table row for one argument or option of a command."""
    is_option = parameter.opts[0].startswith("-")
    name = ", ".join(parameter.opts) if is_option else parameter.name.upper()
    if parameter.required:
        default = "required"
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = f"`{parameter.default}`"
    meaning = " ".join((parameter.help or "").split()).replace("|", "&#124;")
    return f"| `{name}` | {default} | {meaning} |"


def render_commands() -> str:
    """Returns the reference of all commands, grouped as `ucl-fast --help` groups them."""
    group: Any = typer.main.get_command(app)
    lines = []
    for panel, commands in groupby(group.commands.values(), lambda one: one.rich_help_panel):
        lines += [f"## {panel}", ""]
        for command in commands:
            lines += [f"### ucl-fast {command.name}", "", command.help, ""]
            lines += ["| Argument or option | Default | Meaning |", "|---|---|---|"]
            lines += [*(render_parameter(one) for one in command.params if not one.hidden), ""]
    return "\n".join(lines)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the README as the home page, and a page for each linked file outside `docs/`."""
    linked = {
        (page.parent / link).resolve()
        for page in (README, *DOCS.rglob("*.md"))
        for link in RELATIVE_LINK.findall(page.read_text(encoding="utf-8"))
    }
    for file in sorted({README, *linked}):
        if file.is_file() and not file.is_relative_to(DOCS):
            files.append(File.generated(config, site_path(file), content=render_file(file)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Rewrites the links of a page under `docs/`, and fills in the command reference."""
    if page.file.generated_by:
        return markdown
    markdown = rewrite_links(markdown, DOCS / page.file.src_uri)
    if COMMANDS_MARKER in markdown:
        return markdown.replace(COMMANDS_MARKER, render_commands())
    return markdown
