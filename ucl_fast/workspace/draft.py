"""Reads and writes review.json, which holds the review page's work on the last discovery.

The commands read it too, so that they do not pass over that work. The names of the fields of
`Step`, `AppliedRound` and `Draft` are the file's keys.
"""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ucl_fast.learner.novelty.discovery import Discovery
from ucl_fast.learner.persistence import storage
from ucl_fast.learner.state.history import Change, Timeline
from ucl_fast.store.checksums import hash_bytes, verify_checksum
from ucl_fast.store.documents import FORMATS, read_json, report_as_damaged
from ucl_fast.store.lock import lock_folder
from ucl_fast.store.safe_files import write_atomically
from ucl_fast.workspace.buckets import Bucket, BucketsWithRows
from ucl_fast.workspace.discovery_files import DiscoveryFiles
from ucl_fast.workspace.migrations import upgrade_draft

DRAFT_FILE = "review.json"
DISCARD_OPTION = "--discard-edits or discard_edits=True"


@dataclass(frozen=True)
class Step:
    """Holds one action of the reviewer, which Undo takes back as a whole."""

    what: str
    """This describes the step to a person."""
    edits: list[list[Any]]
    """Each edit is one of these:

    - `["make", key, fields]` creates a group with these fields of `Bucket`;
    - `["set", key, fields]` changes a group's fields;
    - `["move", key, row_ids]` moves rows to a bucket, or with no key back to where they started.
    """
    from_table: bool = False
    """This is true if the step stands for edits to discovery.csv."""

    @cached_property
    def json_text(self) -> str:
        """Returns the step as JSON with sorted keys."""
        values = {"what": self.what, "edits": self.edits, "from_table": self.from_table}
        return json.dumps(values, sort_keys=True)


@dataclass(kw_only=True)
class AppliedRound:
    """Holds the draft as it was before one Apply, so that undoing the Apply can restore it."""

    steps: list[Step]
    change: str
    """This is the id of the Apply's change in the learner's history."""
    table: dict[str, int | str]
    kept: BucketsWithRows | None = None


@dataclass
class Draft:
    """Holds the steps of a review that are not applied yet, and the rounds that are."""

    token: str
    """This identifies the discovery under review."""
    steps: list[Step] = field(default_factory=list)
    undone: list[Step] = field(default_factory=list)
    """Redo takes the last of these steps."""
    rounds: list[AppliedRound] = field(default_factory=list)
    table: dict[str, int | str] = field(default_factory=dict)
    """These edits to discovery.csv, by row id, have become steps already."""
    kept: BucketsWithRows | None = None
    """The steps start from these groups that the last Apply left for later, and its removals."""
    replaced: list[str] = field(default_factory=list)
    """These are the ids of the changes that reviews of earlier discoveries made."""

    @property
    def has_work(self) -> bool:
        """Returns whether the draft holds a decision that discovery.csv does not."""
        has_own_step = not all(step.from_table for step in self.steps)
        return has_own_step or any(step.from_table for step in self.undone)

    def save(self, folder: Path) -> None:
        """Writes the draft into a learner's folder, whose lock the caller holds."""
        values = vars(self) | {"format": FORMATS["review"]}
        # This is the checksum that `check_seal` expects. The file itself keeps the groups' order.
        values["checksum"] = hash_bytes(_encode(values, sort_keys=True).encode())
        content = _encode(values, sort_keys=False).encode()
        write_atomically(folder / DRAFT_FILE, content, like=folder / "learner.json")

    def restore_undone_rounds(self, timeline: Timeline) -> bool:
        """Turns back into steps the rounds whose changes were undone, or never saved.

        Returns:
            True if there was such a round.
        """
        n_rounds = len(self.rounds)
        while self.rounds and not timeline.has(self.rounds[-1].change):
            last = self.rounds.pop()
            self.steps = [*last.steps, *self.steps]
            self.table = last.table | self.table
            self.kept = last.kept
        return len(self.rounds) < n_rounds

    def start_next(self, token: str) -> "Draft":
        """Returns an empty draft for another discovery, with this one's rounds as replaced."""
        changes = [applied.change for applied in self.rounds]
        return Draft(token, replaced=[*self.replaced, *changes])


def _encode(values: dict[str, Any], *, sort_keys: bool) -> str:
    """Returns the fields of a draft or a round as `json.dumps` would, but encodes a step only once.

    The draft is saved after every step, and one step can list tens of thousands of rows.
    """
    members = []
    for key in sorted(values) if sort_keys else values:
        if key in ("steps", "undone"):
            text = f"[{', '.join(step.json_text for step in values[key])}]"
        elif key == "rounds":
            rounds = (_encode(vars(applied), sort_keys=sort_keys) for applied in values[key])
            text = f"[{', '.join(rounds)}]"
        else:
            text = json.dumps(values[key], default=vars, sort_keys=sort_keys)
        members.append(f'"{key}": {text}')
    return "{" + ", ".join(members) + "}"


def read_draft(folder: Path) -> Draft | None:
    """Returns the draft as it was saved, which may be behind the learner or of an old discovery."""
    if not (path := folder / DRAFT_FILE).exists():
        return None
    try:
        values = read_json(path, FORMATS["review"])
        verify_checksum(values, path)
    except ValueError as error:
        raise ValueError(f"{error}; delete it to begin the review anew") from None
    with report_as_damaged(path):
        values = upgrade_draft(values, folder)
        return Draft(
            token=values["token"],
            steps=_parse_steps(values["steps"]),
            undone=_parse_steps(values["undone"]),
            rounds=[*map(_parse_round, values["rounds"])],
            table=values["table"],
            kept=_parse_buckets(values["kept"]),
            replaced=values["replaced"],
        )


def _parse_steps(values: list[dict[str, Any]]) -> list[Step]:
    return [Step(**step) for step in values]


def _parse_round(values: dict[str, Any]) -> AppliedRound:
    return AppliedRound(
        steps=_parse_steps(values["steps"]),
        change=values["change"],
        table=values["table"],
        kept=_parse_buckets(values["kept"]),
    )


def _parse_buckets(values: dict[str, Any] | None) -> BucketsWithRows | None:
    if values is None:
        return None
    return {key: (Bucket(**fields), rows) for key, (fields, rows) in values.items()}


def _read_up_to_date(folder: Path, token: str | None = None) -> Draft | None:
    """Returns the draft with its undone rounds restored, unless it has another `token`."""
    if (draft := read_draft(folder)) is None or token not in (None, draft.token):
        return None
    draft.restore_undone_rounds(storage.read_timeline(folder))
    return draft


def read_kept_buckets(folder: Path, found: Discovery) -> BucketsWithRows | None:
    """Returns what the last Apply of this discovery left for later or removed, if there was one."""
    draft = _read_up_to_date(folder, found.token)
    return draft.kept if draft else None


def has_edits(folder: Path) -> bool:
    """Returns whether the review page has work on the last discovery that is not applied."""
    draft, files = _read_up_to_date(folder), DiscoveryFiles(folder)
    if draft is None or not draft.has_work or not files.exists():
        return False
    return files.load().token == draft.token


def check_no_edits(folder: Path) -> None:
    """Raises `FileExistsError` if the review page has work that is not applied."""
    if has_edits(folder):
        raise FileExistsError(
            f"the review page has work on the last discovery that was never applied; finish it "
            f"with ucl-fast review, or pass {DISCARD_OPTION}"
        )


def check_can_be_restored(folder: Path, change: Change) -> None:
    """Raises `FileExistsError` if the change is a review whose steps cannot return to the page."""
    if (draft := read_draft(folder)) and change.id in draft.replaced:
        raise FileExistsError(
            f"the last change, {change.what!r}, is a review that a later discovery has "
            f"replaced, so its names and corrections would be lost; pass {DISCARD_OPTION}"
        )


def discard_steps(folder: Path) -> None:
    """Discards the work that was never applied, and keeps the applied rounds."""
    with lock_folder(folder):
        if draft := _read_up_to_date(folder):
            replace(draft, steps=[], undone=[], table={}).save(folder)


def discard(folder: Path) -> None:
    """Ends the review because another discovery takes its place.

    The file stays only to list the reviews that the learner can still undo.
    """
    with lock_folder(folder):
        try:
            draft = _read_up_to_date(folder)
        except ValueError:  # a damaged draft is discarded too
            draft = None
        reviews = draft.start_next("").replaced if draft else []
        undoable = {change.id for change in storage.read_timeline(folder).changes}
        if replaced := [change for change in reviews if change in undoable]:
            Draft("", replaced=replaced).save(folder)
        else:
            (folder / DRAFT_FILE).unlink(missing_ok=True)
