"""Writes images with their classes for other tools: as folders, for Label Studio, for FiftyOne."""

import json
import re
import secrets
import shutil
from pathlib import Path

from ucl_fast.data.base import shorten_list
from ucl_fast.data.images.decoding import Decoding
from ucl_fast.data.progress import Progress
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.store.checksums import hash_bytes
from ucl_fast.workspace.exchange import fiftyone, label_studio
from ucl_fast.workspace.exchange.browser_images import (
    BrowserFormat,
    choose_browser_format,
    convert_for_browser,
)
from ucl_fast.workspace.exchange.listing import Listing, UniqueNames
from ucl_fast.workspace.exchange.manifest import write_manifest

_TOOLS = {
    "label-studio": (label_studio.write_tasks, label_studio.IMAGE_FOLDER),
    "fiftyone": (fiftyone.write_dataset, fiftyone.IMAGE_FOLDER),
}
_FORMATS = ("folders", *_TOOLS)
# Some exports keep only an image's name, so the name says which shared folder it is from.
TAGGED_NAME = re.compile(r".*-(?P<tag>ucl[0-9a-f]{8})")
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|^[\s.@]|[\s.]$')
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|__macosx|thumbs\.db|desktop\.ini")


def check_destination(out: Path, format: str) -> None:
    """Refuses an unknown format, and an `out` that is not a new or empty folder."""
    if format not in _FORMATS:
        raise ValueError(f"the format is {format!r}; expected one of {', '.join(_FORMATS)}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists and is no empty folder; choose another")


def write_shared_folder(
    out: Path,
    listing: Listing,
    format: str,
    learner: Learner,
    *,
    link: bool = False,
    progress: Progress | None = None,
) -> None:
    """Writes the listed images and their classes as the folder `out`, whole or not at all.

    An image that a tool's browser cannot show is converted the way that `learner` decodes it.
    """
    entries, decoding = listing.entries, snapshot_of(learner).started_state.framing or Decoding()
    if lacking := [e.file for e in entries if not (e.path and Path(e.path).is_file())]:
        raise FileNotFoundError(
            f"{len(lacking)} of the images have no file: {shorten_list(lacking)}"
        )
    paths = [Path(entry.path or "") for entry in entries]
    checksums = [hash_bytes(path.read_bytes()) for path in paths]
    tag = _make_tag(listing, format, checksums) if format in _TOOLS else None
    targets = [choose_browser_format(path) if tag else BrowserFormat(path.suffix) for path in paths]
    files = _name_copies(paths, targets, tag)
    partial = out.absolute().with_name(f".{out.absolute().name}.{secrets.token_hex(4)}.partial")
    partial.mkdir(parents=True)
    try:
        titles, folders = _write_labels(partial, listing, format, files)
        write_manifest(partial, listing, files=files, checksums=checksums, titles=titles, tag=tag)
        for index, path in enumerate(paths):
            copy = partial / folders[entries[index].label] / files[index]
            if targets[index].is_converted:
                convert_for_browser(path, copy, decoding)
            elif link:
                copy.symlink_to(path)
            else:
                shutil.copyfile(path, copy)
            if progress:
                progress(index + 1, len(paths))
        partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _name_copies(paths: list[Path], targets: list[BrowserFormat], tag: str | None) -> list[str]:
    """Returns a safe file name for each image. No two are the same."""
    stems, ending = UniqueNames(), f"-{tag}" if tag else ""
    return [
        stems.take(_sanitise_name(path.stem)) + ending + re.sub(r"[^\w.]", "_", target.suffix)
        for path, target in zip(paths, targets, strict=True)
    ]


def _write_labels(
    out: Path, listing: Listing, format: str, files: list[str]
) -> tuple[dict[str, int], dict[int, str]]:
    """Writes all but the images. Returns the label of each title, and each label's folder."""
    if format in _TOOLS:
        write, images = _TOOLS[format]
        titles, folders = write(out, listing, files), dict.fromkeys(listing.make_titles(), images)
    else:  # every class has a folder, so that images can be dragged into it
        unused, wanted = UniqueNames(), listing.make_titles() | {-1: "_novel", JUNK: "_junk"}
        folders = {label: unused.take(_sanitise_name(wanted[label])) for label in sorted(wanted)}
        titles = {folder: label for label, folder in folders.items()}
    for folder in {*folders.values()}:
        (out / folder).mkdir()
    return titles, folders


def _make_tag(listing: Listing, format: str, checksums: list[str]) -> str:
    """Returns the same tag for the same listing, so that a lost folder can be shared again."""
    images = [(entry.path, entry.label) for entry in listing.entries]
    values = [format, listing.token, [*listing.make_titles().items()], images, checksums]
    return f"ucl{hash_bytes(json.dumps(values).encode())[:8]}"


def _sanitise_name(name: str) -> str:
    """Returns a name that Linux, macOS and Windows allow, and that is not hidden."""
    name = _UNSAFE.sub("_", name.encode(errors="replace")[:150].decode(errors="ignore"))
    return f"_{name}" if _RESERVED.fullmatch(name.lower()) else name
