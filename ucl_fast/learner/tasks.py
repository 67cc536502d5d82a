"""Learning one task: from the state so far and the task's rows, to the next state."""

import copy
import functools
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.cluster.copies import are_copies
from ucl_fast.cluster.whitening import check_width
from ucl_fast.data.base import Source
from ucl_fast.data.images.pixels import channel_statistics, thumbnails
from ucl_fast.data.rows import Progress, Rows
from ucl_fast.learner.backbones import first_framing, make_network, with_value_range
from ucl_fast.learner.labels.pseudo_labels import cluster
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state import refit as upkeep
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.ledger import (
    COPY,
    HELD_OUT,
    USED,
    Index,
    Keyed,
    Ledger,
    joined,
    places_by_label,
)
from ucl_fast.learner.state.state import Reference, State, read_keyed, read_rows
from ucl_fast.models.network import Network
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.training.context import Clock, training_context
from ucl_fast.training.method_state import MethodState, WithMethodState
from ucl_fast.training.ranks import Ranks
from ucl_fast.training.revision import Revision
from ucl_fast.training.trainer import CheckpointSink, Trainer

_MOST_HELD_OUT = 50  # of a class
_NONE = np.empty(0, np.int64)


def seeds_of(settings: Settings, n_tasks: int) -> dict[str, int]:
    uses = "global", "weights", "clusters", "head", "batches", "holdout"
    sequence = np.random.SeedSequence([settings.seed, n_tasks])
    return dict(zip(uses, sequence.generate_state(len(uses)).tolist(), strict=True))


def blank_state(settings: Settings, source: Source, device: torch.device) -> State:
    """A network with no classes, for inputs like these."""
    seeds, framing = seeds_of(settings, 0), first_framing(settings, source)
    if settings.backbone is None and not settings.method.trains:
        check_width(source.read(slice(1), None).shape[1])
    with training_context(seeds["global"], device):
        model, framing = make_network(settings, framing, seeds["weights"], download=True)
        framing = framing and with_value_range(framing, settings.value_range, source)
        if settings.backbone is not None and not settings.is_pretrained:
            statistics = channel_statistics(r.values for r in read_rows(source, framing, None))
            model.encoder.mean, model.encoder.std = statistics
        model.to(device).eval()
    return State.of(settings, model, framing, Catalogue(), Ledger(), None, True)


@dataclass
class Task:
    """One use: `read` the rows unless they are at hand, then `learn` them."""

    settings: Settings
    before: State
    device: torch.device
    ranks: Ranks
    progress: Progress | None
    method_state: MethodState
    keeper: CheckpointSink | None = None
    losses: list[float] = field(default_factory=list)
    copies: int = 0

    def __post_init__(self) -> None:
        self.catalogue, self.clock = self.before.catalogue, Clock(self.device)
        self.ids = torch.empty(0, dtype=torch.int64)
        self._seeds = seeds_of(self.settings, self.catalogue.n_tasks)
        self._context = functools.partial(training_context, self._seeds["global"], self.device)
        self._features: Tensor | None = None

    @functools.cached_property
    def student(self) -> Network:
        encoder, head = self.before.model.encoder, self.before.model.head
        with torch.inference_mode(False):
            is_shared = self.settings.keeps_features or self.before.is_blank
            return Network(encoder if is_shared else copy.deepcopy(encoder), copy.deepcopy(head))

    def read(self, source: Source) -> Keyed:
        progress = None if self.settings.method.trains else self.progress
        with self.clock("features"), self._context():
            return read_keyed(source, self.before, progress, self.ranks)

    def learn(
        self,
        seen: Keyed,
        ids: Tensor | int,
        names: dict[int, str],
        discovered: Collection[int] = (),
        leaving: np.ndarray = _NONE,
    ) -> State:
        """It sets `self.ids`.

        Args:
            ids: Each row's class, as its logit was or will be learned; or the number to find.
            leaving: The places of the ledger's rows that these replace.
        """
        method, student, is_told = self.settings.method, self.student, not isinstance(ids, int)
        rows, ledger = seen.rows.to(self.device), self.before.ledger.without(leaving)
        self.method_state.check()
        if isinstance(ids, int) and (method.uses_labels or not method.trains):
            with self._context():
                ids = self._pseudo_labels(seen, rows, ids)
        with self._context():
            parts = np.arange(len(rows)) % ids if isinstance(ids, int) else ids.numpy(force=True)
            roles = self._roles(seen.rows, parts, Ledger() if isinstance(ids, int) else ledger)
            used = torch.from_numpy(roles == USED).to(self.device)
            x, old = rows[used], ledger.exemplars(self.catalogue.learned)
            all_x = x
            if method.trains:
                all_x = replace(x, values=joined([x.values, ledger.values(old).to(self.device)]))
            if method.trains and not method.uses_labels:
                self._train(all_x, used.new_full((len(all_x),), -1, dtype=torch.int64), False)
            self.ids = self._pseudo_labels(seen, rows, ids) if isinstance(ids, int) else ids
            labels = self.ids.numpy(force=True)
            new = np.setdiff1d(labels, self.catalogue.learned).tolist()
            if len(np.setdiff1d(new, labels[roles == USED])):
                raise ValueError("a cluster holds only held-out images; ask for fewer classes")
            catalogue = self.catalogue.extended(new, names, discovered if is_told else new)
            all_ids = torch.from_numpy(np.concatenate([labels[roles == USED], ledger.labels[old]]))
            targets = catalogue.indices(all_ids := all_ids.to(self.device))
            self._grow(x, used, targets[: len(x)] - len(self.catalogue.learned))
            if method.trains and method.uses_labels:
                self._train(all_x, targets, not new)
            changed = np.intersect1d(
                np.concatenate([labels, ledger.labels[leaving]]), self.catalogue.learned
            )
            reference = None
            if method.trains:
                with self.clock("features"):
                    features = student.eval().encoder.features_of(all_x, self.ranks)
                with self.clock("training"):
                    method.conclude(student.head, features, targets)
                keys = np.concatenate([seen.keys[roles == USED], ledger.keys[old]])
                reference = None if rows.are_features else Reference(features, all_ids, keys)
            del x, all_x
            with self.clock("herding"):
                ledger = self._entered(ledger, seen, roles, changed, reference, len(new))
            is_whole = self._fit_prototypes(catalogue, ledger, changed)
            return State.of(
                self.settings, student.eval(), self.before.framing, catalogue, ledger.compacted(),
                reference, is_whole,
            )  # fmt: skip

    def _fit_prototypes(self, catalogue: Catalogue, ledger: Ledger, changed: np.ndarray) -> bool:
        """Brings such a head in line with the changed classes. Returns the state's `is_whole`."""
        if not self.settings.has_prototypes(self.student.head):
            return False
        if not len(changed):
            return self.before.is_whole
        if upkeep.add_to_head(self.student, catalogue, ledger, self.before.ledger):
            return False
        left = np.setdiff1d(changed, upkeep.emptied(ledger, changed))
        upkeep.refit(self.student, catalogue, ledger, left)
        return True

    def _entered(
        self,
        ledger: Ledger,
        seen: Keyed,
        roles: np.ndarray,
        changed: np.ndarray,
        reference: Reference | None,
        n_new: int,
    ) -> Ledger:
        """With the task's rows, and exemplars for the classes that they are of."""
        labels, n_before = self.ids.numpy(force=True), len(ledger.roles)
        old = ledger.exemplars(self.catalogue.learned)
        quota = upkeep.quota_of(self.settings, len(self.catalogue.learned) + n_new)
        ledger = ledger.added(seen, labels, self.before.ledger.next_batch, roles)
        ledger = upkeep.with_a_used_row(ledger, changed)
        if reference is None:
            return upkeep.herded(ledger, self.before.ledger, quota, self.device, self.ranks)
        places = np.concatenate([n_before + np.flatnonzero(roles == USED), old])
        chosen = np.isin(ledger.labels[places], labels)
        features = reference.features[torch.from_numpy(chosen).to(self.device)]
        turns = upkeep.picks(features, ledger.labels[places[chosen]], quota, self.ranks)
        ledger = upkeep.trimmed(ledger.marked(places[chosen], ranks=turns), quota)
        spare = (ledger.ranks < 0) & np.isin(ledger.roles, (USED, COPY)) & (ledger.labels >= 0)
        return ledger.stripped(np.flatnonzero(spare & ledger.has_values))

    def _pseudo_labels(self, seen: Keyed, rows: Rows, n_classes: int) -> Tensor:
        with self.clock("features"):
            self._features = self.student.encoder.features_of(rows, self.ranks)
        with self.clock("clustering"):
            found = cluster(
                self.settings.clusterer, self._features, n_classes, self._seeds["clusters"]
            )
        last = torch.from_numpy(Index(seen.keys)(seen.keys)).to(found.device)  # a row has one class
        return self.ranks.agree(found)[last] + self.catalogue.next_id

    def _roles(self, rows: Rows, ids: np.ndarray, ledger: Ledger) -> np.ndarray:
        """Which rows are learned from, held out, or copies of rows in their class.

        A method that trains and holds nothing out, as in the paper, takes the rows as they come.
        """
        roles, earlier = np.full(len(ids), USED), ledger.places(np.unique(ids), USED, HELD_OUT)
        if self.settings.holdout or not self.settings.method.trains:
            roles[self._are_copies(rows, ids, ledger, earlier[ledger.has_values[earlier]])] = COPY
        self.copies += int((roles == COPY).sum())
        distinct = np.flatnonzero(roles == USED)
        generator = torch.Generator().manual_seed(self._seeds["holdout"])
        order = distinct[torch.randperm(len(distinct), generator=generator).numpy()]
        classes, firsts = np.unique(np.sort(ids[order]), return_index=True)
        by_class = np.split(order[ids[order].argsort(kind="stable")], firsts[1:])
        for label, own_rows in zip(classes, by_class, strict=False):
            had = ledger.roles[earlier[ledger.labels[earlier] == label]]
            due = int(self.settings.holdout * (len(had) + len(own_rows)) + 1e-9)
            roles[own_rows[: max(0, min(_MOST_HELD_OUT, due) - (had == HELD_OUT).sum())]] = HELD_OUT
        return roles

    def _are_copies(
        self, rows: Rows, ids: np.ndarray, ledger: Ledger, earlier: np.ndarray
    ) -> np.ndarray:
        """Compares each row with its class's other rows: the new ones, and those at `earlier`."""

        def compared(values: Tensor) -> Tensor:
            return values.cpu() if rows.are_features or not len(values) else thumbnails(values)

        new, is_copy = compared(rows.values), torch.zeros(len(ids), dtype=torch.uint8)
        held = places_by_label(ledger.labels[earlier])
        for label, own in places_by_label(ids).items():
            old = compared(ledger.values(earlier[held[label]])) if label in held else new[:0]
            is_copy[own] = are_copies(new[own], old).byte()
        return self.ranks.agree(is_copy.to(self.device)).bool().numpy(force=True)

    def _grow(self, x: Rows, used: Tensor, labels: Tensor) -> None:
        """For the rows whose labels are 0 or more; the others are of known classes."""
        head, encoder = self.student.head, self.student.encoder
        if not (is_new := labels >= 0).any():
            return
        if not is_new.all():
            x, labels = x[is_new], labels[is_new]
        is_trained = bool(self.catalogue.learned) or not self.settings.method.uses_labels
        with self.clock("features"):
            if self._features is not None:
                features = self._features[used]
            elif x.are_features or (is_trained and head.starts_from_features):
                features = encoder.features_of(x, self.ranks)
            else:  # only the width counts
                features = encoder.features_of(x[:1]).expand(len(x), -1)
        head.grow(features, labels, torch.Generator().manual_seed(self._seeds["head"]))

    def _train(self, rows: Rows, targets: Tensor, is_revision: bool) -> None:
        method, training = self.settings.method, self.settings.training
        if is_revision and isinstance(self.student.head, PrototypeHead):
            return  # such a head follows its rows with no training
        if rows.are_features and not 1e-4 < (size := float(rows.values.abs().max())) < 1e6:
            raise ValueError(
                f"the embeddings' largest value is {size:.0e}, and SGD needs values around 1; "
                "scale them, or use method='prototypes'"
            )
        with self.clock("training"):
            seed, teacher = self._seeds["batches"], None
            if self.catalogue.learned:
                teacher = self.before.model.as_teacher(training.mixed_precision)
            trainee = method.trainee(
                self.student, rows.values, targets, torch.Generator().manual_seed(seed)
            )
            trainer = Trainer(
                trainee, teacher, Revision(method) if is_revision else method, training,
                self.settings.augment, torch.Generator(self.device).manual_seed(seed), self.ranks,
            )  # fmt: skip
            keeper = self.keeper and WithMethodState(self.keeper, self.method_state)
            self.losses = trainer.fit(rows, targets, self.progress, keeper)
