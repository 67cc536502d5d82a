"""Rows that were seen and not learned. They count in later discoveries until they age out."""

from dataclasses import replace

import numpy as np
import torch

from ucl_fast.data.rows import Rows
from ucl_fast.discovery.eviction import survivors
from ucl_fast.learner.novelty.scoring import Scorer
from ucl_fast.learner.state.ledger import POOL, Keyed
from ucl_fast.learner.state.state import State
from ucl_fast.learner.tasks import Task

_AT_ONCE = 4096


def pooled(task: Task, state: State, seen: Keyed) -> State:
    """With those of these rows that it does not hold yet, and no more than the pool's size."""
    ledger, size = state.ledger, task.settings.pool_size
    firsts = np.sort(np.unique(seen.keys, return_index=True)[1])
    new, old = firsts[ledger.find(seen.keys[firsts]) < 0], ledger.places([POOL])
    now = ledger.next_batch
    if len(old) + len(new) > size:
        scores, known = torch.zeros(len(old) + len(new)), np.empty(0)
        if state.catalogue.learned:
            scorer = Scorer(state, task.settings.detector)
            parts = [state.stored(ledger.values(old))] * bool(len(old))
            blocks = (seen.rows[i] for i in torch.from_numpy(new).split(_AT_ONCE) if len(i))
            scores = torch.cat([_scores(scorer, rows) for part in (parts, blocks) for rows in part])
            known = scorer.known_scores().numpy(force=True) if len(state.held_out) else known
        ages = np.concatenate([now - ledger.batches[old], np.zeros(len(new), np.int64)])
        stays = torch.from_numpy(survivors(scores.numpy(), known, ages, size))
        kept = task.ranks.agree(stays.byte().to(task.device)).bool().numpy(force=True)
        ledger, new = ledger.without(old[~kept[: len(old)]]), new[kept[len(old) :]]
    if ledger is state.ledger and not len(new):
        return state
    return replace(state, ledger=ledger.added(seen[new], POOL, now).compacted())


def _scores(scorer: Scorer, rows: Rows) -> torch.Tensor:
    return scorer(rows).cpu().double()
