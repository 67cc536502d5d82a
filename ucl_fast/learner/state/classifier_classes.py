"""The classes of a learner around a user's classifier, and which of the two answers for a row."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import InitVar, dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.models.network import Outputs


@dataclass(frozen=True)
class Classified(Outputs):
    """With what the user's classifier made of the same rows."""

    own: Tensor
    """Its logits, on the CPU."""


@dataclass(frozen=True)
class CatalogueAround(Catalogue):
    """The classifier's classes have the first ids, and exist with no row and no logit of ours.

    Each has a name. One that was merged away has the name of the class that it answers with, later
    in `names`, so a saved catalogue needs no further field.
    """

    n_own: InitVar[int] = 0  # no field, since the settings hold it; `replace` passes it on

    def __post_init__(self, n_own: int) -> None:
        object.__setattr__(self, "n_own", n_own)

    @staticmethod
    def of(plain: Catalogue, class_names: Sequence[str]) -> "CatalogueAround":
        if plain.next_id == 0:
            plain = replace(plain, names=tuple(enumerate(class_names)), next_id=len(class_names))
        values = {field.name: getattr(plain, field.name) for field in fields(plain)}
        return CatalogueAround(**values, n_own=len(class_names))

    @property
    def own(self) -> range:
        return range(vars(self)["n_own"])

    @functools.cached_property
    def routes(self) -> tuple[int, ...]:
        """The id that each of the classifier's logits answers with."""
        names, ids = dict(self.names), self.ids_by_name
        return tuple(ids[names[number]] for number in self.own)

    @property
    def taken(self) -> set[int]:
        return {*super().taken, *self.own, *self.routes}

    @property
    def ids_by_name(self) -> dict[str, int]:
        ids: dict[str, int] = {}
        for number, name in self.names:
            ids.setdefault(name, number)
        return ids

    def extended(
        self, ids: list[int], names: dict[int, str], discovered: Collection[int]
    ) -> Catalogue:
        if not self.learned and not {*ids} & {*self.own}:
            raise ValueError(
                "no row is of one of the classifier's classes, and the learner needs some to see "
                "what is known; call learn(images), or give labels that are in class_names"
            )
        grown = replace(self, **vars(super().extended(ids, names, discovered)))
        answers = self.answers_of(np.array(ids, np.int64)).tolist()
        return replace(grown, answers=(*self.answers, *answers))

    def only(self, kept: np.ndarray) -> Catalogue:
        left = super().only(kept)
        named = {*left.answers, *self.own, *self.routes}
        return replace(left, names=tuple(pair for pair in self.names if pair[0] in named))

    def answers_of(self, ids: np.ndarray) -> np.ndarray:
        routed = np.array(self.routes).take(ids, mode="clip")
        return np.where((ids >= 0) & (ids < len(self.own)), routed, super().answers_of(ids))

    def find(self, label: object) -> int:
        return Catalogue(answers=(*self.answers, *self.routes), names=self._first_names).find(label)

    def renamed(self, number: int, name: str) -> Catalogue:
        renamed = Catalogue(names=self._first_names).renamed(number, name)
        old = dict(self.names).get(number)
        merged = [(own, name if text == old else text) for own, text in self._later_names]
        return replace(self, names=(*renamed.names, *merged))

    def merged(self, kept: int, others: set[int]) -> Catalogue:
        plain = Catalogue(answers=self.answers, names=self._first_names).merged(kept, others)
        names, routes = dict(plain.names), [kept if to in others else to for to in self.routes]
        merged = [(own, names[to]) for own, to in enumerate(routes) if own != to]
        return replace(self, answers=plain.answers, names=(*plain.names, *merged))

    @property
    def _first_names(self) -> tuple[tuple[int, str], ...]:
        return tuple((number, name) for name, number in self.ids_by_name.items())

    @property
    def _later_names(self) -> list[tuple[int, str]]:
        ids = self.ids_by_name
        return [(number, name) for number, name in self.names if ids[name] != number]

    def own_ids(self, outputs: Classified) -> Tensor:
        return torch.tensor(self.routes)[outputs.own.argmax(1)].to(outputs.logits.device)

    def is_later(self, outputs: Classified, least: float) -> Tensor:
        """Whether a later class takes each row from the classifier: if it is the nearest of all.

        Where the classifier answers with a class that has no row, and so cannot be nearer, the
        later class's logit must also reach `least`.
        """
        best, winners = outputs.logits.max(1)
        is_nearest = winners.new_tensor(self.learned)[winners] >= len(self.own)
        has_rows = torch.tensor(np.isin(self.routes, self.answers).tolist())[outputs.own.argmax(1)]
        return is_nearest & (has_rows.to(best.device) | (best >= least))

    def runners_up(self, outputs: Classified, ids: Tensor) -> Tensor:
        """The classifier's best class but for the row's own, or -1."""
        routes = torch.tensor(self.routes)
        lowest = torch.finfo(outputs.own.dtype).min
        others = outputs.own.clamp_min(lowest).masked_fill(routes == ids.cpu()[:, None], -torch.inf)
        seconds = routes[others.argmax(1)].to(ids.device)
        return seconds.masked_fill(seconds == ids, -1)


def check_droppable(catalogue: Catalogue, labels: Sequence[int | str]) -> None:
    if isinstance(catalogue, CatalogueAround):
        for label in labels:
            if catalogue.find(label) in catalogue.routes:
                raise ValueError(
                    f"the class {label!r} cannot be dropped, since your classifier answers with "
                    "it; merge it into another, or forget its rows with remove"
                )
