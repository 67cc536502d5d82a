"""All of a learner at one moment: its state, its history and its fitted detectors."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ucl_fast.learner.novelty.scoring import Scorer
from ucl_fast.learner.state.history import Past, Timeline
from ucl_fast.learner.state.state import State

_NOTHING = "the learner has learned nothing yet; call learn(images, labels), or observe(images)"


@dataclass(frozen=True)
class Snapshot:
    """All of a learner at one moment. A call reads it once, and is then safe from any change."""

    learned: State | None = None
    history: tuple[Past, ...] = ()
    remembered: tuple[str, ...] = ()
    """The tokens of the latest discoveries whose batches were taken in."""
    erased: tuple[np.ndarray, ...] = ()
    """The ids of removed rows, for each removal that can no longer be undone."""
    n_changes: int = 0
    scorers: dict[Hashable, tuple[Scorer, list[Any]]] = field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"scorers": {}}

    @property
    def begun(self) -> State:
        """The state, which may have no class."""
        if self.learned is None:
            raise ValueError(_NOTHING)
        return self.learned

    @property
    def state(self) -> State:
        if not self.begun.catalogue.learned:
            raise ValueError(_NOTHING)
        return self.begun

    @property
    def timeline(self) -> Timeline:
        return Timeline([past.change for past in self.history], self.n_changes)

    def with_history(self, history: tuple[Past, ...], depth: int) -> "Snapshot":
        """Returns the snapshot with the last `depth` of these changes."""
        first = max(0, len(history) - depth)
        erased = (past.removed for past in history[:first] if len(past.removed))
        return replace(self, history=history[first:], erased=(*self.erased, *erased))
