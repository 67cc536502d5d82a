"""The catalogue lists a learner's classes, with their ids, names and merges."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.label_text import tidy_text
from ucl_fast.learner.state.ledger import KeyIndex


@dataclass(frozen=True)
class Catalogue:
    """A catalogue maps the head's logits to class ids, and class ids to names.

    Merged classes keep their logits and exemplars, and all predict one id. So a logit has two ids:
    the one in `learned`, and the one in `answers`. The fields are saved under their names.
    """

    learned: tuple[int, ...] = ()
    """Each logit was learned with this id, which its rows in the ledger have as their label."""
    answers: tuple[int, ...] = ()
    """Each logit predicts this id. It differs from the learned one only after a merge."""
    names: tuple[tuple[int, str], ...] = ()
    discovered: tuple[int, ...] = ()
    """The learner chose these ids itself, for classes that it found."""
    next_id: int = 0
    """This is above every id that was ever used, so that a dropped class's id is not reused."""
    n_tasks: int = 0

    @property
    def taken(self) -> set[int]:
        """Returns every id that refers to a class, including those of merged classes."""
        return {*self.learned, *self.answers}

    @property
    def ids_by_name(self) -> dict[str, int]:
        return {name: number for number, name in self.names}

    def after_task(
        self, ids: list[int], names: dict[int, str], discovered: Collection[int]
    ) -> "Catalogue":
        """Returns the catalogue after one more task, which added the classes `ids`, if any."""
        return Catalogue(
            learned=(*self.learned, *ids),
            answers=(*self.answers, *ids),
            names=(*self.names, *names.items()),
            discovered=(*self.discovered, *sorted({*ids} & {*discovered})),
            next_id=max([self.next_id - 1, *ids]) + 1,
            n_tasks=self.n_tasks + 1,
        )

    def keep_logits(self, kept: np.ndarray) -> "Catalogue":
        """Returns the catalogue with only the logits where `kept` is True."""
        learned, answers = (np.array(ids)[kept].tolist() for ids in (self.learned, self.answers))
        return replace(
            self,
            learned=tuple(learned),
            answers=tuple(answers),
            names=tuple(pair for pair in self.names if pair[0] in answers),
            discovered=tuple(number for number in self.discovered if number in learned),
        )

    def answers_of(self, ids: np.ndarray) -> np.ndarray:
        """Maps learned ids to the ids that they predict after merges. Other values are kept."""
        places = KeyIndex(np.array(self.learned, np.int64))(ids.clip(0))
        return np.where((ids >= 0) & (places >= 0), np.array([*self.answers, 0])[places], ids)

    def find(self, label: object) -> int:
        """Returns the id of a class that is given by id or name, or raises a ValueError."""
        found = self.ids_by_name.get(label) if isinstance(label, str) else label
        if found is None or isinstance(found, bool) or found not in self.answers:
            raise ValueError(f"there is no class {label!r}; the ids are {sorted({*self.answers})}")
        return self.answers[self.answers.index(found)]

    def renamed(self, number: int, name: str) -> "Catalogue":
        """Returns the catalogue with this name for the class. No other class may have the name."""
        if not isinstance(name, str):
            raise TypeError(f"name is {name!r}; expected text")
        if not name.strip():
            raise ValueError("name is empty; expected some text")
        if others := [
            other
            for other, taken in self.names
            if tidy_text(taken) == tidy_text(name) and other != number
        ]:
            raise ValueError(f"class {others[0]} is called {name!r}; merge the two if they are one")
        return replace(self, names=tuple((dict(self.names) | {number: name}).items()))

    def merged(self, kept: int, others: set[int]) -> "Catalogue":
        """Returns the catalogue in which the `others` predict the id `kept`.

        That class keeps its name. If it has none, it takes the first name among the others.
        """
        names = dict(self.names)
        for name in [names.pop(other) for other in sorted(others - {kept}) if other in names]:
            names.setdefault(kept, name)
        answers = tuple(kept if answer in others else answer for answer in self.answers)
        return replace(self, answers=answers, names=tuple(names.items()))

    def indices(self, ids: Tensor) -> Tensor:
        """Returns the index of the logit that each id was learned with."""
        known, order = ids.new_tensor(self.learned).sort()
        return order[torch.searchsorted(known, ids)]
