"""A task takes the current state and some new rows, and learns the next state."""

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
from ucl_fast.data.progress import Progress
from ucl_fast.data.rows import Rows
from ucl_fast.learner.backbones import choose_framing, make_network, with_value_range
from ucl_fast.learner.labels.pseudo_labels import cluster
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state import refit
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.ledger import (
    COPY,
    HELD_OUT,
    NO_PLACES,
    USED,
    KeyedRows,
    KeyIndex,
    Ledger,
    concat_rows,
    places_by_label,
)
from ucl_fast.learner.state.state import Reference, State, read_keyed, read_rows
from ucl_fast.learner.training_rows import make_task_rows
from ucl_fast.models.network import Network
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.training.context import Clock, training_context
from ucl_fast.training.epochs import OnEpoch
from ucl_fast.training.method_state import MethodState, WithMethodState
from ucl_fast.training.ranks import Ranks
from ucl_fast.training.revision import Revision
from ucl_fast.training.trainer import CheckpointSink, Trainer

_MAX_HELD_OUT_PER_CLASS = 50


def _make_seeds(settings: Settings, n_tasks: int) -> dict[str, int]:
    """Returns an independent seed for each use of randomness in the task after `n_tasks` others."""
    uses = "global", "weights", "clusters", "head", "batches", "holdout"
    sequence = np.random.SeedSequence([settings.seed, n_tasks])
    return dict(zip(uses, sequence.generate_state(len(uses)).tolist(), strict=True))


def make_blank_state(settings: Settings, source: Source, device: torch.device) -> State:
    """Returns a state with a new network and no classes, set up for inputs like the source's."""
    seeds, framing = _make_seeds(settings, 0), choose_framing(settings, source)
    if settings.backbone is None and not settings.method.trains:
        check_width(source.read(slice(1), None).shape[1])
    with training_context(seeds["global"], device):
        model, framing = make_network(settings, framing, seeds["weights"], download=True)
        framing = framing and with_value_range(framing, settings.value_range, source)
        if settings.backbone is not None and not settings.is_pretrained:
            statistics = channel_statistics(
                rows.values for rows in read_rows(source, framing, None)
            )
            model.encoder.mean, model.encoder.std = statistics
        model.to(device).eval()
    return State.build(
        settings, model, framing, Catalogue(), Ledger(), reference=None, is_whole=True
    )


@dataclass(kw_only=True)
class Task:
    """A task learns one set of rows on top of the state `before`, which it does not change.

    It is used once: call `read` unless the rows are at hand, and then `learn`. Afterwards `ids`,
    `losses`, `copies` and `clock` describe what was learned.
    """

    settings: Settings
    before: State
    device: torch.device
    ranks: Ranks
    progress: Progress | None
    method_state: MethodState
    checkpoints: CheckpointSink | None = None
    on_epoch: OnEpoch | None = None
    losses: list[float] = field(default_factory=list)
    copies: int = 0
    """This counts the rows that were held already, or were near-copies of others."""

    def __post_init__(self) -> None:
        self.catalogue, self.clock = self.before.catalogue, Clock(self.device)
        self.ids = torch.empty(0, dtype=torch.int64)
        self._seeds = _make_seeds(self.settings, self.catalogue.n_tasks)
        self._context = functools.partial(training_context, self._seeds["global"], self.device)
        self._exemplar_fields = self.before.exemplar_fields
        self._clustered_features: Tensor | None = None

    @functools.cached_property
    def student(self) -> Network:
        """Returns the network that this task changes.

        It has a copy of the head, and of the encoder too if that trains and has learned before.
        """
        encoder, head = self.before.model.encoder, self.before.model.head
        with torch.inference_mode(False):
            is_shared = self.settings.keeps_features or self.before.is_blank
            return Network(encoder if is_shared else copy.deepcopy(encoder), copy.deepcopy(head))

    def read(self, source: Source) -> KeyedRows:
        """Reads the source as the ledger stores rows, with progress only if nothing will train."""
        progress = None if self.settings.method.trains else self.progress
        with self.clock("features"), self._context():
            return read_keyed(source, self.before, progress, self.ranks)

    def learn(
        self,
        batch: KeyedRows,
        ids: Tensor | int,
        names: dict[int, str],
        discovered: Collection[int] = (),
        replaced: np.ndarray = NO_PLACES,
        *,
        empties_classes: bool = False,
    ) -> State:
        """Returns the state with the batch learned, and sets `self.ids` to each row's class.

        Args:
            ids: Each row's class, as an id in `Catalogue.learned` or a new one. An integer is the
                number of new classes to find by clustering.
            names: The names of new classes.
            discovered: Those of the `ids` that the learner chose itself.
            replaced: The places of the ledger's rows that the batch replaces.
            empties_classes: Whether those are all the rows of a class. The caller must then remove
                that class from the state.
        """
        method, student = self.settings.method, self.student
        has_labels = not isinstance(ids, int)
        rows, ledger = batch.rows.to(self.device), self.before.ledger.without(replaced)
        gained = NO_PLACES
        if self.settings.has_prototypes(student.head):
            ledger, gained = refit.use_held_out_rows(ledger)
        self.method_state.check()
        if isinstance(ids, int) and (method.uses_labels or not method.trains):
            with self._context():
                ids = self._cluster(batch, rows, ids)
        with self._context():
            if isinstance(ids, int):
                # This method trains before it clusters, so its rows get stand-in classes here.
                roles = self._assign_roles(batch.rows, np.arange(len(rows)) % ids, Ledger())
            else:
                roles = self._assign_roles(batch.rows, ids.numpy(force=True), ledger)
            is_used = roles == USED
            used_mask = torch.from_numpy(is_used).to(self.device)
            new_rows, exemplars = rows[used_mask], ledger.exemplars(self.catalogue.learned)

            # The training set is the new rows, followed by the exemplars.
            train_rows = new_rows
            if method.trains:
                replayed = ledger.values(exemplars).to(self.device)
                train_rows = replace(new_rows, values=concat_rows([new_rows.values, replayed]))
                del replayed
            keys = np.concatenate([batch.keys[is_used], ledger.keys[exemplars]])
            if method.trains and not method.uses_labels:
                no_targets = used_mask.new_full((len(train_rows),), -1, dtype=torch.int64)
                self._train(train_rows, no_targets, keys, len(exemplars), is_revision=False)

            self.ids = self._cluster(batch, rows, ids) if isinstance(ids, int) else ids
            labels = self.ids.numpy(force=True)
            new_classes = np.setdiff1d(labels, self.catalogue.learned).tolist()
            if len(np.setdiff1d(new_classes, labels[is_used])):
                raise ValueError("a cluster holds only held-out images; ask for fewer classes")
            discovered = discovered if has_labels else new_classes
            catalogue = self.catalogue.after_task(new_classes, names, discovered)

            train_labels = np.concatenate([labels[is_used], ledger.labels[exemplars]])
            train_ids = torch.from_numpy(train_labels).to(self.device)
            targets = catalogue.indices(train_ids)
            n_old_logits = len(self.catalogue.learned)
            self._grow_head(new_rows, used_mask, targets[: len(new_rows)] - n_old_logits)
            if method.trains and method.uses_labels:
                self._train(train_rows, targets, keys, len(exemplars), is_revision=not new_classes)

            reference = None
            if method.trains:
                with self.clock("features"):
                    features = student.eval().encoder.features_of(train_rows, self.ranks)
                with self.clock("training"):
                    method.conclude(student.head, features, targets)
                reference = None if rows.are_features else Reference(features, train_ids, keys)
            del new_rows, train_rows  # This frees their memory before herding.

            touched = np.concatenate([labels, ledger.labels[replaced], gained])
            changed = np.intersect1d(touched, self.catalogue.learned)
            with self.clock("herding"):
                ledger = self._store_rows(
                    ledger, batch, roles, changed, reference, len(new_classes)
                )
            is_whole = self._fit_prototypes(catalogue, ledger, changed)
            return State.build(
                self.settings,
                student.eval(),
                self.before.framing,
                catalogue,
                ledger.compacted(),
                reference,
                is_whole,
                self._exemplar_fields,
                fresh=self.before.fresh,
                has_emptied_classes=empties_classes,
            )

    def _fit_prototypes(self, catalogue: Catalogue, ledger: Ledger, changed: np.ndarray) -> bool:
        """Updates a prototype head for the changed classes, and returns `State.is_whole`."""
        if not self.settings.has_prototypes(self.student.head):
            return False
        if not len(changed):
            return self.before.is_whole
        if refit.add_to_head(self.student, catalogue, ledger, self.before.ledger):
            return False
        remaining = np.setdiff1d(changed, refit.find_empty_classes(ledger, changed))
        refit.refit_head(self.student, catalogue, ledger, remaining)
        return True

    def _store_rows(
        self,
        ledger: Ledger,
        batch: KeyedRows,
        roles: np.ndarray,
        changed: np.ndarray,
        reference: Reference | None,
        n_new: int,
    ) -> Ledger:
        """Returns the ledger with the batch added, and with exemplars chosen for its classes.

        Args:
            changed: The known classes that gained or lost rows.
            reference: The features of the training set, if the ledger holds images. The pixels of
                trained rows that are not exemplars are then dropped.
            n_new: How many classes are new.
        """
        labels, n_before = self.ids.numpy(force=True), len(ledger.roles)
        exemplars = ledger.exemplars(self.catalogue.learned)
        quota = refit.compute_quota(self.settings, len(self.catalogue.learned) + n_new)
        ledger = ledger.with_rows(batch, labels, self.before.ledger.next_batch, roles)
        ledger = refit.ensure_used_rows(ledger, changed)
        if reference is None:
            return refit.select_exemplars(
                ledger, self.before.ledger, quota, self.device, self.ranks
            )
        places = np.concatenate([n_before + np.flatnonzero(roles == USED), exemplars])
        in_task = np.isin(ledger.labels[places], labels)
        features = reference.features[torch.from_numpy(in_task).to(self.device)]
        order = refit.rank_by_herding(features, ledger.labels[places[in_task]], quota, self.ranks)
        ledger = refit.trim_exemplars(ledger.with_marks(places[in_task], ranks=order), quota)
        is_spare = (ledger.ranks < 0) & np.isin(ledger.roles, (USED, COPY)) & (ledger.labels >= 0)
        return ledger.without_values(np.flatnonzero(is_spare & ledger.has_values))

    def _cluster(self, batch: KeyedRows, rows: Rows, n_classes: int) -> Tensor:
        """Clusters the rows' features, and returns a new class id for each row."""
        with self.clock("features"):
            self._clustered_features = self.student.encoder.features_of(rows, self.ranks)
        with self.clock("clustering"):
            clusters = cluster(
                self.settings.clusterer,
                self._clustered_features,
                n_classes,
                self._seeds["clusters"],
            )
        # A row has one class, so one that comes twice takes the cluster of its last occurrence.
        last = torch.from_numpy(KeyIndex(batch.keys)(batch.keys)).to(clusters.device)
        return self.ranks.agree(clusters)[last] + self.catalogue.next_id

    def _assign_roles(self, rows: Rows, ids: np.ndarray, ledger: Ledger) -> np.ndarray:
        """Returns each row's role: USED, HELD_OUT, or COPY for a near-copy within its class.

        A method that trains and holds nothing out, as in the paper, is not checked for copies. A
        prototype head holds nothing out, since it is cross-validated.
        """
        roles, earlier = np.full(len(ids), USED), ledger.places(np.unique(ids), USED, HELD_OUT)
        if self.settings.holdout or not self.settings.method.trains:
            roles[self._are_copies(rows, ids, ledger, earlier[ledger.has_values[earlier]])] = COPY
        self.copies += int((roles == COPY).sum())
        if self.settings.has_prototypes(self.student.head):
            return roles
        distinct = np.flatnonzero(roles == USED)
        generator = torch.Generator().manual_seed(self._seeds["holdout"])
        order = distinct[torch.randperm(len(distinct), generator=generator).numpy()]
        classes, firsts = np.unique(np.sort(ids[order]), return_index=True)
        by_class = np.split(order[ids[order].argsort(kind="stable")], firsts[1:])
        for label, members in zip(classes, by_class, strict=False):
            old_roles = ledger.roles[earlier[ledger.labels[earlier] == label]]
            n_wanted = int(self.settings.holdout * (len(old_roles) + len(members)) + 1e-9)
            n_missing = min(_MAX_HELD_OUT_PER_CLASS, n_wanted) - (old_roles == HELD_OUT).sum()
            roles[members[: max(0, n_missing)]] = HELD_OUT
        return roles

    def _are_copies(
        self, rows: Rows, ids: np.ndarray, ledger: Ledger, earlier: np.ndarray
    ) -> np.ndarray:
        """Returns a mask of the rows that nearly copy a row of their class, new or at `earlier`."""

        def comparable(values: Tensor) -> Tensor:
            return values.cpu() if rows.are_features or not len(values) else thumbnails(values)

        new, is_copy = comparable(rows.values), torch.zeros(len(ids), dtype=torch.uint8)
        held = places_by_label(ledger.labels[earlier])
        for label, members in places_by_label(ids).items():
            old = comparable(ledger.values(earlier[held[label]])) if label in held else new[:0]
            is_copy[members] = are_copies(new[members], old).byte()
        return self.ranks.agree(is_copy.to(self.device)).bool().numpy(force=True)

    def _grow_head(self, rows: Rows, used: Tensor, labels: Tensor) -> None:
        """Adds a logit for each new class.

        Args:
            used: The mask by which `rows` were taken from the batch.
            labels: Each row's class, counted from the first new one. Known classes are negative.
        """
        head, encoder = self.student.head, self.student.encoder
        if not (is_new := labels >= 0).any():
            return
        if not is_new.all():
            rows, labels = rows[is_new], labels[is_new]
        is_trained = bool(self.catalogue.learned) or not self.settings.method.uses_labels
        with self.clock("features"):
            if self._clustered_features is not None:
                features = self._clustered_features[used]
            elif rows.are_features or (is_trained and head.starts_from_features):
                features = encoder.features_of(rows, self.ranks)
            else:  # The head reads only the features' width.
                features = encoder.features_of(rows[:1]).expand(len(rows), -1)
        head.grow(features, labels, torch.Generator().manual_seed(self._seeds["head"]))

    def _train(
        self, rows: Rows, targets: Tensor, keys: np.ndarray, n_exemplars: int, *, is_revision: bool
    ) -> None:
        """Trains the student. A revision is a task with no new class, and trains more gently."""
        method, training = self.settings.method, self.settings.training
        if is_revision and isinstance(self.student.head, PrototypeHead):
            return  # Such a head is refitted on its rows, and needs no training.
        if not len(rows):
            return  # The task's own rows are all copies or held out, and there is no exemplar.
        if rows.are_features and not 1e-4 < (size := float(rows.values.abs().max())) < 1e6:
            raise ValueError(
                f"the embeddings' largest value is {size:.0e}, and SGD needs values around 1; "
                "scale them, or use method='prototypes'"
            )
        with self.clock("training"):
            seed, teacher = self._seeds["batches"], None
            if self.catalogue.learned:
                teacher = self.before.model.as_teacher(training.mixed_precision)
            task_rows, self._exemplar_fields = make_task_rows(
                self.before,
                method,
                rows,
                targets,
                keys=keys,
                n_exemplars=n_exemplars,
                ranks=self.ranks,
            )
            is_held_back = method.hold_back(task_rows, torch.Generator().manual_seed(seed))
            if len(keys) == n_exemplars and torch.as_tensor(is_held_back).all():
                return  # The task has no row of its own to train on, and the method replays none.
            trained, held_back = task_rows.split(is_held_back)
            trainee = method.trainee(
                self.student, rows.values, targets, torch.Generator().manual_seed(seed)
            )
            trainer = Trainer(
                trainee,
                teacher,
                Revision(method) if is_revision else method,
                training,
                self.settings.augment,
                torch.Generator(self.device).manual_seed(seed),
                self.ranks,
            )
            checkpoints = self.checkpoints and WithMethodState(self.checkpoints, self.method_state)
            self.losses = trainer.fit(trained, self.progress, checkpoints, self.on_epoch)
            method.second_stage(self.student.eval(), trained, held_back)
            self.student.zero_grad()
