"""Writes images with their classes for other tools: as folders, for Label Studio, for FiftyOne."""

import json
import re
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from ucl_fast.data.label_text import folded
from ucl_fast.data.rows import Progress
from ucl_fast.data.shared_folders import MANIFEST
from ucl_fast.data.source import some
from ucl_fast.learner.ledger import JUNK
from ucl_fast.review.listings import CONFIDENCE, Entry
from ucl_fast.store.files import digest

_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|^[\s.@]|[\s.]$')
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|__macosx|thumbs\.db|desktop\.ini")


@dataclass(frozen=True)
class Listing:
    entries: Sequence[Entry]
    known: Sequence[int]
    names: Mapping[int, str]
    proposed: Sequence[int] = ()
    token: str | None = None
    """The discovery's; None for predictions."""

    def titles(self) -> dict[int, str]:
        """What each class is called in another tool, where a bare id would say too little."""
        named, unused = {i: self.names.get(i) for i in self.known}, _Names(*self.names.values())
        titles = {label: name or unused.take(f"class {label}") for label, name in named.items()}
        titles |= {i: unused.take(f"proposed {i}") for i in self.proposed if i not in titles}
        return titles | {-1: unused.take("novel"), JUNK: unused.take("junk")}


class _Names:
    """Names that differ on every file system."""

    def __init__(self, *taken: str) -> None:
        self._counts = dict.fromkeys(map(folded, taken), 1)

    def take(self, wanted: str) -> str:
        name, key = wanted, folded(wanted)
        while folded(name) in self._counts:
            self._counts[key] += 1
            name = f"{wanted}~{self._counts[key]}"
        self._counts[folded(name)] = 1
        return name


def _safe(name: str) -> str:
    """For Linux, macOS and Windows, and not hidden."""
    name = _UNSAFE.sub("_", name.encode(errors="replace")[:150].decode(errors="ignore"))
    return "_" * bool(_RESERVED.fullmatch(name.lower())) + name


def write_listing(
    out: Path, listing: Listing, form: str, *, link: bool = False, progress: Progress | None = None
) -> None:
    """`out` appears whole or not at all. No two images get one name, so a move replaces none."""
    entries = listing.entries
    if lacking := [e.file for e in entries if not (e.path and Path(e.path).is_file())]:
        raise FileNotFoundError(f"{len(lacking)} of the images have no file: {some(lacking)}")
    paths, stems = [Path(entry.path or "") for entry in entries], _Names()
    files = [stems.take(_safe(path.stem)) + re.sub(r"[^\w.]", "_", path.suffix) for path in paths]
    partial = out.absolute().with_name(f".{out.absolute().name}.{secrets.token_hex(4)}.partial")
    partial.mkdir(parents=True)
    try:
        places = FORMS[form](partial, listing, files)
        for done, (path, place) in enumerate(zip(paths, places, strict=True), 1):
            place.parent.mkdir(exist_ok=True)
            place.symlink_to(path) if link else shutil.copyfile(path, place)
            if progress:
                progress(done, len(paths))
        partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def check_destination(out: Path, form: str) -> None:
    if form not in FORMS:
        raise ValueError(f"the format is {form!r}; expected one of {', '.join(FORMS)}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists and is no empty folder; choose another")


def _folders(out: Path, listing: Listing, files: list[str]) -> list[Path]:
    """Every class has a folder, so that images can be dragged into it."""
    unused, titles = _Names(), listing.titles() | {-1: "_novel", JUNK: "_junk"}
    folders = {label: unused.take(_safe(titles[label])) for label in sorted(titles)}
    for folder in folders.values():
        (out / folder).mkdir()
    images = [
        [file, digest(Path(e.path or "").read_bytes()), e.file, e.path, e.row, e.label]
        for file, e in zip(files, listing.entries, strict=True)
    ]
    manifest = {
        "format": 1, "discovery": listing.token, "proposed": list(listing.proposed),
        "folders": {folder: label for label, folder in folders.items()},
        "names": list(listing.names.items()), "images": images,
    }  # fmt: skip
    _write_json(out / MANIFEST, manifest)
    return [out / folders[e.label] / file for file, e in zip(files, listing.entries, strict=True)]


def _label_studio(out: Path, listing: Listing, files: list[str]) -> list[Path]:
    unused, view = _Names(), ElementTree.Element("View")
    # XML has no control characters, and Label Studio takes $x for a field of the task.
    titles = {
        label: unused.take(re.sub(r"[\x00-\x1f$]", "_", title))
        for label, title in listing.titles().items()
    }
    ElementTree.SubElement(view, "Image", name="image", value="$image")
    choices = ElementTree.SubElement(view, "Choices", name="class", toName="image", choice="single")
    for title in titles.values():
        ElementTree.SubElement(choices, "Choice", value=title)
    ElementTree.indent(view)
    (out / "config.xml").write_bytes(ElementTree.tostring(view) + b"\n")
    tasks = []
    for file, entry in zip(files, listing.entries, strict=True):
        result = {"from_name": "class", "to_name": "image", "type": "choices"}
        chosen = {**result, "value": {"choices": [titles[entry.label]]}}
        data = {"image": f"/data/local-files/?d=images/{quote(file)}", **_facts(entry, titles)}
        prediction = {"model_version": "ucl-fast", "result": [chosen]}
        tasks.append({"data": data, "predictions": [prediction]})
    _write_json(out / "tasks.json", tasks)
    return [out / "images" / file for file in files]


def _fiftyone(out: Path, listing: Listing, files: list[str]) -> list[Path]:
    """A FiftyOneImageClassificationDataset."""
    titles = listing.titles()
    numbers = {label: number for number, label in enumerate(titles)}
    labels = {
        Path(file).stem: {"label": numbers[entry.label], "attributes": _facts(entry, titles)}
        for file, entry in zip(files, listing.entries, strict=True)
    }
    _write_json(out / "labels.json", {"classes": list(titles.values()), "labels": labels})
    return [out / "data" / file for file in files]


def _facts(entry: Entry, titles: Mapping[int, str]) -> dict[str, Any]:
    facts = {
        "file": entry.path, "decision": entry.decision or None, "novelty": entry.score,
        "p_value": entry.p_value, CONFIDENCE: entry.confidence,
        "runner_up": titles.get(entry.runner_up) if entry.runner_up >= 0 else None,
    }  # fmt: skip
    return {name: value for name, value in facts.items() if value is not None}


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value) + "\n", encoding="ascii")


FORMS: dict[str, Callable[[Path, Listing, list[str]], list[Path]]] = {
    "folders": _folders,
    "label-studio": _label_studio,
    "fiftyone": _fiftyone,
}
