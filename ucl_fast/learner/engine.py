"""Holds a learner's state, and replaces it whole. Readers take no lock, and writers take turns."""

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
from ucl_fast.data.rows import Progress
from ucl_fast.learner.live_model import LiveModel
from ucl_fast.learner.novelty.detectors import reads_outputs
from ucl_fast.learner.novelty.scoring import Scorer
from ucl_fast.learner.persistence.versions import state_of
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.history import Change, new_change, past_of
from ucl_fast.learner.state.refit import quota_of
from ucl_fast.learner.state.snapshot import Snapshot
from ucl_fast.learner.state.state import State
from ucl_fast.learner.tasks import Task, blank_state
from ucl_fast.models.network import Network
from ucl_fast.ops.devices import no_autocast
from ucl_fast.store.parts import Stamps
from ucl_fast.training.method_state import MethodState
from ucl_fast.training.ranks import Ranks
from ucl_fast.training.trainer import CheckpointSink

_KEPT_SCORERS = 4
_KEPT_BATCHES = 16


class Outcome(NamedTuple):
    """The next state, as a call has worked it out."""

    state: State
    what: str | None
    """Its entry in the history, or None for a change that cannot be undone."""
    task: Task | None = None
    removed: tuple[np.ndarray, ...] = ()
    """The ids of the rows that the user asked to forget."""
    remembered: tuple[str, ...] = ()
    """The tokens of the discoveries whose batches it takes in."""


class _Draft(NamedTuple):
    """What the calls in `one_change` have done so far. Only their thread sees it."""

    thread: int
    snapshot: Snapshot
    removed: tuple[np.ndarray, ...] = ()


@dataclass
class Seen:
    """What a learner last read from a folder, or wrote to it."""

    checksums: tuple[str, ...]
    """That of its learner.json; or two, after a write that failed and may have landed."""
    stamps: Stamps
    n_erased: int = 0
    """How many of the snapshot's `erased` the folder is rid of."""


class Engine:
    """A change works out the next state beside the current one, and one assignment swaps it in."""

    def __init__(self, settings: Settings, device: torch.device, ranks: Ranks) -> None:
        self.settings, self.device, self.ranks = settings, device, ranks
        self.method_state = MethodState(settings.method, device)
        self.seen: dict[Path, Seen] = {}
        self.turn = threading.RLock()
        """Held by the thread that changes or saves the learner."""
        self._published = Snapshot()
        self._draft: _Draft | None = None
        self._live: LiveModel | None = None
        self._method_before: Mapping[str, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        own = {"_published": self.now, "seen": dict(self.seen)}
        return vars(self) | own | dict.fromkeys(("turn", "_draft", "_method_before"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, turn=threading.RLock())

    @property
    def now(self) -> Snapshot:
        draft = self._draft
        is_own = draft is not None and draft.thread == threading.get_ident()
        return draft.snapshot if draft and is_own else self._published

    @property
    def learned(self) -> State | None:
        return self.now.learned

    @property
    def begun(self) -> State:
        return self.now.begun

    @property
    def state(self) -> State:
        return self.now.state

    @property
    def catalogue(self) -> Catalogue:
        state = self.learned
        return self.settings.with_own_classes(Catalogue()) if state is None else state.catalogue

    @property
    def live_model(self) -> Network:
        if self._live is None:
            with self.turn:
                self._live = self._live or LiveModel(self.state.model)
        self._live.follow(self.state.model)
        return self._live.network

    def captured_method(self) -> Mapping[str, Tensor]:
        """Returns the method's state as it belongs to the current state, even during a task."""
        before = self._method_before
        return self.method_state.capture() if before is None else before

    def change(self, work: Callable[[], Outcome]) -> Outcome:
        """Calls `work` in this thread's turn, and makes its outcome the current state."""
        with self.turn, no_autocast(self.device):
            if self._method_before is not None:
                raise ValueError("the learner is being changed; change it once that call has ended")
            before, method = self.now, self.method_state.capture()
            try:
                self._method_before = method
                outcome = work()
                self._method_before = None
                self._record(before, method, outcome)
            except BaseException:
                self._method_before = None
                self._settle(before, method)
                raise
            return outcome

    @contextlib.contextmanager
    def one_change(self, what: str) -> Iterator[None]:
        """Makes the changes inside one step of the history. Other threads see all or none."""
        with self.turn:
            outer, before, method = self._draft, self.now, self.method_state.capture()
            try:
                self._draft = _Draft(threading.get_ident(), before)
                yield
                draft, self._draft = self._draft, outer
                if (state := draft.snapshot.learned) is not None:
                    taken = tuple(
                        t for t in draft.snapshot.remembered if t not in before.remembered
                    )
                    self._record(before, method, Outcome(state, what, None, draft.removed, taken))
            except BaseException:
                self._draft = outer
                self._settle(before, method)
                raise

    def _record(self, before: Snapshot, method: Mapping[str, Tensor], outcome: Outcome) -> None:
        remembered = tuple(dict.fromkeys([*before.remembered, *outcome.remembered]))
        if outcome.state is before.learned and remembered == before.remembered:
            return
        after = replace(before, learned=outcome.state, remembered=remembered[-_KEPT_BATCHES:])
        if draft := self._draft:
            self._draft = _Draft(draft.thread, after, (*draft.removed, *outcome.removed))
            return self._show()
        if outcome.what is not None and outcome.state is not before.learned:
            after = replace(after, n_changes=before.n_changes + 1)
            past = past_of(
                new_change(outcome.what, after.n_changes),
                before.learned,
                outcome.state,
                method=method,
                remembered=before.remembered,
                removed=outcome.removed,
            )
            after = after.with_history((*before.history, past), self.settings.undo_depth)
        self._publish(after)

    def _settle(self, before: Snapshot, method: Mapping[str, Tensor]) -> None:
        """Brings the method and the live model in line with whichever state an error has left."""
        if self.now is before:
            self.method_state.restore(method)
        self._show()

    def _publish(self, snapshot: Snapshot) -> None:
        self._published = snapshot
        self._show()

    def _show(self) -> None:
        if self._live and (state := self.learned):
            self._live.follow(state.model)

    def start_from(self, snapshot: Snapshot, method: Mapping[str, Tensor]) -> None:
        """Replaces everything with what was saved."""
        with self.turn:
            if method:
                self.method_state.restore(method)
            self._publish(snapshot)

    def undo(self) -> Change:
        with self._between_changes("undo"), no_autocast(self.device):
            if not (before := self.now).history:
                raise ValueError(
                    "there is no change to undo; the learner keeps its last "
                    f"{self.settings.undo_depth} (undo_depth)"
                )
            past, method = before.history[-1], self.method_state.capture()
            state = state_of(self.settings, past.version, self.device, before.begun.model.encoder)
            after = replace(
                before,
                learned=state,
                history=before.history[:-1],
                remembered=past.remembered,
                n_changes=before.n_changes - 1,
            )
            try:
                self.method_state.restore(past.version.method)
                self._publish(after)
            except BaseException:
                self._settle(before, method)
                raise
            return past.change

    def clear_history(self) -> None:
        with self._between_changes("clear_history"):
            self._publish(self.now.with_history(self.now.history, 0))

    def _between_changes(self, call: str) -> Any:
        """Returns the writers' lock, for a call that cannot be a part of another change."""
        with self.turn:
            if self._draft is not None or self._method_before is not None:
                raise ValueError(f"{call} was called inside a change; call it after that has ended")
        return self.turn

    def scorer(self, detector: Any = None) -> Scorer:
        """Returns a detector that is fitted on the current state, which is its `state`.

        It is fitted once, for as long as the state, the weights and its attributes last.
        """
        now, given = self.now, self.settings.detector if detector is None else detector
        state, kept = now.state, now.scorers
        detector = self._live.bound(given, state.model) if self._live else given
        if not (isinstance(detector, str) or reads_outputs(detector, state.model)):
            return Scorer(state, detector)  # it has a model of its own, which may change
        own = [v for name, v in getattr(given, "__dict__", {}).items() if not name.startswith("_")]
        versions = sum(parameter._version for parameter in state.model.parameters())
        # A user who holds the model may change its head through `data`, which no version counts.
        edits = float(state.model.head.weight.data.square().sum()) if self._live else None
        settings = (v if isinstance(v, int | float | str) else id(v) for v in (given, *own))
        if (found := kept.get(key := (versions, edits, *settings))) is None:
            knowledge = replace(state.knowledge, weight_norms=state.model.head.weight_norms())
            # The objects are held, so that their ids are not used again.
            found = kept[key] = Scorer(replace(state, knowledge=knowledge), detector), [given, *own]
            for old in list(kept)[:-_KEPT_SCORERS]:
                kept.pop(old, None)
        return found[0]

    def check_room(self, n_new: int) -> None:
        quota_of(self.settings, n_new + len(self.catalogue.learned))

    def task(
        self,
        progress: Progress | None,
        source: Source | None = None,
        keeper: CheckpointSink | None = None,
    ) -> Task:
        """Returns a task on the current state. A new learner builds an empty one from `source`."""
        before = self.learned
        if source is not None and (before is None or before.is_blank):
            before = blank_state(self.settings, source, self.device)
        return Task(
            self.settings,
            before or self.begun,
            self.device,
            self.ranks,
            progress,
            self.method_state,
            keeper,
        )
