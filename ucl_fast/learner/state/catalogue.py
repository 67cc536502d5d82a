"""A learner's classes: their ids, names and merges."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.label_text import tidied
from ucl_fast.learner.state.ledger import Index


@dataclass(frozen=True)
class Catalogue:
    """The classes. Merged ones keep their logits and their exemplars, and answer with one id."""

    learned: tuple[int, ...] = ()
    """The id that each logit was learned with, which its exemplars have."""
    answers: tuple[int, ...] = ()
    """The id that each logit answers with."""
    names: tuple[tuple[int, str], ...] = ()
    discovered: tuple[int, ...] = ()
    next_id: int = 0
    """Above every id that was ever used, so that a dropped class's id is not given out again."""
    n_tasks: int = 0

    @property
    def taken(self) -> set[int]:
        """The ids that mean a class, which those of merged ones still do."""
        return {*self.learned, *self.answers}

    @property
    def ids_by_name(self) -> dict[str, int]:
        return {name: number for number, name in self.names}

    def extended(
        self, ids: list[int], names: dict[int, str], discovered: Collection[int]
    ) -> "Catalogue":
        """After a task, which brought these new classes, or none."""
        return Catalogue(
            (*self.learned, *ids),
            (*self.answers, *ids),
            (*self.names, *names.items()),
            (*self.discovered, *sorted({*ids} & {*discovered})),
            max([self.next_id - 1, *ids]) + 1,
            self.n_tasks + 1,
        )

    def only(self, kept: np.ndarray) -> "Catalogue":
        """With the logits where `kept` is True."""
        learned, answers = (np.array(ids)[kept].tolist() for ids in (self.learned, self.answers))
        return replace(
            self,
            learned=tuple(learned),
            answers=tuple(answers),
            names=tuple(pair for pair in self.names if pair[0] in answers),
            discovered=tuple(number for number in self.discovered if number in learned),
        )

    def answers_of(self, ids: np.ndarray) -> np.ndarray:
        """The id that each answers with. One that no logit was learned with stays as it is."""
        places = Index(np.array(self.learned, np.int64))(ids.clip(0))
        return np.where((ids >= 0) & (places >= 0), np.array([*self.answers, 0])[places], ids)

    def find(self, label: object) -> int:
        """The id of a class that is given by its id or its name."""
        found = self.ids_by_name.get(label) if isinstance(label, str) else label
        if found is None or isinstance(found, bool) or found not in self.answers:
            raise ValueError(f"there is no class {label!r}; the ids are {sorted({*self.answers})}")
        return self.answers[self.answers.index(found)]

    def renamed(self, number: int, name: str) -> "Catalogue":
        if not isinstance(name, str):
            raise TypeError(f"name is {name!r}; expected text")
        if not name.strip():
            raise ValueError("name is empty; expected some text")
        if others := [
            other
            for other, taken in self.names
            if tidied(taken) == tidied(name) and other != number
        ]:
            raise ValueError(f"class {others[0]} is called {name!r}; merge the two if they are one")
        return replace(self, names=tuple((dict(self.names) | {number: name}).items()))

    def merged(self, kept: int, others: set[int]) -> "Catalogue":
        """The class keeps its name, or takes one from the others if it has none."""
        names = dict(self.names)
        for name in [names.pop(other) for other in sorted(others - {kept}) if other in names]:
            names.setdefault(kept, name)
        answers = tuple(kept if answer in others else answer for answer in self.answers)
        return replace(self, answers=answers, names=tuple(names.items()))

    def indices(self, ids: Tensor) -> Tensor:
        """The logit that each id was learned with."""
        known, order = ids.new_tensor(self.learned).sort()
        return order[torch.searchsorted(known, ids)]
