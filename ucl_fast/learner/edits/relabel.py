"""Gives rows other labels: a class's, the pool's, or none. Each function returns a new state."""

import os
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from ucl_fast.data.base import some
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.open import Inputs, open_source
from ucl_fast.learner.state import refit as upkeep
from ucl_fast.learner.state.ledger import Index, Keyed, keys_of
from ucl_fast.learner.state.state import State, read_keyed, read_rows
from ucl_fast.learner.tasks import Task

NO_PLACES = np.empty(0, np.int64)


def taught(
    task: Task,
    seen: Keyed,
    ids: np.ndarray,
    names: dict[int, str],
    discovered: Collection[int] = (),
) -> State:
    """Returns the state with these rows in these classes. A class that is left with no row goes.

    A row that is in its class already is not counted again. One that comes twice takes its later
    label, as it would in a later call.
    """
    state, ledger, answers = task.before, task.before.ledger, task.catalogue.answers_of
    given, ids = ids, ids[Index(seen.keys)(seen.keys)]
    if len(lost := np.setdiff1d(answers(given), [*answers(ids), *task.catalogue.answers])):
        shown = some([repr(names.get(label, label)) for label in lost.tolist()])
        raise ValueError(
            f"every row of {shown} comes again under another label; expected one label for a row"
        )
    places = ledger.find(seen.keys)
    own = np.flatnonzero(ledger.alive & np.isin(ledger.keys, seen.keys))  # a key may have several
    wanted = answers(ids[Index(seen.keys)(ledger.keys[own])])
    misplaced = ledger.keys[own[answers(ledger.labels[own]) != wanted]]
    is_there = (places >= 0) & ~np.isin(seen.keys, misplaced)
    task.copies, task.before = int(is_there.sum()), _following_files(state, seen, places, is_there)
    if is_there.all():
        return task.before
    ledger, moved = task.before.ledger, np.setdiff1d(seen.keys, seen.keys[is_there])
    leaving = np.flatnonzero(ledger.alive & np.isin(ledger.keys, moved))
    empty = np.setdiff1d(upkeep.emptied(ledger.without(leaving), ledger.labels[leaving]), ids)
    seen = seen[~is_there]
    logits = _logit_ids(state, seen, ids[~is_there])
    state = task.learn(seen, torch.from_numpy(logits).to(task.device), names, discovered, leaving)
    if len(empty):
        state = upkeep.forgotten(task.settings, state, NO_PLACES, empty, task.ranks)
    return state


def _following_files(state: State, seen: Keyed, places: np.ndarray, is_there: np.ndarray) -> State:
    """A row whose file is gone takes the path that it has come by now."""
    files = state.ledger.files
    rows = np.flatnonzero(is_there & np.not_equal(seen.files, np.array(None)))
    found = {places[r]: seen.files[r] for r in rows if not os.path.exists(files[places[r]] or "")}  # noqa: PTH110
    if not found:
        return state
    ledger = state.ledger.relocated(np.array([*found]), np.array([*found.values()], object))
    return replace(state, ledger=ledger, is_whole=False)  # its rows are in another order


def _logit_ids(state: State, seen: Keyed, ids: np.ndarray) -> np.ndarray:
    """A row of a merged class goes to the nearest of its logits."""
    learned, answers = np.array(state.catalogue.learned), np.array(state.catalogue.answers)
    chosen = ids.copy()
    for merged in np.intersect1d(ids, answers[answers != learned]):
        logits = state.model.outputs(seen.rows[torch.from_numpy(ids == merged)]).logits
        own = np.flatnonzero(answers == merged)
        chosen[ids == merged] = learned[own][logits.numpy(force=True)[:, own].argmax(1)]
    return chosen


def set_aside(task: Task, state: State, seen: Keyed, labels: np.ndarray | int) -> State:
    """With these rows in no class, under the label POOL, JUNK or REJECTED."""
    if len(seen) == 0:
        return state
    firsts = np.sort(np.unique(seen.keys, return_index=True)[1])
    state = without(task, state, seen.keys)
    labels = np.full(len(seen), labels)[firsts]
    return replace(state, ledger=state.ledger.added(seen[firsts], labels, state.ledger.next_batch))


def without(task: Task, state: State, keys: np.ndarray) -> State:
    places = np.flatnonzero(state.ledger.alive & np.isin(state.ledger.keys, keys))
    return upkeep.forgotten(task.settings, state, places, NO_PLACES, task.ranks)


def as_row_ids(rows: Inputs) -> np.ndarray | None:
    """None if these are images or embeddings, which are never one axis of whole numbers."""
    if isinstance(rows, list | tuple) and not all(isinstance(r, int | np.integer) for r in rows):
        return None
    if not isinstance(rows, list | tuple) and getattr(rows, "ndim", None) != 1:
        return None
    ids = np.asarray(rows.cpu() if isinstance(rows, torch.Tensor) else rows)
    return ids.astype(np.int64) if ids.dtype.kind in "iu" or not len(ids) else None


def held_keys(state: State, rows: Inputs) -> np.ndarray:
    """The ids of rows that the learner must hold."""
    if (keys := as_row_ids(rows)) is not None:
        names = [str(key) for key in keys]
    else:
        source = open_source(rows)
        keys = np.concatenate([keys_of(r.values) for r in read_rows(source, state.framing, None)])
        names = source.files or [f"row {row}" for row in range(len(keys))]
    if missing := [names[row] for row in np.flatnonzero(state.ledger.find(keys) < 0)]:
        raise ValueError(f"the learner does not hold these: {some(missing)}")
    return keys


def given_rows(state: State, rows: Inputs) -> Keyed:
    """Images or embeddings, or the ids of rows that the learner holds."""
    if as_row_ids(rows) is None:
        return read_keyed(open_source(rows), state)
    return held_rows(state, held_keys(state, rows))


def held_rows(state: State, keys: np.ndarray) -> Keyed:
    """In this order. An image whose pixels were not kept is read from its file."""
    ledger, places = state.ledger, state.ledger.find(keys)
    is_kept = ledger.has_values[places]
    kept = ledger.keyed(places[is_kept], state.keeps_features)
    if is_kept.all():
        return kept
    if not all(files := ledger.files[places[~is_kept]].tolist()):
        raise ValueError(
            "a learner that trains keeps the pixels of its exemplars only, and some of these rows "
            "have no file; give the images themselves"
        )
    again = read_keyed(ItemsSource(files), state)
    if changed := again.files[again.keys != keys[~is_kept]].tolist():
        raise ValueError(f"these files have changed since they were learned: {some(changed)}")
    return Keyed.join([kept, again])[(~is_kept).argsort(kind="stable").argsort()]
