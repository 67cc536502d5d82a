"""The pool keeps rows that were seen and not learned, so that later discoveries search them."""

import itertools
from dataclasses import replace

import numpy as np
import torch

from ucl_fast.discovery.eviction import select_rows_to_keep
from ucl_fast.learner.novelty.scoring import Scorer
from ucl_fast.learner.state.ledger import POOL, KeyedRows
from ucl_fast.learner.state.state import State
from ucl_fast.learner.tasks import Task

_SCORING_BATCH = 4096


def add_to_pool(task: Task, state: State, batch: KeyedRows) -> State:
    """Returns the state with the batch's rows in the pool, except those that it holds already.

    If the pool would exceed its size, the oldest and most ordinary rows are evicted.
    """
    ledger, capacity = state.ledger, task.settings.pool_size
    distinct = np.sort(np.unique(batch.keys, return_index=True)[1])
    # `new` indexes the batch, and `old` has places in the ledger.
    new, old = distinct[ledger.find(batch.keys[distinct]) < 0], ledger.places([POOL])
    batch_number = ledger.next_batch
    if len(old) + len(new) > capacity:
        scores, known_scores = _score_candidates(task, state, old, batch, new)
        ages = np.concatenate([batch_number - ledger.batches[old], np.zeros(len(new), np.int64)])
        stays = torch.from_numpy(select_rows_to_keep(scores, known_scores, ages, capacity))
        is_kept = task.ranks.agree(stays.byte().to(task.device)).bool().numpy(force=True)
        ledger = ledger.without(old[~is_kept[: len(old)]])
        new = new[is_kept[len(old) :]]
    if ledger is state.ledger and not len(new):
        return state
    return replace(state, ledger=ledger.with_rows(batch[new], POOL, batch_number).compacted())


def _score_candidates(
    task: Task, state: State, old: np.ndarray, batch: KeyedRows, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the outlier scores of the old and then the new rows, and those of known rows.

    A learner with no class gives every row the score 0.
    """
    if not state.catalogue.learned:
        return np.zeros(len(old) + len(new), np.float32), np.empty(0)
    scorer = Scorer(state, task.settings.detector)
    old_parts = [state.as_rows(state.ledger.values(old))] if len(old) else []
    indices = torch.from_numpy(new).split(_SCORING_BATCH)
    new_parts = (batch.rows[index] for index in indices if len(index))
    scores = [scorer(rows).cpu().double() for rows in itertools.chain(old_parts, new_parts)]
    # Eviction needs only rough p-values, which a few folds give.
    return torch.cat(scores).numpy(), scorer.known_scores(max_folds=3).numpy(force=True)
