"""Learning one task: from the state so far and the task's rows, to the next state."""

import copy
import functools
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ucl_fast.cluster.copies import originals_by_class
from ucl_fast.cluster.whitening import check_width
from ucl_fast.data.framing import Framing
from ucl_fast.data.images import channel_statistics, thumbnails, to_float
from ucl_fast.data.rows import Progress, Rows
from ucl_fast.data.source import Source
from ucl_fast.learner.backbones import first_framing, make_network, with_value_range
from ucl_fast.learner.catalogue import Catalogue
from ucl_fast.learner.memory import ExemplarMemory
from ucl_fast.learner.pseudo_labels import cluster
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state import State, knowledge_of, read_rows
from ucl_fast.models.network import Network
from ucl_fast.training.context import Clock, training_context
from ucl_fast.training.ranks import Ranks
from ucl_fast.training.trainer import Keeper, Trainer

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

    def read(self, source: Source) -> Rows:
        settings = self.settings
        with self.clock("features"), training_context(self._seeds["global"], self.device):
            if self.before is None:
                self._start(source)
            frozen = self.student.encoder if settings.keeps_features else None
            progress = None if settings.method.trains else self.progress
            parts = read_rows(source, self.framing, frozen, progress, self.ranks)
            values = torch.cat([part.values.to(self.device) for part in parts])
        rows = Rows(values, settings.keeps_features)
        if self.before:
            self.before.check_width(rows)
        return rows

    def _start(self, source: Source) -> None:
        settings, seed = self.settings, self._seeds["weights"]
        framing = first_framing(settings, source)
        if settings.backbone is None and not settings.method.trains:
            check_width(source.read(slice(1), None).shape[1])
        self.student, framing = make_network(settings, framing, seed, download=True)
        self.framing = framing and with_value_range(framing, settings.value_range, source)
        if settings.backbone is not None and not settings.is_pretrained:
            statistics = channel_statistics(r.values for r in read_rows(source, self.framing, None))
            self.student.encoder.mean, self.student.encoder.std = statistics
        self.student.to(self.device).eval()

    def learn(
        self, rows: Rows, ids: Tensor | int, names: dict[int, str], discovered: bool
    ) -> State:
        """`ids` has each row's class, or is the number of classes to find. It sets `self.ids`."""
        method, student = self.settings.method, self.student
        context = functools.partial(training_context, self._seeds["global"], self.device)
        if isinstance(ids, int) and (method.uses_labels or not method.trains):
            with context():
                ids = self._pseudo_labels(rows, ids)
        with context():
            rows, memory, held_out = self._in_one_type(rows)
            parts = (
                torch.arange(len(rows), device=self.device) % ids if isinstance(ids, int) else ids
            )
            used, held = self._split(rows, parts)
            x = rows[used]
            old = [memory.images] if len(memory) else []
            all_x = Rows(torch.cat([x.values, *old]), rows.are_features)
            if method.trains and not method.uses_labels:
                self._train(all_x, parts.new_full((len(all_x),), -1))
            self.ids = self._pseudo_labels(rows, ids) if isinstance(ids, int) else ids
            catalogue = self.catalogue.extended(self.ids.unique().tolist(), names, discovered)
            own_ids = self.ids[used]
            targets = catalogue.indices(torch.cat([own_ids, memory.labels.to(self.device)]))
            if len(own_ids.unique()) < len(self.ids.unique()):
                raise ValueError("a cluster holds only held-out images; ask for fewer classes")
            self._grow(x, used, targets[: len(x)] - len(self.catalogue.learned))
            if method.trains and method.uses_labels:
                self._train(all_x, targets)
            with self.clock("features"):
                features = student.eval().encoder.features_of(all_x, self.ranks)
            if method.trains:
                with self.clock("training"):
                    method.conclude(student.head, features, targets)
            with self.clock("herding"):
                memory.capacity = self.settings.capacity(len(catalogue.learned))
                memory.add(x.values, own_ids, features[: len(x)])
                if len(memory):
                    agreed = self.ranks.agree(memory.images)
                    memory = memory.holding(agreed, memory.labels, memory.classes)
            held_ids = self.before.held_out_ids if self.before else self.ids[:0]
            return State(
                rows.are_features, student, self.framing, catalogue, memory,
                torch.cat([held_out, rows.values[held]]), torch.cat([held_ids, self.ids[held]]),
                knowledge_of(student, features, targets),
            )  # fmt: skip

    def _pseudo_labels(self, rows: Rows, n_classes: int) -> Tensor:
        with self.clock("features"):
            self._features = self.student.encoder.features_of(rows, self.ranks)
        with self.clock("clustering"):
            found = cluster(
                self.settings.clusterer, self._features, n_classes, self._seeds["clusters"]
            )
        return self.ranks.agree(found) + self.catalogue.next_id

    def _in_one_type(self, rows: Rows) -> tuple[Rows, ExemplarMemory, Tensor]:
        """The rows, a copy of the memory and the held-out rows: all uint8, or all float32."""
        memory = self.before.memory if self.before else ExemplarMemory(self.settings.memory)
        held_out = self.before.held_out if self.before else rows.values[:0]
        if rows.are_features or rows.values.dtype == held_out.dtype == torch.uint8:
            return rows, copy.copy(memory), held_out
        if memory.classes:
            memory = memory.holding(to_float(memory.images), memory.labels, memory.classes)
        return Rows(rows.as_inputs(), False), copy.copy(memory), to_float(held_out)

    def _split(self, rows: Rows, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Which rows are learned from, and which are held out. Of copies, one is either.

        A method that trains and holds nothing out, as in the paper, takes the rows as they come.
        """
        distinct = torch.ones_like(ids, dtype=torch.bool)
        if self.settings.holdout or not self.settings.method.trains:
            seen = rows.values if rows.are_features else thumbnails(rows.values)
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
        by_class = order[ids[order].argsort(stable=True)]
        for own in by_class.split(ids.unique(return_counts=True)[1].tolist()):
            held[own[: min(_MOST_HELD_OUT, int(self.settings.holdout * len(own) + 1e-9))]] = True
        return held

    def _grow(self, x: Rows, used: Tensor, labels: Tensor) -> None:
        head, encoder = self.student.head, self.student.encoder
        is_trained = self.before is not None or not self.settings.method.uses_labels
        with self.clock("features"):
            if self._features is not None:
                features = self._features[used]
            elif x.are_features or (is_trained and head.starts_from_features):
                features = encoder.features_of(x, self.ranks)
            else:  # only the width counts
                features = encoder.features_of(x[:1]).expand(len(x), -1)
        head.grow(features, labels, torch.Generator().manual_seed(self._seeds["head"]))

    def _train(self, rows: Rows, targets: Tensor) -> None:
        method, training, seed = (
            self.settings.method,
            self.settings.training,
            self._seeds["batches"],
        )
        if rows.are_features and not 1e-4 < (size := float(rows.values.abs().max())) < 1e6:
            raise ValueError(
                f"the embeddings' largest value is {size:.0e}, and SGD needs values around 1; "
                "scale them, or use method='prototypes'"
            )
        with self.clock("training"):
            teacher = (
                self.before.model.as_teacher(training.mixed_precision) if self.before else None
            )
            trainee = method.trainee(
                self.student, rows.values, targets, torch.Generator().manual_seed(seed)
            )
            generator = torch.Generator(self.device).manual_seed(seed)
            trainer = Trainer(
                trainee, teacher, method, training, self.settings.augment, generator, self.ranks
            )
            self.losses = trainer.fit(rows, targets, self.progress, self.keeper)
