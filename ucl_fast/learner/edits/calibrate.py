"""This edit sets the novelty threshold from fresh images of the known classes."""

from dataclasses import replace

import numpy as np
import torch

from ucl_fast.data.base import Source
from ucl_fast.data.progress import Progress
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.evaluation import read_true_classes
from ucl_fast.learner.labels.reading import predict_labels
from ucl_fast.learner.state.folds import ENOUGH_ROWS
from ucl_fast.learner.state.fresh_rows import MIN_FRESH_ROWS, NO_FRESH_ROWS, FreshRows
from ucl_fast.learner.state.ledger import JUNK, POOL
from ucl_fast.learner.state.state import read_keyed
from ucl_fast.ops.inputs import Array


def calibrate_on(
    engine: Engine, source: Source, labels: Array | None, progress: Progress | None
) -> Outcome:
    """Keeps the source's unlearned rows of known classes, as the rows that set the threshold."""
    state = engine.state
    if len(source) == 0:
        raise ValueError(f"images is empty; expected at least {MIN_FRESH_ROWS} images")
    ids = None
    if labels is not None or (source.has_labels and source.labels() is not None):
        _, index, class_ids, _ = read_true_classes(source, labels, state.catalogue)
        ids = np.array(class_ids, np.int64)[index]
    batch = read_keyed(source, state, progress, engine.ranks)
    if ids is None:
        ids = state.catalogue.answers_of(predict_labels(state, source, batch))
    held = state.ledger.labels_of(batch.keys)
    is_other = ~np.isin(ids, state.catalogue.answers) | (held == JUNK)
    is_learned = (held > POOL) & ~is_other
    usable = np.flatnonzero(~is_other & ~is_learned)
    # The ids are hashes, so the rows with the lowest ones are a random sample.
    keys, firsts = (part[:ENOUGH_ROWS] for part in np.unique(batch.keys[usable], return_index=True))
    if len(keys) < MIN_FRESH_ROWS:
        raise ValueError(
            f"{len(keys)} of the {len(source)} images can set a threshold, and it needs "
            f"{MIN_FRESH_ROWS}: {is_learned.sum()} were learned, {is_other.sum()} have a label "
            f"that is no known class, and {len(usable) - len(keys)} are copies"
        )
    chosen = usable[firsts]
    fresh = FreshRows(
        batch[chosen].rows.values, torch.from_numpy(keys), torch.from_numpy(ids[chosen])
    )
    return Outcome(replace(state, fresh=fresh), f"set the threshold on {len(keys)} fresh rows")


def reset_threshold(engine: Engine) -> Outcome:
    """Forgets the fresh rows, so that the learned ones set the threshold again."""
    if not len((state := engine.state).fresh):
        return Outcome(state, None)
    return Outcome(replace(state, fresh=NO_FRESH_ROWS), "set the threshold on the learned rows")
