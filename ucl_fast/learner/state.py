"""All that a learner has learned. A change makes a new state, so a failure leaves the old one."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ucl_fast.data.framing import Framing
from ucl_fast.data.rows import Progress, Rows
from ucl_fast.data.source import Source
from ucl_fast.learner.catalogue import Catalogue
from ucl_fast.learner.memory import ExemplarMemory
from ucl_fast.learner.novelty import Knowledge
from ucl_fast.models.network import INFERENCE_BATCH, Encoder, Network, Outputs
from ucl_fast.store.files import digest, pack
from ucl_fast.training.ranks import ALONE, Ranks


@dataclass(frozen=True)
class State:
    keeps_features: bool
    """Whether exemplars and held-out rows are features, as where the backbone never changes."""
    model: Network
    framing: Framing | None
    catalogue: Catalogue
    memory: ExemplarMemory
    held_out: Tensor
    """Rows that nothing was trained or fitted on, for the threshold."""
    held_out_ids: Tensor
    knowledge: Knowledge

    def stored(self, values: Tensor) -> Rows:
        """Exemplars or held-out rows."""
        return Rows(values, self.keeps_features)

    def ids_of(self, outputs: Outputs) -> Tensor:
        winners = outputs.logits.argmax(1)
        return winners.new_tensor(self.catalogue.answers)[winners]

    def check_width(self, rows: Rows) -> None:
        width = self.knowledge.features.shape[1]
        if rows.are_features and rows.values.shape[1] != width:
            raise ValueError(f"the embeddings have {rows.values.shape[1]} values; expected {width}")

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
        rows, targets = self.knowledge.features, self.knowledge.labels
        rows, targets = rows[kept[targets]], (kept.cumsum(0) - 1)[targets[kept[targets]]]
        held = kept[old.indices(self.held_out_ids)]
        return State(
            self.keeps_features, model, self.framing, catalogue, memory, self.held_out[held],
            self.held_out_ids[held], knowledge_of(model, rows, targets),
        )  # fmt: skip


def knowledge_of(model: Network, features: Tensor, targets: Tensor) -> Knowledge:
    head = model.head
    return Knowledge(features, targets, head, head.weight_norms(), head.task_sizes)


def read_rows(
    source: Source,
    framing: Framing | None,
    frozen: Encoder | None,
    progress: Progress | None = None,
    ranks: Ranks = ALONE,
) -> Iterator[Rows]:
    """The input a part at a time: as images, or as the features of a `frozen` encoder."""
    pixels = 1 if framing is None else framing.height * framing.width
    size, done = 4096 if pixels <= 64 * 64 else 32, 0
    if ranks.size > 1:
        size = max(size, INFERENCE_BATCH * ranks.size)
    for batch in source.batches(framing, size):
        rows = Rows(batch, are_features=framing is None)
        yield rows if frozen is None else Rows(frozen.features_of(rows, ranks), True)
        done += len(batch)
        if progress and done:
            progress(done, len(source))
