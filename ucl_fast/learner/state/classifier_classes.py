"""These types let a learner share its classes and its predictions with a user's classifier.

A *later* class is one that the classifier lacks: it was discovered, split off or learned from
labels.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import InitVar, dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.models.network import Outputs


@dataclass(frozen=True)
class ClassifierOutputs(Outputs):
    """This holds the learner's outputs for some rows, and those of the user's classifier."""

    classifier_logits: Tensor
    """These are the classifier's logits, on the CPU."""


@dataclass(frozen=True)
class ClassifierCatalogue(Catalogue):
    """This catalogue also lists the classes of a user's classifier, which have the first ids.

    They exist even if the learner has no row and no logit for them, and each has a name. A class
    that was merged into another repeats that class's name later in `names`. The merge is so
    recorded with no field that a plain catalogue lacks.
    """

    # The number of the classifier's classes is not a field, since fields are saved and the settings
    # hold it already. `replace` still passes it on.
    n_own: InitVar[int] = 0

    def __post_init__(self, n_own: int) -> None:
        object.__setattr__(self, "n_own", n_own)

    @staticmethod
    def of(plain: Catalogue, class_names: Sequence[str]) -> "ClassifierCatalogue":
        """Returns the catalogue with the classifier's classes. An empty one gets their names."""
        if plain.next_id == 0:
            plain = replace(plain, names=tuple(enumerate(class_names)), next_id=len(class_names))
        values = {field.name: getattr(plain, field.name) for field in fields(plain)}
        return ClassifierCatalogue(**values, n_own=len(class_names))

    @property
    def classifier_ids(self) -> range:
        """Returns the ids of the classifier's classes."""
        return range(vars(self)["n_own"])

    @functools.cached_property
    def routes(self) -> tuple[int, ...]:
        """Returns the class id that each of the classifier's logits predicts, after merges."""
        names, ids = dict(self.names), self.ids_by_name
        return tuple(ids[names[number]] for number in self.classifier_ids)

    @property
    def taken(self) -> set[int]:
        return {*super().taken, *self.classifier_ids, *self.routes}

    @property
    def ids_by_name(self) -> dict[str, int]:
        """Returns the first id that has each name. Later ones were merged into that class."""
        ids: dict[str, int] = {}
        for number, name in self.names:
            ids.setdefault(name, number)
        return ids

    def after_task(
        self, ids: list[int], names: dict[int, str], discovered: Collection[int]
    ) -> Catalogue:
        """Returns the catalogue after one more task. The first needs a class of the classifier."""
        if not self.learned and not {*ids} & {*self.classifier_ids}:
            raise ValueError(
                "no row is of one of the classifier's classes, and the learner needs some to see "
                "what is known; call learn(images), or give labels that are in class_names"
            )
        grown = replace(self, **vars(super().after_task(ids, names, discovered)))
        answers = self.answers_of(np.array(ids, np.int64)).tolist()
        return replace(grown, answers=(*self.answers, *answers))

    def keep_logits(self, kept: np.ndarray) -> Catalogue:
        """Returns the catalogue with only these logits. The classifier's classes keep names."""
        left = super().keep_logits(kept)
        named = {*left.answers, *self.classifier_ids, *self.routes}
        return replace(left, names=tuple(pair for pair in self.names if pair[0] in named))

    def answers_of(self, ids: np.ndarray) -> np.ndarray:
        routed = np.array(self.routes).take(ids, mode="clip")
        return np.where(
            (ids >= 0) & (ids < len(self.classifier_ids)), routed, super().answers_of(ids)
        )

    def find(self, label: object) -> int:
        return Catalogue(answers=(*self.answers, *self.routes), names=self._first_names).find(label)

    def renamed(self, number: int, name: str) -> Catalogue:
        renamed = Catalogue(names=self._first_names).renamed(number, name)
        old = dict(self.names).get(number)
        merged = [(other, name if text == old else text) for other, text in self._later_names]
        return replace(self, names=(*renamed.names, *merged))

    def merged(self, kept: int, others: set[int]) -> Catalogue:
        plain = Catalogue(answers=self.answers, names=self._first_names).merged(kept, others)
        names, routes = dict(plain.names), [kept if to in others else to for to in self.routes]
        merged = [(number, names[to]) for number, to in enumerate(routes) if number != to]
        return replace(self, answers=plain.answers, names=(*plain.names, *merged))

    @property
    def _first_names(self) -> tuple[tuple[int, str], ...]:
        """Returns each name once, with the id of the class that owns it."""
        return tuple((number, name) for name, number in self.ids_by_name.items())

    @property
    def _later_names(self) -> list[tuple[int, str]]:
        """Returns the repeated names, each of which records a merge."""
        ids = self.ids_by_name
        return [(number, name) for number, name in self.names if ids[name] != number]

    def predict_with_classifier(self, outputs: ClassifierOutputs) -> Tensor:
        """Returns the class id that the classifier predicts for each row."""
        return torch.tensor(self.routes)[outputs.classifier_logits.argmax(1)].to(
            outputs.logits.device
        )

    def is_later(self, outputs: ClassifierOutputs, winners: Tensor, least: float) -> Tensor:
        """Returns a mask of the rows that a later class takes from the classifier.

        A later class takes a row if its logit is the row's entry in `winners`. But the classifier
        may predict a class that has no rows, and so cannot win. The best logit must then also reach
        `least`.
        """
        best = outputs.logits.amax(1)
        is_nearest = winners.new_tensor(self.learned)[winners] >= len(self.classifier_ids)
        has_rows = torch.tensor(np.isin(self.routes, self.answers).tolist())[
            outputs.classifier_logits.argmax(1)
        ]
        return is_nearest & (has_rows.to(best.device) | (best >= least))

    def runners_up(self, outputs: ClassifierOutputs, ids: Tensor) -> Tensor:
        """Returns the classifier's best class for each row other than that in `ids`, or -1."""
        routes = torch.tensor(self.routes)
        lowest = torch.finfo(outputs.classifier_logits.dtype).min
        others = outputs.classifier_logits.clamp_min(lowest).masked_fill(
            routes == ids.cpu()[:, None], -torch.inf
        )
        seconds = routes[others.argmax(1)].to(ids.device)
        return seconds.masked_fill(seconds == ids, -1)


def check_droppable(catalogue: Catalogue, labels: Sequence[int | str]) -> None:
    """Raises a ValueError if the user's classifier predicts one of these classes."""
    if isinstance(catalogue, ClassifierCatalogue):
        for label in labels:
            if catalogue.find(label) in catalogue.routes:
                raise ValueError(
                    f"the class {label!r} cannot be dropped, since your classifier answers with "
                    "it; merge it into another, or forget its rows with remove"
                )
