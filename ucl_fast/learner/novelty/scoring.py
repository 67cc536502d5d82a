"""These functions run a learner's model and detector on an input, and apply its threshold."""

import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ucl_fast.data.base import Source
from ucl_fast.data.open import Inputs
from ucl_fast.data.progress import Progress
from ucl_fast.data.rows import Rows
from ucl_fast.detectors.core.calibration import Calibrated, calibrate
from ucl_fast.detectors.core.direction_check import refuse_backwards, sample_evenly
from ucl_fast.detectors.core.for_model import ForModel
from ucl_fast.detectors.local_contrast import LocalContrast
from ucl_fast.learner.novelty.detectors import (
    needs_direction_check,
    prepare_detector,
    reads_only_features,
    reads_outputs,
    rebind,
    resolve_detector,
    score_images,
)
from ucl_fast.learner.state.classifier_classes import ClassifierOutputs
from ucl_fast.learner.state.folds import count_held_out, hold_out, iterate_folds, plan_probe
from ucl_fast.learner.state.state import State, read_rows
from ucl_fast.models.network import INFERENCE_BATCH, Outputs
from ucl_fast.ops.devices import move_to
from ucl_fast.ops.inputs import Array, check_real, like, row_blocks
from ucl_fast.training.ranks import ALONE, Ranks

NO_THRESHOLD = (
    "the learner has no images to set a threshold with; calibrate it on fresh ones, or learn more: "
    "a frozen backbone needs a class of 2 images, and one that trains a class of 1 / holdout"
)
_NO_IMAGES = (
    "the detector needs images, and a frozen backbone keeps only features; choose a detector that "
    "reads logits or features"
)
_MIN_DIRECTION_ROWS = 8  # With fewer known rows, a detector's direction is not checked.
_FOLDS_IF_SHIFTED = 60


class Decisions(NamedTuple):
    """`Learner.decide` returns these arrays, each with one entry for each image."""

    labels: Array
    """Each image has the id of its nearest known class, even if it is novel."""
    scores: Array
    """Each image has an outlier score. Higher means more novel."""
    is_novel: Array
    """This is True where the score is above the threshold."""


class Explained(NamedTuple):
    """`Learner.explain` returns these arrays: those of `Decisions`, and two more."""

    labels: Array
    """Each image has the id of its nearest known class, even if it is novel."""
    scores: Array
    """Each image has an outlier score. Higher means more novel."""
    is_novel: Array
    """This is True where the score is above the threshold. It is None if there is no threshold."""
    p_values: Array
    """Each image has the share of known images that look at least as novel, or this is None too."""
    runners_up: Array
    """Each image has the id of its second nearest class, or -1 if there is only one class."""


class Scorer:
    """A scorer applies one detector to one state. Several threads may share it.

    The detector is fitted once, on construction, if it needs that. One that ranks known rows as
    more novel than noise is refused with a ValueError.

    Args:
        refit: Fits even a detector that is fitted already, and accepts one that ranks backwards.
            This is for measuring detectors.
        checks_direction: False accepts a detector that ranks backwards.
    """

    def __init__(
        self,
        state: State,
        detector: Any,
        *,
        refit: bool = False,
        checks_direction: bool = True,
        ranks: Ranks = ALONE,
    ) -> None:
        self.state, self.ranks = state, ranks
        self.detector = self._unfitted = resolve_detector(detector, state.held_out.device)
        if state.keeps_old_answers and isinstance(self.detector, LocalContrast):
            self.detector = copy.copy(self.detector)
            self.detector.allows_for_size = False
        self._score_outputs = None
        self._thresholds: dict[float, Calibrated] = {}
        self._known_scores: Tensor | None = None
        if isinstance(self.detector, ForModel):
            self.detector = self.detector.made(state.model, lambda: _exemplar_inputs(state))
        elif reads_outputs(self.detector, state.model):
            self._score_outputs = prepare_detector(self.detector, state.knowledge, refit=refit)
            if checks_direction and not refit and needs_direction_check(self.detector):
                self._check_direction(self._score_outputs)

    def _check_direction(self, score: Callable[[Outputs], Tensor]) -> None:
        """Raises a ValueError if the detector ranks backwards on the learner's own rows."""
        state = self.state
        known = sample_evenly(state.knowledge.features)
        if len(state.held_out) >= _MIN_DIRECTION_ROWS:
            known = state.model.encoder.features_of(state.as_rows(sample_evenly(state.held_out)))
        if len(known) >= _MIN_DIRECTION_ROWS:
            name = type(self.detector).__name__
            refuse_backwards(name, lambda x: score(state.model.outputs(Rows(x, True))), known)

    def __call__(self, rows: Rows, outputs: Outputs | None = None) -> Tensor:
        """Returns the rows' outlier scores. Giving their `outputs` spares a pass of the model."""
        model = self.state.model
        self.state.check_width(rows)
        if self._score_outputs is None:
            return score_images(self.detector, rows, model, self.ranks)
        return self._score_outputs(outputs or model.outputs(rows, self.ranks))

    @functools.cached_property
    def has_threshold(self) -> bool:
        """Returns whether any rows can set a threshold. Counting them sorts the learned rows."""
        return count_known_rows(self.state) > 0

    def calibrated(self, accept: float) -> Calibrated:
        """Returns the threshold on scores that a known image passes with probability `accept`.

        If the known rows are too few for that, it warns and uses the highest share that they allow.
        """
        check_accept(accept)
        if self._known_scores is None:
            self._known_scores = self.known_scores()
        if (n := len(self._known_scores)) == 0:
            raise ValueError(NO_THRESHOLD)
        if accept > n / (n + 1) + 1e-12:
            warnings.warn(
                f"only {n} images set the threshold, so about {1 / (n + 1):.0%} of known images "
                "will count as novel; learn more images, or calibrate on fresh ones",
                stacklevel=4,
            )
            accept = n / (n + 1) - 1e-9
        # The cache is read only once, since another thread may replace it.
        if (threshold := self._thresholds.get(accept)) is None:
            threshold = calibrate(lambda given: given, self._known_scores, accept=accept)
            self._thresholds = {accept: threshold}
        return threshold

    def known_scores(self, max_folds: int | None = None) -> Tensor:
        """Returns the scores of known rows that the model and the detector were not fitted on.

        Those are the fresh rows if there are any, and else the rows that the folds hold out.
        """
        state = self.state
        if self._score_outputs is None and state.keeps_features and state.framing:
            raise ValueError(_NO_IMAGES)
        if len(state.fresh):
            return self._score_stored(state.fresh.values)
        n_folds, refits_head = None, not reads_only_features(self.detector)
        shift, is_large = self._shift_by_a_fold(n_folds)
        if is_large:  # The correction is only of the first order, so smaller folds keep it small.
            n_folds = _FOLDS_IF_SHIFTED
            shift, _ = self._shift_by_a_fold(n_folds)
        folds = iterate_folds(state, n_folds=n_folds, refits_head=refits_head)
        parts = [
            self._on_fold(fold)._score_stored(fold.held_out)
            for fold in itertools.islice(folds, max_folds)
        ]
        return torch.cat(parts) - shift if parts else torch.empty(0)

    def _shift_by_a_fold(self, n_folds: int | None) -> tuple[float, bool]:
        """Returns how much higher an unseen row scores if the fit lacks one fold.

        Without that correction, a threshold from the folds would be too high for the fit on all
        rows. It is far too high for scores that depend on the number of rows, as Mahalanobis does.

        Returns:
            The shift, and whether it is large beside the spread of the scores.
        """
        state, refits_head = self.state, not reads_only_features(self.detector)
        if not state.is_cross_validated or (plan := plan_probe(state, n_folds)) is None:
            return 0.0, False
        probe, fold = plan
        with_fold = hold_out(state, probe, refits_head)
        without_fold = hold_out(state, np.concatenate([probe, fold]), refits_head)
        before, after = (
            self._on_fold(fit)._score_stored(with_fold.held_out)
            for fit in (with_fold, without_fold)
        )
        shift = float((after - before).cpu().double().nanquantile(0.5).nan_to_num(0, 0, 0))
        return shift, abs(shift) > float(before.std()) / 4

    def _on_fold(self, fold: State) -> "Scorer":
        if fold is self.state:
            return self
        detector = rebind(self._unfitted, self.state.model, fold.model)
        return Scorer(fold, detector, checks_direction=False)

    def _score_stored(self, values: Tensor) -> Tensor:
        """Returns the scores of rows in the form that the ledger stores."""
        blocks = row_blocks(len(values), sum(self.state.knowledge.task_sizes) // 16)
        return torch.cat([self(self.state.as_rows(values[rows])) for rows in blocks])


def count_known_rows(state: State) -> int:
    """Returns how many rows set the state's threshold. With 0, it has none."""
    return len(state.fresh) or count_held_out(state)


def _exemplar_inputs(state: State) -> DataLoader[Any]:
    """Returns a loader of the exemplars as the model takes them, with their logits' indices."""
    if state.keeps_features and state.framing:
        raise ValueError(_NO_IMAGES)
    if len(state.memory.labels) == 0:
        raise ValueError(
            "the detector is fitted on the exemplars, and there are none; raise memory"
        )
    exemplars = state.as_rows(state.memory.images)
    labels = state.catalogue.indices(state.memory.labels)

    def batch(rows: list[int]) -> tuple[Tensor, Tensor]:
        return exemplars[rows].as_inputs(), labels[rows].cpu()

    places: Any = range(len(labels))
    return DataLoader(places, INFERENCE_BATCH, collate_fn=batch, generator=torch.Generator())


def forward_batches(
    state: State, source: Source, progress: Progress | None, ranks: Ranks = ALONE
) -> Iterator[tuple[Rows, Outputs]]:
    """Yields each batch of the source, with the outputs of the model and any user's classifier."""
    classifier, done = state.classifier, 0
    for rows in read_rows(source, state.framing, None, progress, ranks):
        state.check_width(rows)
        outputs = state.model.outputs(Rows(state.features_of(rows, ranks), True))
        if classifier:
            logits = classifier.logits(source, slice(done, done + len(rows)), state.framing)
            done += len(rows)
            outputs = ClassifierOutputs(outputs.features, outputs.logits, logits)
        yield rows, outputs


def predict(state: State, source: Source, progress: Progress | None) -> Tensor:
    """Returns the class id of each row."""
    return torch.cat(
        [state.predict_ids(outputs) for _, outputs in forward_batches(state, source, progress)]
    )


def score(scorer: Scorer, source: Source, progress: Progress | None) -> Tensor:
    """Returns the outlier score of each row."""
    batches = read_rows(source, scorer.state.framing, None, progress)
    return torch.cat([scorer(rows) for rows in batches])


def embed(state: State, source: Source, progress: Progress | None) -> Tensor:
    """Returns the features of each row."""
    batches = read_rows(source, state.framing, None, progress)
    return torch.cat([state.features_of(rows) for rows in batches])


def decide(scorer: Scorer, source: Source, accept: float, progress: Progress | None) -> Decisions:
    """Returns each row's class, score and novelty as tensors, from one pass."""
    state, threshold = scorer.state, scorer.calibrated(accept)
    parts = [
        (state.predict_ids(outputs), scorer(rows, outputs))
        for rows, outputs in forward_batches(state, source, progress)
    ]
    labels, scores = map(torch.cat, zip(*parts, strict=True))
    return Decisions(labels, scores, threshold.decide(scores).is_novel)


def explain(scorer: Scorer, source: Source, accept: float, progress: Progress | None) -> Explained:
    """Returns the fields of `decide`, with p-values and runners-up. It needs no threshold."""
    state = scorer.state
    threshold = scorer.calibrated(accept) if scorer.has_threshold else None
    parts = [
        (*state.predict_two_ids(outputs), scorer(rows, outputs))
        for rows, outputs in forward_batches(state, source, progress)
    ]
    labels, runners_up, scores = map(torch.cat, zip(*parts, strict=True))
    is_novel, p_values, _ = threshold.decide(scores) if threshold else (None,) * 3
    return Explained(labels, scores, is_novel, p_values, runners_up)


def check_accept(accept: float) -> float:
    """Returns the `accept` argument, which must be a share strictly between 0 and 1."""
    if (share := check_real(accept, "accept")) >= 1:
        raise ValueError(f"accept is {accept}; expected a share between 0 and 1")
    return share


def like_input(result: Tensor, given: Inputs) -> Array:
    """Returns the result as a tensor on the device of a `given` tensor, or else as NumPy."""
    return like(move_to(result, given.device) if isinstance(given, Tensor) else result, given)
