"""Upgrades the JSON values of older drafts, notes and manifests as they are read.

Each reader calls its function here once, so the rest of the package knows only the current form.
"""

import json
from pathlib import Path
from typing import Any

from ucl_fast.learner.persistence.storage import read_timeline
from ucl_fast.store.checksums import hash_bytes


def upgrade_draft(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the values of a folder's review.json in their current form.

    Format 1 identifies a change to the learner by its text and its time, where format 2 has its id.
    It also keeps no groups across an Apply, and no list of replaced reviews.
    """
    if values["format"] > 1:
        return values
    timeline = read_timeline(folder)
    rounds = [
        applied | {"change": timeline.id_of(*applied["change"]), "kept": None}
        for applied in values["rounds"]
    ]
    return values | {"rounds": rounds, "kept": None, "replaced": []}


def upgrade_notes(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the values of a folder's discovery.notes.json in their current form.

    Format 1 identifies a change to the learner by its time and its text, where format 2 has its id.
    Older records of applied edits, in either format, also lack the shared folder's tag.
    """
    records = [{"tag": None} | record for record in values.get("applied", ())]
    if values["format"] == 1 and records:
        timeline = read_timeline(folder)
        for record in records:
            time, what = record["change"]
            record["change"] = timeline.id_of(what, time)
    return (values | {"applied": records}) if records else values


def upgrade_manifest(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values of a shared folder's manifest with `titles`, `tag` and `has_folders`.

    Format 1, which is still written for folders by class, has `folders` in place of `titles`. It
    has no tag, so the checksum of its values serves as one.
    """
    has_folders = "titles" not in values
    return values | {
        "has_folders": has_folders,
        "titles": values["folders" if has_folders else "titles"],
        "tag": values.get("tag") or hash_bytes(json.dumps(values).encode()),
    }
