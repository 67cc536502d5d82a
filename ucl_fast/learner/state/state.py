"""All that a learner has learned. A change makes a new state, so a failure leaves the old one."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.base import Source
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.rows import Progress, Rows
from ucl_fast.learner.novelty.detectors import Knowledge
from ucl_fast.learner.own_classifier import OwnClassifier
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.classifier_classes import CatalogueAround, Classified
from ucl_fast.learner.state.ledger import HELD_OUT, USED, Keyed, Ledger, file_array, keys_of
from ucl_fast.learner.state.memory import ExemplarMemory
from ucl_fast.models.network import INFERENCE_BATCH, Encoder, Network, Outputs
from ucl_fast.ops.inputs import row_blocks
from ucl_fast.store.files import digest, pack
from ucl_fast.training.ranks import ALONE, Ranks


class Reference(NamedTuple):
    """The rows that detectors are fitted on: the latest task's, and the exemplars."""

    features: Tensor
    ids: Tensor
    keys: np.ndarray


@dataclass(frozen=True)
class State:
    keeps_features: bool
    """Whether the ledger's rows are features, as where the backbone never changes."""
    model: Network
    framing: Framing | None
    catalogue: Catalogue
    ledger: Ledger
    # These follow from the ledger; but for the reference, where the backbone trains.
    memory: ExemplarMemory
    held_out: Tensor
    """Rows that nothing was trained or fitted on, for the threshold."""
    held_out_ids: Tensor
    reference: Reference
    knowledge: Knowledge
    is_whole: bool
    """Whether the head is made of the ledger's rows alone, and can be made again from them."""
    accepted: str = ""
    """The discovery that was accepted last, if no class has changed otherwise since."""
    classifier: OwnClassifier | None = None

    @staticmethod
    @torch.inference_mode(False)
    def of(
        settings: Settings,
        model: Network,
        framing: Framing | None,
        catalogue: Catalogue,
        ledger: Ledger,
        reference: Reference | None,
        is_whole: bool,
    ) -> "State":
        catalogue = settings.with_own_classes(catalogue)
        # Earlier formats did not save whether the range was guessed.
        framing = framing and replace(framing, is_range_guessed=settings.value_range is None)
        device, head, classes = model.encoder.mean.device, model.head, list(catalogue.learned)

        def rows(places: np.ndarray) -> tuple[Tensor, Tensor]:
            labels = torch.from_numpy(ledger.labels[places])
            return ledger.values(places).to(device), labels.to(device)

        exemplars = ledger.exemplars(classes)
        if reference is None:
            used = ledger.places(classes, USED)
            latest = ledger.batches[used].max(initial=0)
            older = exemplars[ledger.batches[exemplars] != latest]
            places = np.concatenate([used[ledger.batches[used] == latest], older])
            reference = Reference(*rows(places), ledger.keys[places])
        memory = ExemplarMemory(settings.capacity(len(classes))).holding(*rows(exemplars), classes)
        targets = catalogue.indices(reference.ids)
        norms = head.weight_norms() if classes else torch.empty(0)
        return State(
            settings.keeps_features, model, framing, catalogue, ledger, memory,
            *rows(ledger.places(classes, HELD_OUT)), reference,
            Knowledge(reference.features, targets, head, norms, head.task_sizes), is_whole,
            classifier=settings.own_classifier,
        )  # fmt: skip

    @property
    def is_blank(self) -> bool:
        """As before the first task, to which `undo` can go back."""
        return not self.catalogue.learned and not self.ledger.alive.any()

    @property
    def width(self) -> int:
        """How many features a row has. With no class yet, the pool tells."""
        if self.catalogue.learned:
            return self.knowledge.features.shape[1]
        return self.ledger.values(np.empty(0, np.int64)).shape[1]

    def stored(self, values: Tensor) -> Rows:
        """Exemplars, held-out rows, or others of the ledger."""
        return Rows(values, self.keeps_features)

    def ids_of(self, outputs: Outputs) -> Tensor:
        """The nearest class; or the user's classifier's, unless a later class takes the row."""
        winners = outputs.logits.argmax(1)
        nearest = winners.new_tensor(self.catalogue.answers)[winners]
        if not isinstance(outputs, Classified):
            return nearest
        return torch.where(self._is_later(outputs), nearest, self.around.own_ids(outputs))

    def margins(self, outputs: Outputs) -> Tensor:
        """How far each row's best logit is above the next, in the model that answers for it."""
        margins = _margins(outputs.logits)
        if not isinstance(outputs, Classified):
            return margins
        return torch.where(self._is_later(outputs), margins, _margins(outputs.own).to(margins))

    @property
    def around(self) -> CatalogueAround:
        """The catalogue of a learner that has a classifier."""
        assert isinstance(self.catalogue, CatalogueAround)
        return self.catalogue

    def _is_later(self, outputs: Classified) -> Tensor:
        return self.around.is_later(outputs, self._least_logit)

    @functools.cached_property
    def _least_logit(self) -> float:
        """What 95% of the known rows reach with their nearest class."""
        rows = self.held_out if len(self.held_out) else self.knowledge.features
        if len(rows) == 0:
            return -torch.inf
        blocks = (rows[block] for block in row_blocks(len(rows), len(self.catalogue.learned)))
        best = torch.cat([self.model.outputs(self.stored(x)).logits.amax(1) for x in blocks])
        return float(best.quantile(0.05, interpolation="lower"))

    def runners_up(self, outputs: Outputs) -> Tensor:
        """Each row's second nearest class, or -1 if there is only one."""
        winners = self.ids_of(outputs)
        if isinstance(outputs, Classified):
            return self.around.runners_up(outputs, winners)
        answers = winners.new_tensor(self.catalogue.answers)
        others = outputs.logits.masked_fill(answers == winners[:, None], -torch.inf)
        seconds = answers[others.argmax(1)]
        return seconds.masked_fill(seconds == winners, -1)

    def check_width(self, rows: Rows) -> None:
        if rows.are_features and rows.values.shape[1] != (width := self.width):
            raise ValueError(f"the embeddings have {rows.values.shape[1]} values; expected {width}")

    def features_of(self, rows: Rows, ranks: Ranks = ALONE) -> Tensor:
        """A frozen backbone does not see an image again whose features the ledger has."""
        encoder = self.model.encoder
        if rows.are_features or not self.keeps_features:
            return encoder.features_of(rows, ranks)
        places = self.ledger.find(keys_of(rows.values))
        if (places < 0).all():
            return encoder.features_of(rows, ranks)
        features = self.ledger.values(np.where(places < 0, places.max(), places))
        if (unseen := torch.from_numpy(places < 0)).any():
            features[unseen] = encoder.features_of(rows[unseen], ranks).cpu()
        return features.to(encoder.mean.device)

    def fingerprint(self) -> str:
        """Changes whenever a class is learned, corrected or dropped."""
        ids = torch.tensor([*self.catalogue.learned, self.catalogue.next_id])
        weight = self.model.head.weight if self.catalogue.learned else torch.empty(0)
        return digest(pack({"weight": weight, "ids": ids}))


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


def read_keyed(
    source: Source, state: State, progress: Progress | None = None, ranks: Ranks = ALONE
) -> Keyed:
    """The input as this learner keeps rows, on the CPU."""
    parts, keys = [], []
    for rows in read_rows(source, state.framing, None, progress, ranks):
        if not state.is_blank:
            state.check_width(rows)
        keys.append(keys_of(rows.values))
        parts.append(
            (state.features_of(rows, ranks) if state.keeps_features else rows.values).cpu()
        )
    files = file_array(source.paths(), len(source))
    return Keyed(state.stored(torch.cat(parts)), np.concatenate(keys), files)
