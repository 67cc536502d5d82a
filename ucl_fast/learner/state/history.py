"""What `undo` needs to take one change back."""

import datetime
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.learner.persistence.versions import Version, blank_version, encoder_part, version_of
from ucl_fast.learner.state.state import State
from ucl_fast.store.parts import Part

_REMOVED = "removed"


@dataclass(frozen=True)
class Change:
    """One call that changed a learner, and that `Learner.undo` can take back."""

    what: str
    time: str
    """In UTC, as 2026-01-31T09:30:00+00:00."""
    id: str = ""
    """Tells it from every other change: its number, counted from 1, and some random digits."""


@dataclass(frozen=True)
class Timeline:
    """Which changes a learner has had, for the files that refer to one."""

    changes: Sequence[Change]
    """Those that can be undone."""
    count: int
    """How many it has had, without those that were undone."""

    @property
    def latest_id(self) -> str:
        return self.changes[-1].id if self.changes else f"{self.count}-"

    def has(self, change_id: str) -> bool:
        """Returns whether this change stands: it was saved, and has not been undone."""
        is_too_old = int(change_id.partition("-")[0]) <= self.count - len(self.changes)
        return is_too_old or any(change.id == change_id for change in self.changes)

    def id_of(self, what: str, time: str) -> str:
        """Returns the id of a change that a file of format 1 gives by its text and its time."""
        for change in reversed(self.changes):
            if (change.what, change.time) == (what, time):
                return change.id
        is_too_old = not self.changes or time < self.changes[0].time
        return "0-" if is_too_old else f"{self.count + 1}-"


def new_change(what: str, number: int) -> Change:
    time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Change(what, time, f"{number}-{secrets.token_hex(4)}")


@dataclass(frozen=True)
class Past:
    """A change, and the learner as it was before it."""

    change: Change
    version: Version
    remembered: tuple[str, ...]

    @property
    def removed(self) -> np.ndarray:
        """The ids of the rows that the change was asked to forget."""
        part = self.version.parts.get(_REMOVED)
        return part.tensors["keys"].numpy() if part else np.empty(0, np.int64)

    def removing(self, keys: np.ndarray) -> "Past":
        """Returns the entry with these as its `removed`."""
        parts = {_REMOVED: Part({"keys": torch.from_numpy(keys)})} if len(keys) else {}
        return replace(self, version=replace(self.version, parts=self.version.parts | parts))


def past_of(
    change: Change,
    before: State | None,
    after: State,
    *,
    method: Mapping[str, Tensor],
    remembered: tuple[str, ...],
    removed: Sequence[np.ndarray],
) -> Past:
    """Returns the entry of a change. It holds the backbone only if the change trained that."""
    if before is None or before.is_blank:
        version = blank_version(after, method)
    else:
        version = version_of(before, method, is_past=True)
        if after.model.encoder is not before.model.encoder:
            version = replace(version, parts=version.parts | {"encoder": encoder_part(before)})
    keys = np.concatenate([np.empty(0, np.int64), *removed])
    return Past(change, version, remembered).removing(keys)
