"""All that a learner has learned. A change makes a new state, so a failure leaves the old one."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ucl_fast.data.framing import Framing
from ucl_fast.data.source import Source
from ucl_fast.learning.files import digest, pack
from ucl_fast.learning.memory import ExemplarMemory
from ucl_fast.learning.network import INFERENCE_BATCH, Encoder, Network, Outputs
from ucl_fast.learning.novelty import Knowledge
from ucl_fast.learning.ranks import ALONE, Ranks

Progress = Callable[[int, int], None]  # how many are done, and how many there are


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

    def extended(self, ids: list[int], names: dict[int, str], discovered: bool) -> "Catalogue":
        return Catalogue(
            (*self.learned, *ids),
            (*self.answers, *ids),
            (*self.names, *names.items()),
            (*self.discovered, *ids * discovered),
            max(self.next_id, max(ids) + 1),
            self.n_tasks + 1,
        )

    def find(self, label: object) -> int:
        """The id of a class that is given by its id or its name."""
        names = {name: number for number, name in self.names}
        found = names.get(label) if isinstance(label, str) else label
        if found is None or isinstance(found, bool) or found not in self.answers:
            raise ValueError(f"there is no class {label!r}; the ids are {sorted({*self.answers})}")
        return self.answers[self.answers.index(found)]

    def renamed(self, number: int, name: str) -> "Catalogue":
        if not isinstance(name, str):
            raise TypeError(f"name is {name!r}; expected text")
        if not name.strip():
            raise ValueError("name is empty; expected some text")
        if others := [other for other, taken in self.names if taken == name and other != number]:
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


@dataclass(frozen=True)
class State:
    """Rows are images (n, c, h, w), or features (n, d) where the backbone never changes."""

    model: Network
    framing: Framing | None
    catalogue: Catalogue
    memory: ExemplarMemory
    held_out: Tensor
    """Rows that nothing was trained or fitted on, for the threshold."""
    held_out_ids: Tensor
    knowledge: Knowledge

    def ids_of(self, outputs: Outputs) -> Tensor:
        winners = outputs.logits.argmax(1)
        return winners.new_tensor(self.catalogue.answers)[winners]

    def check_width(self, rows: Tensor) -> None:
        width = self.knowledge.reference.features.shape[1]
        if rows.ndim == 2 and rows.shape[1] != width:
            raise ValueError(f"the embeddings have {rows.shape[1]} values; expected {width}")

    def fingerprint(self) -> str:
        """Changes with every class that is learned or dropped."""
        ids = torch.tensor([*self.catalogue.learned, self.catalogue.next_id])
        return digest(pack({"weight": self.model.head.weight, "ids": ids}))

    @torch.inference_mode(False)
    def without(self, dropped: set[int]) -> "State":
        old = self.catalogue
        kept = self.held_out_ids.new_tensor(
            [answer not in dropped for answer in old.answers]
        ).bool()
        if not kept.any():
            raise ValueError("that would drop every class; make a new learner")
        learned = [number for number, keep in zip(old.learned, kept, strict=True) if keep]
        catalogue = replace(
            old,
            learned=tuple(learned),
            answers=tuple(answer for answer in old.answers if answer not in dropped),
            names=tuple(pair for pair in old.names if pair[0] not in dropped),
            discovered=tuple(number for number in old.discovered if number in learned),
        )
        model = Network(self.model.encoder, copy.deepcopy(self.model.head))
        model.head.keep(kept)
        memory = self.memory.holding(self.memory.images, self.memory.labels, learned)
        rows, targets = self.knowledge.reference.features, self.knowledge.reference_labels
        rows, targets = rows[kept[targets]], (kept.cumsum(0) - 1)[targets[kept[targets]]]
        held = kept[old.indices(self.held_out_ids)]
        return State(
            model, self.framing, catalogue, memory, self.held_out[held], self.held_out_ids[held],
            knowledge_of(model, rows, targets),
        )  # fmt: skip


def knowledge_of(model: Network, features: Tensor, targets: Tensor) -> Knowledge:
    head = model.head
    return Knowledge(model.outputs(features), targets, head.weight_norms(), head.task_sizes)


def read_rows(
    source: Source,
    framing: Framing | None,
    frozen: Encoder | None,
    progress: Progress | None = None,
    ranks: Ranks = ALONE,
) -> Iterator[Tensor]:
    """The input a part at a time: as images, or as the features of a `frozen` encoder."""
    pixels = 1 if framing is None else framing.height * framing.width
    size, done = 4096 if pixels <= 64 * 64 else 32, 0
    if ranks.size > 1:
        size = max(size, INFERENCE_BATCH * ranks.size)
    for batch in source.batches(framing, size):
        yield batch if frozen is None else frozen.extract(batch, ranks)
        done += len(batch)
        if progress and done:
            progress(done, len(source))
