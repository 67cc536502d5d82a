"""A learner's working parts, for the packages that drive one: the protocol and the commands."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ucl_fast.data.rows import Progress, Rows
from ucl_fast.data.source import Source
from ucl_fast.learner.labels import new_ids
from ucl_fast.learner.memory import ExemplarMemory
from ucl_fast.learner.novelty import reads_outputs
from ucl_fast.learner.scoring import Scorer
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state import State
from ucl_fast.learner.tasks import Task
from ucl_fast.ops.inputs import Array, check_count
from ucl_fast.training.ranks import Ranks
from ucl_fast.training.trainer import Keeper

_KEPT_SCORERS = 4


@dataclass
class Engine:
    settings: Settings
    device: torch.device
    ranks: Ranks
    learned: State | None = None
    ancestors: set[str] = field(default_factory=set)
    """The checksums of the saved states that this one came from."""
    _scorers: dict[Hashable, tuple[Scorer, list[Any]]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scorers": {}}

    @property
    def state(self) -> State:
        if self.learned is None:
            raise ValueError("the learner has learned nothing yet; call learn(images, labels)")
        return self.learned

    def become(self, state: State) -> None:
        """Keeps the model object, so that a detector that holds it stays good."""
        if self.learned is not None and state.model is not (model := self.learned.model):
            model.adopt(state.model)
            state = replace(state, model=model)
        self.learned, self._scorers = state, {}

    def scorer(self, detector: Any = None) -> Scorer:
        """Fitted once, for as long as the state, the weights and the detector's attributes last."""
        detector = self.settings.detector if detector is None else detector
        if not (isinstance(detector, str) or reads_outputs(detector, self.state.model)):
            return Scorer(self.state, detector)  # it has a model of its own, which may change
        own = [
            v for name, v in getattr(detector, "__dict__", {}).items() if not name.startswith("_")
        ]
        versions = sum(parameter._version for parameter in self.state.model.parameters())
        key = (
            versions,
            *(v if isinstance(v, int | float | str) else id(v) for v in (detector, *own)),
        )
        if (kept := self._scorers.get(key)) is None:
            kept = Scorer(self.state, detector), own  # held, so that their ids are not used again
            self._scorers = dict([*self._scorers.items(), (key, kept)][-_KEPT_SCORERS:])
        return kept[0]

    def check_room(self, n_new: int) -> None:
        n_classes = n_new + (len(self.learned.catalogue.learned) if self.learned else 0)
        ExemplarMemory(self.settings.capacity(n_classes)).quota(n_classes)

    def learn(
        self,
        source: Source,
        labels: Array | None,
        n_classes: int | None,
        progress: Progress | None,
        keeper: Keeper | None = None,
    ) -> Task:
        if labels is not None and n_classes is not None:
            raise ValueError("expected either labels or n_classes, and not both")
        if len(source) == 0:
            raise ValueError("images is empty; expected at least one image")
        task = Task(self.settings, self.learned, self.device, self.ranks, progress, keeper)
        if n_classes is None:
            ids, names = new_ids(source, labels, task.catalogue)
            self.check_room(len(ids.unique()))
            self.become(task.learn(task.read(source), ids.to(self.device), names, False))
            return task
        if self.learned is None:
            raise ValueError("the first task needs labels: they show what a class is")
        if check_count(n_classes, "n_classes") > len(source):
            raise ValueError(f"n_classes is {n_classes}; expected at most the {len(source)} images")
        self.check_room(n_classes)
        self.become(task.learn(task.read(source), int(n_classes), {}, True))
        return task

    def accept(self, rows: Rows, ids: Tensor, progress: Progress | None) -> Task:
        self.check_room(len(ids.unique()))
        task = Task(self.settings, self.state, self.device, self.ranks, progress)
        self.become(task.learn(rows.to(self.device), ids.to(self.device), {}, True))
        return task
