"""Opens sorted folders or a tool's export: detects the format, and finds the manifest."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ucl_fast.data.shared_folders import MANIFEST
from ucl_fast.data.tables.csv_files import is_csv, read_csv
from ucl_fast.store.safe_files import read_file
from ucl_fast.workspace.exchange import fiftyone, label_studio
from ucl_fast.workspace.exchange.annotations import Annotation, Annotations
from ucl_fast.workspace.exchange.folders import read_folders
from ucl_fast.workspace.exchange.manifest import Manifest
from ucl_fast.workspace.exchange.share import TAGGED_NAME

_EXPECTED = (
    "expected Label Studio's JSON, JSON-MIN, CSV or TSV, or FiftyOne's "
    "FiftyOneImageClassificationDataset, FiftyOneDataset, CSVDataset or "
    "ImageClassificationDirectoryTree"
)


def open_annotations(path: Path, learner_folder: Path) -> Annotations:
    """Opens sorted folders, or an export of Label Studio or FiftyOne.

    Raises:
        FileNotFoundError: If it is not there, or the folder that `share` wrote is not found.
        ValueError: If it is no export of one such folder, or has no annotation.
    """
    if (path / MANIFEST).exists() and (manifest := Manifest(path)).has_folders:
        return read_folders(manifest)
    try:
        items = [*(_read_folder(path) if path.is_dir() else _read_file(path))]
        tags = {match["tag"] for item in items if (match := _match_shared_name(item.image))}
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a whole export ({error!r}); {_EXPECTED}") from None
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    if not items:
        raise ValueError(f"{path} has no annotation; submit some in the tool, and export them")
    if not tags:
        raise ValueError(
            f"{path} has no image under a name that this version's share gives for Label Studio "
            "or FiftyOne; share again, or give other labelled images to learn"
        )
    if len(tags) > 1:
        raise ValueError(
            f"{path} has the images of {len(tags)} shared folders; export each one's alone, by "
            f"filtering on the end of their names: {', '.join(sorted(tags))}"
        )
    manifest = _find_manifest(tags.pop(), path, learner_folder)
    indices = {Path(file).stem: index for index, file in enumerate(manifest.files)}
    images = manifest.root / label_studio.IMAGE_FOLDER
    images = images if images.is_dir() else manifest.root / fiftyone.IMAGE_FOLDER
    return Annotations(
        origin=path,
        manifest=manifest,
        items=items,
        find_index=lambda image: (
            indices.get(name[0]) if (name := _match_shared_name(image)) else None
        ),
        find_copy=lambda index, _: images / manifest.files[index],
    )


def _match_shared_name(image: str) -> re.Match[str] | None:
    """Matches an image's shared name without its suffix, at the end of a path or an address."""
    return TAGGED_NAME.match(re.split(r"[/\\]", image)[-1])


def _find_manifest(tag: str, export: Path, learner_folder: Path) -> Manifest:
    """Finds the manifest with this tag above or beside the export, beside the learner, or here.

    "Here" is the working folder and its subfolders.
    """
    export = export.absolute()
    folders = [export, *export.parents]
    for parent in (Path(), learner_folder.absolute().parent, export.parent):
        with contextlib.suppress(OSError):
            folders += [parent, *sorted(parent.iterdir())]
    damage = ""
    for folder in dict.fromkeys(folders):
        try:
            if (manifest := Manifest(folder)).tag == tag:
                return manifest
        except OSError:
            continue
        except ValueError as error:
            damage = f" ({error})"
    raise FileNotFoundError(
        f"the folder that share wrote for {export} was not found{damage}; move the export into "
        f"it. It has a file {MANIFEST}, and its images' names end with {tag}"
    )


def _read_folder(folder: Path) -> Iterator[Annotation]:
    """Reads any of FiftyOne's exports that are folders."""
    if (folder / MANIFEST).exists():
        raise ValueError("it is the folder that was shared; give what the tool exported")
    for name in ("samples.json", "labels.json", "labels.csv"):
        if (folder / name).exists():
            return _read_file(folder / name)
    if (folder / "metadata.json").exists():
        return fiftyone.read_samples([*map(_read_json, sorted(folder.glob("samples/**/*.json")))])
    files = [file for file in sorted(folder.rglob("[!.]*")) if not file.is_dir()]
    if not any(_match_shared_name(file.name) for file in files):
        raise FileNotFoundError(
            f"{folder} has no {MANIFEST}, which share writes beside the class folders, and is no "
            "export of FiftyOne; for other labelled folders, use learn"
        )
    return fiftyone.read_tree(folder, files)


def _read_file(file: Path) -> Iterator[Annotation]:
    """Reads a CSV, TSV or JSON export of either tool."""
    if is_csv(file):
        image_fields = {label_studio.IMAGE_FIELD, fiftyone.IMAGE_FIELD}
        cells = read_csv(file, lambda names: len(image_fields & {*names})).cells
        if label_studio.IMAGE_FIELD in cells:
            return label_studio.read_rows(cells.to_dict("records"))
        if fiftyone.IMAGE_FIELD in cells:
            return fiftyone.read_rows(cells.to_dict("records"))
        raise ValueError(f"it has no column of images; {_EXPECTED}")
    values = _read_json(file)
    if isinstance(values, list):
        is_full = any("data" in task for task in values)
        return label_studio.read_tasks(values) if is_full else label_studio.read_rows(values)
    if "samples" in values:
        return fiftyone.read_samples(values["samples"])
    return fiftyone.read_labels(values)


def _read_json(file: Path) -> Any:
    content = read_file(file)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is cut short, or no JSON ({error}); {_EXPECTED}") from None
