"""Gathers the rows for a ranking from a learner."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ucl_fast.data.base import Source
from ucl_fast.data.open import open_source
from ucl_fast.data.progress import Progress
from ucl_fast.data.rows import Rows
from ucl_fast.learner.access import settings_of, snapshot_of
from ucl_fast.learner.evaluation import read_true_classes
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.scoring import forward_batches
from ucl_fast.learner.state.folds import iterate_folds
from ucl_fast.learner.state.ledger import COPY, USED, hash_rows
from ucl_fast.learner.state.state import State, read_rows
from ucl_fast.models.network import INFERENCE_BATCH
from ucl_fast.ranking.samples import Batches, RankingData, Sample, with_labels

_FOLDS = 5  # A frozen backbone's learner is fitted again without one such part of its rows.


class _AllLearnedError(ValueError):
    """Raised if no known row is left to score, since the learner was fitted on them all."""


def read_learner(
    learner: Learner, known: Any, novel: Any, labels: Any, progress: Progress | None
) -> RankingData:
    """Returns the rows to rank on for a learner. The known rows default to some of its own.

    Detectors are fitted on the rows that the learner itself fits them on.
    """
    state, notes = snapshot_of(learner).state, list[str]()
    keeps_inputs = not state.keeps_features or state.framing is None
    novel_samples: list[Sample] = []
    if known is not None:
        try:
            rows, novel_samples, notes = _read_known(state, known, labels, novel is None, progress)
        except _AllLearnedError:
            if not state.is_cross_validated:
                raise
            state = next(iterate_folds(state, n_folds=_FOLDS), state)
            rows, novel_samples, notes = _read_known(state, known, labels, novel is None, progress)
    elif labels is not None:
        raise ValueError("labels were given, and no known rows; expected both or neither")
    elif (fold := next(iterate_folds(state, n_folds=_FOLDS), None)) is None:
        raise ValueError("the learner holds no rows out; give known rows that it has not learned")
    else:
        state = fold
        held_out = state.as_rows(state.held_out)
        out, ids = state.model.outputs(held_out), state.held_out_ids.numpy(force=True)
        inputs = _as_batches(lambda: iter([held_out]), learner.device) if keeps_inputs else None
        rows = Sample(out.features, out.logits, state.catalogue.answers_of(ids), inputs)
        notes.append(
            "The known rows are some of the learner's own, which it was not fitted on. They came "
            "with the learned ones, so they may look more familiar than later rows will."
        )
    if novel is not None:
        source = open_source(novel, labelled="train")
        sample, _ = _run_learner(state, source, "novel", progress)
        novel_samples.append(replace(sample, labels=_novel_labels(source)))
    fit_inputs = None
    if keeps_inputs and len(state.memory.labels):
        exemplars = _as_batches(lambda: iter([state.as_rows(state.memory.images)]), learner.device)
        fit_inputs = with_labels(exemplars, state.catalogue.indices(state.memory.labels))
    if isinstance(current := settings_of(learner).detector, str):
        notes.append(f"The learner now uses {current}.")
    try:
        head: nn.Linear | str = state.knowledge.linear_head
    except ValueError as error:
        head = str(error)
    classes = np.array(state.catalogue.answers)
    return RankingData(
        fit=state.knowledge,
        classes=classes,
        known=rows,
        novel=novel_samples,
        head=head,
        model=state.model,
        fit_inputs=fit_inputs,
        is_frozen=state.keeps_features,
        notes=notes,
    )


def _read_known(
    state: State, data: Any, labels: Any, needs_labels: bool, progress: Progress | None
) -> tuple[Sample, list[Sample], list[str]]:
    """Returns the rows of known classes, any of other classes, and notes on both.

    Rows that the learner has learned are left out, since they would look too familiar.
    """
    source, notes = open_source(data, labelled="train"), list[str]()
    ids = names = None
    if labels is not None or needs_labels or (source.has_labels and source.labels() is not None):
        texts, index, class_ids, notes = read_true_classes(source, labels, state.catalogue)
        ids, names = np.array(class_ids, np.int64)[index], np.array(texts)[index]
    sample, keys = _run_learner(state, source, "known", progress)
    is_other = np.zeros(len(sample), bool) if ids is None else ids < 0
    if is_other.all():
        raise ValueError("no label of known is the name or the id of a class of the learner")
    ledger = state.ledger
    learned = ledger.keys[np.isin(ledger.roles, (USED, COPY)) & (ledger.labels >= 0)]
    is_learned = np.isin(keys, np.union1d(learned, state.reference.keys)) & ~is_other
    if (is_learned | is_other).all():
        raise _AllLearnedError("the learner has learned every row of known; expected new rows")
    if is_learned.any():
        notes.append(f"{is_learned.sum():,} rows of known were left out, as they were learned.")
    others = []
    if is_other.any():
        others.append(replace(sample, labels=names).select(is_other))
        notes.append(f"{is_other.sum():,} rows of known are of other classes, and so are novel.")
    return replace(sample, labels=ids).select(~is_other & ~is_learned), others, notes


def _run_learner(
    state: State, source: Source, name: str, progress: Progress | None
) -> tuple[Sample, np.ndarray]:
    """Returns the model's outputs with no labels, and the rows' ids. Errors call it `name`."""
    if len(source) == 0:
        raise ValueError(f"{name} is empty; expected at least one row")
    parts = [
        (out.features, out.logits, hash_rows(rows.values))
        for rows, out in forward_batches(state, source, progress)
    ]
    features, logits, keys = zip(*parts, strict=True)
    inputs = _as_batches(lambda: read_rows(source, state.framing, None), features[0].device)
    return Sample(torch.cat(features), torch.cat(logits), None, inputs), np.concatenate(keys)


def _novel_labels(source: Source) -> np.ndarray | None:
    """Returns the novel rows' labels, if every row has one. They only serve the intervals."""
    with contextlib.suppress(ValueError):
        return source.labels() if source.has_labels else None
    return None


def _as_batches(parts: Callable[[], Iterator[Rows]], device: torch.device) -> Batches:
    """Returns a reader that gives the rows of `parts` as batches of the model's inputs."""
    return lambda: (
        Rows(batch.to(device), rows.are_features).as_inputs()
        for rows in parts()
        for batch in rows.values.split(INFERENCE_BATCH)
    )
