"""The engine holds a learner's snapshot, and replaces it atomically.

Readers take no lock. Writers hold `Engine.lock`, build the next state from copies, and publish it
with one assignment, so an error or an interrupt changes nothing.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.base import Source
from ucl_fast.data.progress import Progress
from ucl_fast.learner.live_model import LiveModel
from ucl_fast.learner.novelty.detectors import reads_outputs, rebind
from ucl_fast.learner.novelty.scoring import Scorer
from ucl_fast.learner.persistence.versions import restore_version
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.history import Change, make_history_entry, new_change
from ucl_fast.learner.state.refit import compute_quota
from ucl_fast.learner.state.snapshot import Snapshot
from ucl_fast.learner.state.state import State
from ucl_fast.learner.tasks import Task, make_blank_state
from ucl_fast.models.network import Network
from ucl_fast.ops.devices import no_autocast
from ucl_fast.store.store import Stamps
from ucl_fast.training.epochs import OnEpoch
from ucl_fast.training.method_state import MethodState
from ucl_fast.training.ranks import Ranks
from ucl_fast.training.trainer import CheckpointSink

_MAX_CACHED_SCORERS = 4
_MAX_REMEMBERED_BATCHES = 16


class Outcome(NamedTuple):
    """An edit returns this to the engine: the next state, and what the history should record."""

    state: State
    what: str | None
    """This describes the change in the history. With None, the change cannot be undone."""
    task: Task | None = None
    """This is the task that was learned, if the caller reports on it."""
    removed: tuple[np.ndarray, ...] = ()
    """These are the ids of the rows that the user asked to remove."""
    remembered: tuple[str, ...] = ()
    """These are the tokens of the discoveries whose batches the change pools or learns."""


class _Draft(NamedTuple):
    """This holds the changes of an open `one_change` block. Only its own thread sees them."""

    thread: int
    snapshot: Snapshot
    removed: tuple[np.ndarray, ...] = ()


@dataclass
class FolderRecord:
    """This records what a learner last read from one folder, or wrote to it."""

    checksums: tuple[str, ...]
    """This has the checksum of learner.json, or two after a failed write that may have landed."""
    stamps: Stamps
    n_erased: int = 0
    """This many entries of `Snapshot.erased` have been erased from the folder."""


class Engine:
    """The engine applies changes to a learner one at a time, and keeps their history."""

    def __init__(self, settings: Settings, device: torch.device, ranks: Ranks) -> None:
        self.settings, self.device, self.ranks = settings, device, ranks
        self.method_state = MethodState(settings.method, device)
        self.folder_records: dict[Path, FolderRecord] = {}
        self.lock = threading.RLock()
        """A thread holds this lock while it changes or saves the learner."""
        self._published = Snapshot()
        self._draft: _Draft | None = None
        self._live: LiveModel | None = None
        # While a change runs, this holds the method's state from before it. Otherwise it is None.
        self._method_before: Mapping[str, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        copied = {"_published": self.snapshot, "folder_records": dict(self.folder_records)}
        return vars(self) | copied | dict.fromkeys(("lock", "_draft", "_method_before"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    @property
    def snapshot(self) -> Snapshot:
        """Returns this thread's view: its open `one_change` block, or else what is published."""
        draft = self._draft
        is_this_thread = draft is not None and draft.thread == threading.get_ident()
        return draft.snapshot if draft and is_this_thread else self._published

    @property
    def state_or_none(self) -> State | None:
        """Returns the state, or None if the learner has not seen any input yet."""
        return self.snapshot.state_or_none

    @property
    def started_state(self) -> State:
        """Returns the state, which may have no class yet. Raises a ValueError if there is none."""
        return self.snapshot.started_state

    @property
    def state(self) -> State:
        """Returns the state. Raises a ValueError unless it has at least one class."""
        return self.snapshot.state

    @property
    def catalogue(self) -> Catalogue:
        """Returns the classes. A new learner has those of its classifier, or none."""
        state = self.state_or_none
        return (
            self.settings.add_classifier_classes(Catalogue()) if state is None else state.catalogue
        )

    @property
    def live_model(self) -> Network:
        """Returns the network that users hold, which always shows the latest weights."""
        if self._live is None:
            with self.lock:
                self._live = self._live or LiveModel(self.state.model)
        self._live.follow(self.state.model)
        return self._live.network

    def captured_method(self) -> Mapping[str, Tensor]:
        """Returns the method's state that goes with the current state, even during a task."""
        before = self._method_before
        return self.method_state.capture() if before is None else before

    def change(self, work: Callable[[], Outcome]) -> Outcome:
        """Calls `work` under the lock, and makes its outcome the current state.

        If anything raises before that, the method's own state is restored too.
        """
        with self.lock, no_autocast(self.device):
            if self._method_before is not None:
                raise ValueError("the learner is being changed; change it once that call has ended")
            before, method = self.snapshot, self.method_state.capture()
            try:
                self._method_before = method
                outcome = work()
                self._method_before = None
                self._record(before, method, outcome)
            except BaseException:
                self._method_before = None
                self._recover(before, method)
                raise
            return outcome

    @contextlib.contextmanager
    def one_change(self, what: str) -> Iterator[None]:
        """Makes the changes in the block one step of the history. Other threads see all or none."""
        with self.lock:
            outer, before, method = self._draft, self.snapshot, self.method_state.capture()
            try:
                self._draft = _Draft(threading.get_ident(), before)
                yield
                draft, self._draft = self._draft, outer
                if (state := draft.snapshot.state_or_none) is not None:
                    tokens = tuple(
                        token
                        for token in draft.snapshot.remembered
                        if token not in before.remembered
                    )
                    outcome = Outcome(state, what, removed=draft.removed, remembered=tokens)
                    self._record(before, method, outcome)
            except BaseException:
                self._draft = outer
                self._recover(before, method)
                raise

    def _record(self, before: Snapshot, method: Mapping[str, Tensor], outcome: Outcome) -> None:
        """Publishes the outcome with its history entry, or adds it to an open `one_change`."""
        remembered = tuple(dict.fromkeys([*before.remembered, *outcome.remembered]))
        if outcome.state is before.state_or_none and remembered == before.remembered:
            return
        after = replace(
            before, state_or_none=outcome.state, remembered=remembered[-_MAX_REMEMBERED_BATCHES:]
        )
        if draft := self._draft:
            self._draft = _Draft(draft.thread, after, (*draft.removed, *outcome.removed))
            return self._update_live_model()
        if outcome.what is not None and outcome.state is not before.state_or_none:
            after = replace(after, n_changes=before.n_changes + 1)
            entry = make_history_entry(
                new_change(outcome.what, after.n_changes),
                before.state_or_none,
                outcome.state,
                method=method,
                remembered=before.remembered,
                removed=outcome.removed,
            )
            after = after.with_history((*before.history, entry), self.settings.undo_depth)
        self._publish(after)

    def _recover(self, before: Snapshot, method: Mapping[str, Tensor]) -> None:
        """Makes the method and the live model match whichever state an error has left current."""
        if self.snapshot is before:
            self.method_state.restore(method)
        self._update_live_model()

    def _publish(self, snapshot: Snapshot) -> None:
        self._published = snapshot
        self._update_live_model()

    def _update_live_model(self) -> None:
        if self._live and (state := self.state_or_none):
            self._live.follow(state.model)

    def start_from(self, snapshot: Snapshot, method: Mapping[str, Tensor]) -> None:
        """Replaces the snapshot and the method's state with saved ones."""
        with self.lock:
            if method:
                self.method_state.restore(method)
            self._publish(snapshot)

    def undo(self) -> Change:
        """Restores the state from before the latest change, and returns that change."""
        with self._lock_outside_change("undo"), no_autocast(self.device):
            if not (before := self.snapshot).history:
                raise ValueError(
                    "there is no change to undo; the learner keeps its last "
                    f"{self.settings.undo_depth} (undo_depth)"
                )
            entry, method = before.history[-1], self.method_state.capture()
            state = restore_version(
                self.settings, entry.version, self.device, before.started_state.model.encoder
            )
            after = replace(
                before,
                state_or_none=state,
                history=before.history[:-1],
                remembered=entry.remembered,
                n_changes=before.n_changes - 1,
            )
            try:
                self.method_state.restore(entry.version.method)
                self._publish(after)
            except BaseException:
                self._recover(before, method)
                raise
            return entry.change

    def clear_history(self) -> None:
        with self._lock_outside_change("clear_history"):
            self._publish(self.snapshot.with_history(self.snapshot.history, 0))

    def _lock_outside_change(self, call: str) -> Any:
        """Returns the writers' lock. Raises a ValueError if this thread is inside a change."""
        with self.lock:
            if self._draft is not None or self._method_before is not None:
                raise ValueError(f"{call} was called inside a change; call it after that has ended")
        return self.lock

    def scorer(self, detector: Any = None) -> Scorer:
        """Returns a scorer for this detector, or for the learner's own, on the current state.

        The fit is cached until the state, the weights or the detector's public attributes change.
        """
        snapshot = self.snapshot
        state, cache = snapshot.state, snapshot.scorers
        given = self.settings.detector if detector is None else detector
        detector = rebind(given, self._live.network, state.model) if self._live else given
        if not (isinstance(detector, str) or reads_outputs(detector, state.model)):
            return Scorer(state, detector)  # It has a model of its own, which may change.
        attributes = getattr(given, "__dict__", {})
        parts = [given, *(value for name, value in attributes.items() if not name.startswith("_"))]
        versions = sum(parameter._version for parameter in state.model.parameters())
        # A user who holds the model may change its head through `data`, which no version counts.
        checksum = float(state.model.head.weight.data.square().sum()) if self._live else None
        identities = (part if isinstance(part, int | float | str) else id(part) for part in parts)
        key = versions, checksum, *identities
        if (cached := cache.get(key)) is None:
            knowledge = replace(state.knowledge, weight_norms=state.model.head.weight_norms())
            # The cache also holds the parts, so that Python does not reuse their ids.
            cached = cache[key] = Scorer(replace(state, knowledge=knowledge), detector), parts
            for old in list(cache)[:-_MAX_CACHED_SCORERS]:
                cache.pop(old, None)
        return cached[0]

    def check_room(self, n_new: int) -> None:
        """Raises a ValueError if the memory is too small for this many more classes."""
        compute_quota(self.settings, n_new + len(self.catalogue.learned))

    def task(
        self,
        progress: Progress | None,
        source: Source | None = None,
        checkpoints: CheckpointSink | None = None,
        on_epoch: OnEpoch | None = None,
    ) -> Task:
        """Returns a task on the current state. A new learner builds an empty one from `source`."""
        before = self.state_or_none
        if source is not None and (before is None or before.is_blank):
            before = make_blank_state(self.settings, source, self.device)
        return Task(
            settings=self.settings,
            before=before or self.started_state,
            device=self.device,
            ranks=self.ranks,
            progress=progress,
            method_state=self.method_state,
            checkpoints=checkpoints,
            on_epoch=on_epoch,
        )
