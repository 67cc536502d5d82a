"""A detector applied to what a learner knows, with the threshold of its held-out rows."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ucl_fast.data.base import Source
from ucl_fast.data.rows import Progress, Rows
from ucl_fast.detectors.core.calibration import Calibrated, calibrate
from ucl_fast.detectors.core.direction_check import evenly, refuse_backwards
from ucl_fast.detectors.core.for_model import ForModel
from ucl_fast.learner.novelty import detectors as novelty
from ucl_fast.learner.state.classifier_classes import Classified
from ucl_fast.learner.state.state import State, read_rows
from ucl_fast.models.network import INFERENCE_BATCH, Outputs
from ucl_fast.ops.inputs import Array, check_real, row_blocks
from ucl_fast.training.ranks import ALONE, Ranks

NO_THRESHOLD = (
    "the learner holds no images out to set a threshold with, which needs holdout above 0 and a "
    "class of at least 1 / holdout images"
)
_NO_IMAGES = (
    "the detector needs images, and a frozen backbone keeps only features; choose a detector that "
    "reads logits or features"
)
_FEWEST_TRIED = 8


class Decisions(NamedTuple):
    """What `Learner.decide` makes of each image."""

    labels: Array
    """The nearest known class's id, also for a novel image."""
    scores: Array
    """Higher means more novel."""
    is_novel: Array
    """Whether the score is above the threshold."""


class Explained(NamedTuple):
    """What `Learner.explain` makes of each image: the fields of `Decisions`, and two more."""

    labels: Array
    scores: Array
    is_novel: Array
    """None, as the p-values are, if the learner has no threshold."""
    p_values: Array
    """The share of known images that look at least as novel."""
    runners_up: Array
    """The second nearest class's id, or -1 if there is only one class."""


class Scorer:
    """The detector is fitted once, here, if it needs that. Several threads may share a scorer.

    One that ranks backwards is refused; but not with `refit`, which is for measuring it.
    """

    def __init__(
        self, state: State, detector: Any, *, refit: bool = False, ranks: Ranks = ALONE
    ) -> None:
        self.state, self.ranks = state, ranks
        self.detector = novelty.resolve_detector(detector, state.held_out.device)
        self._of_outputs = None
        self._guards: dict[float, Calibrated] = {}
        if isinstance(self.detector, ForModel):
            self.detector = self.detector.made(state.model, lambda: _exemplar_inputs(state))
        elif novelty.reads_outputs(self.detector, state.model):
            self._of_outputs = novelty.prepared(self.detector, state.knowledge, refit=refit)
            if not refit and novelty.is_on_trial(self.detector):
                self._try(self._of_outputs)

    def _try(self, score: Callable[[Outputs], Tensor]) -> None:
        state = self.state
        known = evenly(state.knowledge.features)
        if len(state.held_out) >= _FEWEST_TRIED:
            known = state.model.encoder.features_of(state.stored(evenly(state.held_out)))
        if len(known) >= _FEWEST_TRIED:
            name = type(self.detector).__name__
            refuse_backwards(name, lambda x: score(state.model.outputs(Rows(x, True))), known)

    def __call__(self, rows: Rows, outputs: Outputs | None = None) -> Tensor:
        model = self.state.model
        self.state.check_width(rows)
        if self._of_outputs is None:
            return novelty.score_images(self.detector, rows, model, self.ranks)
        return self._of_outputs(outputs or model.outputs(rows, self.ranks))

    def calibrated(self, accept: float) -> Calibrated:
        """Decides on scores, so that a known image is let through with probability `accept`."""
        held_out, n = self.state.stored(self.state.held_out), len(self.state.held_out)
        if check_real(accept, "accept") >= 1:
            raise ValueError(f"accept is {accept}; expected a share between 0 and 1")
        if n == 0:
            raise ValueError(NO_THRESHOLD)
        if self._of_outputs is None and held_out.are_features and self.state.framing:
            raise ValueError(_NO_IMAGES)
        if accept > n / (n + 1) + 1e-12:
            warnings.warn(
                f"only {n} images are held out, so about {1 / (n + 1):.0%} of known images will "
                "count as novel; learn more images, or raise holdout",
                stacklevel=4,
            )
            accept = n / (n + 1) - 1e-9
        if (guard := self._guards.get(accept)) is None:  # read once: other threads replace it
            guard = calibrate(lambda given: given, self.known_scores(), accept=accept)
            self._guards = {accept: guard}
        return guard

    def known_scores(self) -> Tensor:
        """Of the held-out rows."""
        held_out, width = self.state.held_out, sum(self.state.knowledge.task_sizes) // 16
        blocks = row_blocks(len(held_out), width)
        return torch.cat([self(self.state.stored(held_out[rows])) for rows in blocks])


def _exemplar_inputs(state: State) -> DataLoader[Any]:
    """Batches of the exemplars as the model takes them, with their logits' indices."""
    if state.keeps_features and state.framing:
        raise ValueError(_NO_IMAGES)
    if len(state.memory.labels) == 0:
        raise ValueError(
            "the detector is fitted on the exemplars, and there are none; raise memory"
        )
    exemplars, labels = (
        state.stored(state.memory.images),
        state.catalogue.indices(state.memory.labels),
    )

    def batch(rows: list[int]) -> tuple[Tensor, Tensor]:
        return exemplars[rows].as_inputs(), labels[rows].cpu()

    places: Any = range(len(labels))
    return DataLoader(places, INFERENCE_BATCH, collate_fn=batch, generator=torch.Generator())


def passes(
    state: State, source: Source, progress: Progress | None, ranks: Ranks = ALONE
) -> Iterator[tuple[Rows, Outputs]]:
    """The input a part at a time, and what the model and a user's classifier make of each."""
    classifier, done = state.classifier, 0
    for rows in read_rows(source, state.framing, None, progress, ranks):
        state.check_width(rows)
        out = state.model.outputs(Rows(state.features_of(rows, ranks), True))
        if classifier:
            own = classifier.logits(source, slice(done, done := done + len(rows)), state.framing)
            out = Classified(out.features, out.logits, own)
        yield rows, out


def decide(scorer: Scorer, source: Source, accept: float, progress: Progress | None) -> Decisions:
    state, guard = scorer.state, scorer.calibrated(accept)
    parts = [
        (state.ids_of(out), scorer(rows, out)) for rows, out in passes(state, source, progress)
    ]
    labels, scores = map(torch.cat, zip(*parts, strict=True))
    return Decisions(labels, scores, guard.decide(scores).is_novel)


def explain(scorer: Scorer, source: Source, accept: float, progress: Progress | None) -> Explained:
    state = scorer.state
    guard = scorer.calibrated(accept) if len(state.held_out) else None
    parts = [
        (state.ids_of(out), scorer(rows, out), state.runners_up(out))
        for rows, out in passes(state, source, progress)
    ]
    labels, scores, runners_up = map(torch.cat, zip(*parts, strict=True))
    is_novel, p_values, _ = guard.decide(scores) if guard else (None,) * 3
    return Explained(labels, scores, is_novel, p_values, runners_up)
