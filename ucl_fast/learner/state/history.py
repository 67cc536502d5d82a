"""The history records what `undo` needs to take each change back."""

import datetime
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.learner.persistence.versions import (
    Version,
    capture_version,
    copy_encoder,
    make_blank_version,
)
from ucl_fast.learner.state.state import State
from ucl_fast.store.parts import Part

_REMOVED = "removed"


@dataclass(frozen=True)
class Change:
    """This records one call that changed a learner, and that `Learner.undo` can take back."""

    what: str
    """This describes the call in a few words, such as "merge 3 into 1"."""
    time: str
    """The call ended at this time in UTC, written as 2026-01-31T09:30:00+00:00."""
    id: str = ""
    """The id is unique. It joins the change's number, counted from 1, and some random digits."""


@dataclass(frozen=True)
class Timeline:
    """A timeline lists a learner's changes, so that a file can check the one that it refers to."""

    changes: Sequence[Change]
    """These changes can still be undone. The latest is last."""
    count: int
    """This counts all changes that were not undone, including those too old to undo."""

    @property
    def latest_id(self) -> str:
        """Returns the id of the latest change, or only its number if the history is empty."""
        return self.changes[-1].id if self.changes else f"{self.count}-"

    def has(self, change_id: str) -> bool:
        """Returns whether this change is still in effect: it was saved, and was not undone."""
        is_too_old = int(change_id.partition("-")[0]) <= self.count - len(self.changes)
        return is_too_old or any(change.id == change_id for change in self.changes)

    def id_of(self, what: str, time: str) -> str:
        """Returns the id of a change that a file of format 1 gives by its text and its time.

        If no listed change matches, the id is one that `has` accepts only for a change too old to
        be listed.
        """
        for change in reversed(self.changes):
            if (change.what, change.time) == (what, time):
                return change.id
        is_too_old = not self.changes or time < self.changes[0].time
        return "0-" if is_too_old else f"{self.count + 1}-"


def new_change(what: str, number: int) -> Change:
    """Returns a change with the current time and a new id."""
    time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Change(what, time, f"{number}-{secrets.token_hex(4)}")


@dataclass(frozen=True)
class HistoryEntry:
    """A history entry holds one change, and the learner as it was before that change."""

    change: Change
    version: Version
    remembered: tuple[str, ...]
    """This was the value of `Snapshot.remembered` before the change."""

    @property
    def removed(self) -> np.ndarray:
        """Returns the ids of the rows that the user removed in this change."""
        part = self.version.parts.get(_REMOVED)
        return part.tensors["keys"].numpy() if part else np.empty(0, np.int64)

    def with_removed(self, keys: np.ndarray) -> "HistoryEntry":
        """Returns a copy of the entry that lists these row ids as removed."""
        parts = {_REMOVED: Part({"keys": torch.from_numpy(keys)})} if len(keys) else {}
        return replace(self, version=replace(self.version, parts=self.version.parts | parts))


def make_history_entry(
    change: Change,
    before: State | None,
    after: State,
    *,
    method: Mapping[str, Tensor],
    remembered: tuple[str, ...],
    removed: Sequence[np.ndarray],
) -> HistoryEntry:
    """Returns the history entry that takes the learner from `after` back to `before`.

    The entry holds the backbone's weights only if the change trained them.

    Args:
        method: The method's state before the change.
        remembered: `Snapshot.remembered` before the change.
        removed: The ids of the rows that the user removed in the change.
    """
    if before is None or before.is_blank:
        version = make_blank_version(after, method)
    else:
        version = capture_version(before, method, is_past=True)
        if after.model.encoder is not before.model.encoder:
            version = replace(version, parts=version.parts | {"encoder": copy_encoder(before)})
    keys = np.concatenate([np.empty(0, np.int64), *removed])
    return HistoryEntry(change, version, remembered).with_removed(keys)
