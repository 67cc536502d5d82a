"""Writes images with their classes for other tools: as folders, for Label Studio, for FiftyOne."""

import json
import re
import secrets
import shutil
from pathlib import Path

from ucl_fast.data.base import some
from ucl_fast.data.images.decoding import Decoding
from ucl_fast.data.rows import Progress
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.store.files import digest
from ucl_fast.workspace.exchange import fiftyone, label_studio
from ucl_fast.workspace.exchange.browser_images import BrowserForm, browser_form, convert
from ucl_fast.workspace.exchange.manifest import write_manifest
from ucl_fast.workspace.listings import Listing, UniqueNames

_TOOLS = {
    "label-studio": (label_studio.write_tasks, label_studio.IMAGES),
    "fiftyone": (fiftyone.write_dataset, fiftyone.IMAGES),
}
FORMS = ("folders", *_TOOLS)
# Some exports keep only an image's name, so the name says which shared folder it is from.
TAGGED = re.compile(r".*-(?P<tag>ucl[0-9a-f]{8})")
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|^[\s.@]|[\s.]$')
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|__macosx|thumbs\.db|desktop\.ini")


def check_destination(out: Path, form: str) -> None:
    if form not in FORMS:
        raise ValueError(f"the format is {form!r}; expected one of {', '.join(FORMS)}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists and is no empty folder; choose another")


def write_listing(
    out: Path,
    listing: Listing,
    form: str,
    *,
    how: Decoding,
    link: bool = False,
    progress: Progress | None = None,
) -> None:
    """Writes the folder `out` whole or not at all. No two images get one name.

    Args:
        how: How the learner decodes the images that are converted for a tool's browser.
    """
    entries = listing.entries
    if lacking := [e.file for e in entries if not (e.path and Path(e.path).is_file())]:
        raise FileNotFoundError(f"{len(lacking)} of the images have no file: {some(lacking)}")
    paths, stems = [Path(entry.path or "") for entry in entries], UniqueNames()
    contents = [digest(path.read_bytes()) for path in paths]
    tag = _tag(listing, form, contents) if form in _TOOLS else None
    shown = [browser_form(path) if tag else BrowserForm(path.suffix) for path in paths]
    files = [
        stems.take(_safe(path.stem)) + f"-{tag}" * bool(tag) + re.sub(r"[^\w.]", "_", own.suffix)
        for path, own in zip(paths, shown, strict=True)
    ]
    partial = out.absolute().with_name(f".{out.absolute().name}.{secrets.token_hex(4)}.partial")
    partial.mkdir(parents=True)
    try:
        titles, folders = _write_labels(partial, listing, form, files)
        write_manifest(partial, listing, files, contents, titles, tag)
        for place, path in enumerate(paths):
            copy = partial / folders[entries[place].label] / files[place]
            if shown[place].is_converted:
                convert(path, copy, how)
            elif link:
                copy.symlink_to(path)
            else:
                shutil.copyfile(path, copy)
            if progress:
                progress(place + 1, len(paths))
        partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_labels(
    out: Path, listing: Listing, form: str, files: list[str]
) -> tuple[dict[str, int], dict[int, str]]:
    """Writes all but the images. Returns the label of each title, and each label's folder."""
    if form in _TOOLS:
        write, images = _TOOLS[form]
        titles, folders = write(out, listing, files), dict.fromkeys(listing.titles(), images)
    else:  # every class has a folder, so that images can be dragged into it
        unused, wanted = UniqueNames(), listing.titles() | {-1: "_novel", JUNK: "_junk"}
        folders = {label: unused.take(_safe(wanted[label])) for label in sorted(wanted)}
        titles = {folder: label for label, folder in folders.items()}
    for folder in {*folders.values()}:
        (out / folder).mkdir()
    return titles, folders


def _tag(listing: Listing, form: str, contents: list[str]) -> str:
    """Returns the same tag for the same listing, so that a lost folder can be shared again."""
    images = [(entry.path, entry.label) for entry in listing.entries]
    values = [form, listing.token, [*listing.titles().items()], images, contents]
    return f"ucl{digest(json.dumps(values).encode())[:8]}"


def _safe(name: str) -> str:
    """Returns a name that Linux, macOS and Windows allow, and that is not hidden."""
    name = _UNSAFE.sub("_", name.encode(errors="replace")[:150].decode(errors="ignore"))
    return "_" * bool(_RESERVED.fullmatch(name.lower())) + name
