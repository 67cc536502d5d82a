"""Learning one task: from the state so far and the task's rows, to the next state."""

import copy
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ucl_fast.cluster.copies import originals_by_class
from ucl_fast.cluster.whitening import check_width
from ucl_fast.data.framing import Framing
from ucl_fast.data.images import channel_statistics, thumbnails, to_float
from ucl_fast.data.source import Source
from ucl_fast.learning.backbones import first_framing, make_network, with_value_range
from ucl_fast.learning.context import Clock, training_context
from ucl_fast.learning.memory import ExemplarMemory
from ucl_fast.learning.methods import Method
from ucl_fast.learning.network import Network
from ucl_fast.learning.pseudo_labels import cluster
from ucl_fast.learning.ranks import Ranks
from ucl_fast.learning.settings import Settings
from ucl_fast.learning.state import Catalogue, Progress, State, knowledge_of, read_rows
from ucl_fast.learning.training import Keeper, Trainer

_MOST_HELD_OUT = 50  # of a class


@dataclass
class Task:
    """One use: `read` the rows unless they are at hand, then `learn` them."""

    settings: Settings
    before: State | None
    device: torch.device
    ranks: Ranks
    progress: Progress | None
    keeper: Keeper | None = None
    losses: list[float] = field(default_factory=list)
    copies: int = 0

    def __post_init__(self) -> None:
        self.catalogue = self.before.catalogue if self.before else Catalogue()
        self.clock = Clock(self.device)
        sequence = np.random.SeedSequence([self.settings.seed, self.catalogue.n_tasks])
        uses = "global", "weights", "clusters", "head", "batches", "holdout"
        self._seeds = dict(zip(uses, sequence.generate_state(len(uses)).tolist(), strict=True))
        self._features: Tensor | None = None
        self.framing: Framing | None = None
        if self.before:
            model, self.framing = self.before.model, self.before.framing
            frozen = self.settings.keeps_features
            with torch.inference_mode(False):
                encoder = model.encoder if frozen else copy.deepcopy(model.encoder)
                self.student = Network(encoder, copy.deepcopy(model.head))

    def read(self, source: Source) -> Tensor:
        settings = self.settings
        with self.clock("features"), training_context(self._seeds["global"], self.device):
            if self.before is None:
                self._start(source)
            frozen = self.student.encoder if settings.keeps_features else None
            progress = None if isinstance(settings.method, Method) else self.progress
            parts = read_rows(source, self.framing, frozen, progress, self.ranks)
            rows = torch.cat([part.to(self.device) for part in parts])
        if self.before:
            self.before.check_width(rows)
        return rows

    def _start(self, source: Source) -> None:
        settings, seed = self.settings, self._seeds["weights"]
        framing = first_framing(settings, source)
        if settings.backbone is None and not isinstance(settings.method, Method):
            check_width(source.read(slice(1), None).shape[1])
        self.student, framing = make_network(settings, framing, seed, download=True)
        self.framing = framing and with_value_range(framing, settings.value_range, source)
        if settings.backbone is not None and not settings.is_pretrained:
            statistics = channel_statistics(read_rows(source, self.framing, None))
            self.student.encoder.mean, self.student.encoder.std = statistics
        self.student.to(self.device).eval()

    def pseudo_labels(self, rows: Tensor, n_classes: int) -> Tensor:
        with training_context(self._seeds["global"], self.device):
            with self.clock("features"):
                self._features = self.student.encoder.extract(rows, self.ranks)
            with self.clock("clustering"):
                seed = self._seeds["clusters"]
                found = cluster(self.settings.clusterer, self._features, n_classes, seed)
        return self.ranks.agree(found) + self.catalogue.next_id

    def learn(self, rows: Tensor, ids: Tensor, names: dict[int, str], discovered: bool) -> State:
        settings, student = self.settings, self.student
        catalogue = self.catalogue.extended(ids.unique().tolist(), names, discovered)
        with training_context(self._seeds["global"], self.device):
            rows, memory, held_out = self._in_one_type(rows)
            used, held = self._split(rows, ids)
            x, own_ids = rows[used], ids[used]
            all_x, all_ids = x, own_ids
            if len(memory):
                all_x, all_ids = torch.cat([x, memory.images]), torch.cat([own_ids, memory.labels])
            targets = catalogue.indices(all_ids)
            self._grow(x, used, targets[: len(x)] - len(self.catalogue.learned))
            if isinstance(settings.method, Method):
                with self.clock("training"):
                    self._train(settings.method, all_x, targets)
            with self.clock("features"):
                features = student.eval().encoder.extract(all_x, self.ranks)
            if isinstance(settings.method, Method):
                with self.clock("training"):
                    settings.method.conclude(student.head, features, targets)
            with self.clock("herding"):
                memory.add(x, own_ids, features[: len(x)])
                if len(memory):
                    agreed = self.ranks.agree(memory.images)
                    memory = memory.holding(agreed, memory.labels, memory.classes)
            held_ids = self.before.held_out_ids if self.before else ids[:0]
            return State(
                student, self.framing, catalogue, memory, torch.cat([held_out, rows[held]]),
                torch.cat([held_ids, ids[held]]), knowledge_of(student, features, targets),
            )  # fmt: skip

    def _in_one_type(self, rows: Tensor) -> tuple[Tensor, ExemplarMemory, Tensor]:
        """The rows, a copy of the memory and the held-out rows: all uint8, or all float32."""
        memory = self.before.memory if self.before else ExemplarMemory(self.settings.memory)
        held_out = self.before.held_out if self.before else rows[:0]
        if rows.ndim == 2 or rows.dtype == held_out.dtype == torch.uint8:
            return rows, copy.copy(memory), held_out
        if memory.classes:
            memory = memory.holding(to_float(memory.images), memory.labels, memory.classes)
        return to_float(rows), copy.copy(memory), to_float(held_out)

    def _split(self, rows: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Which rows are learned from, and which are held out. Of copies, one is either.

        A method that trains and holds nothing out, as in the paper, takes the rows as they come.
        """
        distinct = torch.ones_like(ids, dtype=torch.bool)
        if self.settings.holdout or not isinstance(self.settings.method, Method):
            seen = rows if rows.ndim == 2 else thumbnails(rows)
            own = self.ranks.agree(originals_by_class(seen.cpu(), ids.cpu()).to(ids.device))
            distinct = own == torch.arange(len(own), device=own.device)
        self.copies = int((~distinct).sum())
        held = torch.zeros_like(distinct)
        held[distinct] = self._hold_out(ids[distinct])
        return distinct & ~held, held

    def _hold_out(self, ids: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(self._seeds["holdout"])
        order = torch.randperm(len(ids), generator=generator).to(ids.device)
        held = torch.zeros_like(ids, dtype=torch.bool)
        for label in ids.unique():
            own = order[ids[order] == label]
            held[own[: min(_MOST_HELD_OUT, int(self.settings.holdout * len(own) + 1e-9))]] = True
        return held

    def _grow(self, x: Tensor, used: Tensor, labels: Tensor) -> None:
        head, encoder = self.student.head, self.student.encoder
        with self.clock("features"):
            if self._features is not None:
                features = self._features[used]
            elif x.ndim == 2 or (self.before and head.starts_from_features):
                features = encoder.extract(x, self.ranks)
            else:  # only the width counts
                features = encoder.extract(x[:1]).expand(len(x), -1)
        head.grow(features, labels, torch.Generator().manual_seed(self._seeds["head"]))

    def _train(self, method: Method, rows: Tensor, targets: Tensor) -> None:
        training, seed = self.settings.training, self._seeds["batches"]
        if rows.ndim == 2 and not 1e-4 < (size := float(rows.abs().max())) < 1e6:
            raise ValueError(
                f"the embeddings' largest value is {size:.0e}, and SGD needs values around 1; "
                "scale them, or use method='prototypes'"
            )
        teacher = self.before.model.as_teacher(training.mixed_precision) if self.before else None
        trainee = method.trainee(self.student, rows, targets, torch.Generator().manual_seed(seed))
        generator = torch.Generator(self.device).manual_seed(seed)
        trainer = Trainer(
            trainee, teacher, method, training, self.settings.augment, generator, self.ranks
        )
        self.losses = trainer.fit(rows, targets, self.progress, self.keeper)
