"""A snapshot holds all of a learner at one moment: its state, history and fitted detectors."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ucl_fast.learner.novelty.scoring import Scorer
from ucl_fast.learner.state.history import HistoryEntry, Timeline
from ucl_fast.learner.state.state import State

_NOTHING = "the learner has learned nothing yet; call learn(images, labels), or observe(images)"


@dataclass(frozen=True)
class Snapshot:
    """A call reads the engine's snapshot once, and is then safe from concurrent changes."""

    state_or_none: State | None = None
    """This is the state, or None if the learner has not seen any input yet."""
    history: tuple[HistoryEntry, ...] = ()
    remembered: tuple[str, ...] = ()
    """These are the tokens of the latest discoveries whose batches were pooled or learned."""
    erased: tuple[np.ndarray, ...] = ()
    """Each array has the row ids of one removal that can no longer be undone."""
    n_changes: int = 0
    scorers: dict[Hashable, tuple[Scorer, list[Any]]] = field(default_factory=dict, init=False)
    """`Engine.scorer` caches its fitted detectors here."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"scorers": {}}

    @property
    def started_state(self) -> State:
        """Returns the state, which may have no class yet. Raises a ValueError if there is none."""
        if self.state_or_none is None:
            raise ValueError(_NOTHING)
        return self.state_or_none

    @property
    def state(self) -> State:
        """Returns the state. Raises a ValueError unless it has at least one class."""
        if not self.started_state.catalogue.learned:
            raise ValueError(_NOTHING)
        return self.started_state

    @property
    def timeline(self) -> Timeline:
        return Timeline([entry.change for entry in self.history], self.n_changes)

    def with_history(self, history: tuple[HistoryEntry, ...], depth: int) -> "Snapshot":
        """Returns the snapshot with the last `depth` of these entries as its history.

        The rows that the earlier entries removed are added to `erased`.
        """
        first = max(0, len(history) - depth)
        erased = (entry.removed for entry in history[:first] if len(entry.removed))
        return replace(self, history=history[first:], erased=(*self.erased, *erased))
