"""A `State` holds all that a learner has learned.

It is immutable. A change builds a new state, so a failure leaves the old one intact.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.base import Source
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.progress import Progress
from ucl_fast.data.rows import Rows
from ucl_fast.learner.novelty.detectors import Knowledge
from ucl_fast.learner.own_classifier import OwnClassifier
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.classifier_classes import ClassifierCatalogue, ClassifierOutputs
from ucl_fast.learner.state.exemplar_fields import NO_FIELDS, ExemplarFields
from ucl_fast.learner.state.fresh_rows import NO_FRESH_ROWS, FreshRows
from ucl_fast.learner.state.ledger import HELD_OUT, USED, KeyedRows, Ledger, file_array, hash_rows
from ucl_fast.learner.state.memory import ExemplarMemory
from ucl_fast.models.exemplar_rule import ExemplarRule
from ucl_fast.models.network import INFERENCE_BATCH, Encoder, Network, Outputs
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.ops.inputs import row_blocks
from ucl_fast.store.checksums import hash_bytes
from ucl_fast.store.tensors import pack_tensors
from ucl_fast.training.methods.base import Method, Predictor
from ucl_fast.training.ranks import ALONE, Ranks


class Reference(NamedTuple):
    """Detectors are fitted on these rows: those of the latest task, and the exemplars."""

    features: Tensor
    ids: Tensor
    """Each row has the id that its class was learned with."""
    keys: np.ndarray
    """These are the rows' own ids, as in the ledger."""


@dataclass(frozen=True)
class State:
    """A state joins a model, its classes and its rows. `State.build` makes one.

    `memory`, `held_out` and `knowledge` are derived from the ledger. So is `reference`, unless the
    backbone trains, since the ledger then holds images and not features.
    """

    keeps_features: bool
    """The ledger holds features if the backbone never changes, and images otherwise."""
    model: Network
    framing: Framing | None
    """This says how images are decoded and resized. It is None for embeddings."""
    catalogue: Catalogue
    ledger: Ledger
    memory: ExemplarMemory
    held_out: Tensor
    """Nothing was trained or fitted on these rows. There are none if `is_cross_validated`."""
    held_out_ids: Tensor
    has_prototypes: bool
    """Whether the head is nothing but statistics of the rows, and so is cheap to fit again."""
    reference: Reference
    knowledge: Knowledge
    is_whole: bool
    """This is True if refitting on the ledger gives the head's metric bit for bit.

    The history then need not store the metric.
    """
    accepted: str = ""
    """This is the token of the last accepted discovery, until a class gains or loses other rows."""
    classifier: OwnClassifier | None = None
    exemplar_fields: ExemplarFields = NO_FIELDS
    predictor: Predictor | None = None
    """This is the method's own rule for predicting, if it has one."""
    fresh: FreshRows = NO_FRESH_ROWS
    """If there are any, these rows set the novelty threshold."""
    keeps_old_answers: bool = False
    """This is True for a state of format 3 or earlier, until a class gains or loses rows.

    It then predicts by the means alone, sets its threshold on its held-out rows, and makes no
    allowance for small classes.
    """

    @staticmethod
    @torch.inference_mode(False)
    def build(
        settings: Settings,
        model: Network,
        framing: Framing | None,
        catalogue: Catalogue,
        ledger: Ledger,
        reference: Reference | None,
        is_whole: bool,
        exemplar_fields: ExemplarFields = NO_FIELDS,
        *,
        fresh: FreshRows = NO_FRESH_ROWS,
        keeps_old_answers: bool = False,
        has_emptied_classes: bool = False,
    ) -> "State":
        """Returns a state with its derived fields. With no `reference`, the ledger supplies it.

        Args:
            has_emptied_classes: Whether the caller will next remove classes that lost all their
                rows. The state then gets no predictor, which might need a row of each class.
        """
        catalogue = settings.add_classifier_classes(catalogue)
        # Earlier formats did not save whether the range was guessed.
        framing = framing and replace(framing, is_range_guessed=settings.value_range is None)
        device, head, classes = model.encoder.mean.device, model.head, list(catalogue.learned)

        def values_and_ids(places: np.ndarray) -> tuple[Tensor, Tensor]:
            labels = torch.from_numpy(ledger.labels[places])
            return ledger.values(places).to(device), labels.to(device)

        exemplars = ledger.exemplars(classes)
        if reference is None:
            used = ledger.places(classes, USED)
            latest = ledger.batches[used].max(initial=0)
            older = exemplars[ledger.batches[exemplars] != latest]
            places = np.concatenate([used[ledger.batches[used] == latest], older])
            reference = Reference(*values_and_ids(places), ledger.keys[places])
        memory = ExemplarMemory(settings.capacity(len(classes)))
        memory = memory.holding(*values_and_ids(exemplars), classes)
        held_out, held_out_ids = values_and_ids(ledger.places(classes, HELD_OUT))
        knowledge = Knowledge(
            features=reference.features,
            labels=catalogue.indices(reference.ids),
            logits=head,
            weight_norms=head.weight_norms() if classes else torch.empty(0),
            task_sizes=head.task_sizes,
        )
        predictor = None
        has_own_rule = type(settings.method).make_predictor is not Method.make_predictor
        if classes and has_own_rule and not has_emptied_classes:
            if settings.keeps_features:
                features, ids = values_and_ids(exemplars)
            else:
                chosen = torch.from_numpy(np.isin(reference.keys, ledger.keys[exemplars]))
                features, ids = (rows[chosen.to(device)] for rows in reference[:2])
            targets = catalogue.indices(ids)
            predictor = settings.method.make_predictor(features, targets, len(classes))
        return State(
            keeps_features=settings.keeps_features,
            model=model,
            framing=framing,
            catalogue=catalogue,
            ledger=ledger,
            memory=memory,
            held_out=held_out,
            held_out_ids=held_out_ids,
            has_prototypes=settings.has_prototypes(head),
            reference=reference,
            knowledge=knowledge,
            is_whole=is_whole,
            classifier=settings.own_classifier,
            exemplar_fields=exemplar_fields.still_valid(ledger, classes),
            predictor=predictor,
            fresh=fresh.still_valid(ledger, catalogue.answers),
            keeps_old_answers=keeps_old_answers,
        )

    @property
    def is_blank(self) -> bool:
        """Returns whether there is no class and no row, as before the first task."""
        return not self.catalogue.learned and not self.ledger.alive.any()

    @property
    def is_cross_validated(self) -> bool:
        """Returns whether the head is fitted on all rows, so that `folds` must refit it."""
        return self.has_prototypes and not self.keeps_old_answers and not len(self.held_out)

    @property
    def width(self) -> int:
        """Returns the number of features in a row. With no class yet, it is read from the pool."""
        if self.catalogue.learned:
            return self.knowledge.features.shape[1]
        return self.ledger.values(np.empty(0, np.int64)).shape[1]

    def as_rows(self, values: Tensor) -> Rows:
        """Wraps values from the ledger as `Rows`, which know if they are features or images."""
        return Rows(values, self.keeps_features)

    def class_scores(self, outputs: Outputs) -> Tensor:
        """Returns what predictions rank the classes by.

        Those are the method's own scores, or else the logits. A frozen backbone's are adjusted by
        the exemplars.
        """
        if self.predictor is not None:
            return self.predictor(outputs.features)
        if self._exemplar_rule is None:
            return outputs.logits
        return self._exemplar_rule.rescore(outputs.features, outputs.logits)

    @functools.cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _exemplar_rule(self) -> ExemplarRule | None:
        head = self.model.head
        if not self.has_prototypes or self.keeps_old_answers or not len(self.memory):
            return None
        assert isinstance(head, PrototypeHead)
        targets = self.catalogue.indices(self.memory.labels)
        counts = targets.bincount(minlength=len(self.catalogue.learned))
        is_discovered = torch.from_numpy(np.isin(self.catalogue.learned, self.catalogue.discovered))
        return ExemplarRule(head, self.memory.images, counts, is_discovered.to(counts.device))

    def predict_ids(self, outputs: Outputs) -> Tensor:
        """Returns each row's predicted class id.

        That is the nearest class. With a user's classifier it is the classifier's answer, unless a
        class that was added later takes the row.
        """
        return self._ids_of_best(outputs, self.class_scores(outputs))

    def _ids_of_best(self, outputs: Outputs, scores: Tensor) -> Tensor:
        winners = scores.argmax(1)
        nearest = winners.new_tensor(self.catalogue.answers)[winners]
        if not isinstance(outputs, ClassifierOutputs):
            return nearest
        return torch.where(
            self._is_later(outputs, winners),
            nearest,
            self.classifier_catalogue.predict_with_classifier(outputs),
        )

    def margins(self, outputs: Outputs) -> Tensor:
        """Returns each row's gap between the two best logits of the model that predicts it."""
        margins = _margins(scores := self.class_scores(outputs))
        if not isinstance(outputs, ClassifierOutputs):
            return margins
        return torch.where(
            self._is_later(outputs, scores.argmax(1)),
            margins,
            _margins(outputs.classifier_logits).to(margins),
        )

    @property
    def classifier_catalogue(self) -> ClassifierCatalogue:
        """Returns the catalogue with its narrower type. The learner must have a classifier."""
        assert isinstance(self.catalogue, ClassifierCatalogue)
        return self.catalogue

    def _is_later(self, outputs: ClassifierOutputs, winners: Tensor) -> Tensor:
        return self.classifier_catalogue.is_later(outputs, winners, self._least_logit)

    @functools.cached_property
    def _least_logit(self) -> float:
        """Returns the best logit that 95% of known rows reach, if it was not fitted on them."""
        head, (features, ids, keys) = self.model.head, self.reference
        rows = self.held_out if len(self.held_out) else features
        is_left_out = torch.from_numpy(keys % 10 == 0).to(features.device)
        if self.is_cross_validated and 0 < is_left_out.sum() < len(keys):
            head, rows = PrototypeHead(), features[is_left_out]
            head.grow(features[~is_left_out], ids[~is_left_out], torch.Generator())
        if len(rows) == 0:
            return -torch.inf
        blocks = (rows[block] for block in row_blocks(len(rows), len(self.catalogue.learned)))
        best = torch.cat([head(x).detach().amax(1) for x in blocks])
        return float(best.quantile(0.05, interpolation="lower"))

    def predict_two_ids(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Returns each row's predicted class id, and its second best or -1 if there is no other."""
        winners = self._ids_of_best(outputs, scores := self.class_scores(outputs))
        if isinstance(outputs, ClassifierOutputs):
            return winners, self.classifier_catalogue.runners_up(outputs, winners)
        answers = winners.new_tensor(self.catalogue.answers)
        seconds = answers[scores.masked_fill(answers == winners[:, None], -torch.inf).argmax(1)]
        return winners, seconds.masked_fill(seconds == winners, -1)

    def check_width(self, rows: Rows) -> None:
        """Raises a ValueError if these are embeddings of another width than the learned ones."""
        if rows.are_features and rows.values.shape[1] != (width := self.width):
            raise ValueError(f"the embeddings have {rows.values.shape[1]} values; expected {width}")

    def features_of(self, rows: Rows, ranks: Ranks = ALONE) -> Tensor:
        """Returns the rows' features. Those that the ledger holds skip a frozen backbone."""
        encoder = self.model.encoder
        if rows.are_features or not self.keeps_features:
            return encoder.features_of(rows, ranks)
        places = self.ledger.find(hash_rows(rows.values))
        if (places < 0).all():
            return encoder.features_of(rows, ranks)
        # Each unseen row gets a held row as a placeholder, which is overwritten below.
        features = self.ledger.values(np.where(places < 0, places.max(), places))
        if (unseen := torch.from_numpy(places < 0)).any():
            features[unseen] = encoder.features_of(rows[unseen], ranks).cpu()
        return features.to(encoder.mean.device)

    def fingerprint(self) -> str:
        """Returns a checksum of the head and the class ids, by which a stale discovery is seen."""
        ids = torch.tensor([*self.catalogue.learned, self.catalogue.next_id])
        weight = self.model.head.weight if self.catalogue.learned else torch.empty(0)
        return hash_bytes(pack_tensors({"weight": weight, "ids": ids}))


def _margins(logits: Tensor) -> Tensor:
    best = logits.topk(min(2, logits.shape[1])).values
    return best[:, 0] - best[:, -1]


def read_rows(
    source: Source,
    framing: Framing | None,
    frozen: Encoder | None,
    progress: Progress | None = None,
    ranks: Ranks = ALONE,
) -> Iterator[Rows]:
    """Yields the source in batches: as it is read, or as the features of a `frozen` encoder."""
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


def read_keyed(
    source: Source, state: State, progress: Progress | None = None, ranks: Ranks = ALONE
) -> KeyedRows:
    """Returns the whole source on the CPU, in the form that the ledger stores, with row ids."""
    parts, keys = [], []
    for rows in read_rows(source, state.framing, None, progress, ranks):
        if not state.is_blank:
            state.check_width(rows)
        keys.append(hash_rows(rows.values))
        values = state.features_of(rows, ranks) if state.keeps_features else rows.values
        parts.append(values.cpu())
    files = file_array(source.paths(), len(source))
    return KeyedRows(state.as_rows(torch.cat(parts)), np.concatenate(keys), files)
