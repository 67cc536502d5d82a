"""These functions add, move and remove rows, and look up the rows that a user refers to."""

import os
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from ucl_fast.data.base import shorten_list
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.open import Inputs, open_source
from ucl_fast.learner.state import refit
from ucl_fast.learner.state.ledger import NO_PLACES, KeyedRows, KeyIndex, hash_rows
from ucl_fast.learner.state.state import State, read_keyed, read_rows
from ucl_fast.learner.tasks import Task


def add_rows(
    task: Task,
    batch: KeyedRows,
    ids: np.ndarray,
    names: dict[int, str],
    discovered: Collection[int] = (),
) -> State:
    """Returns the state with these rows in these classes, less any class that is left empty.

    A row that is in its class already is not counted again. One that comes twice takes its later
    label, as it would in a later call.

    Args:
        names: The names of new classes.
        discovered: Those of the `ids` that the learner chose itself.
    """
    state, ledger, answers_of = task.before, task.before.ledger, task.catalogue.answers_of
    last_in_batch = KeyIndex(batch.keys)
    given, ids = ids, ids[last_in_batch(batch.keys)]
    if len(lost := np.setdiff1d(answers_of(given), [*answers_of(ids), *task.catalogue.answers])):
        shown = shorten_list([repr(names.get(label, label)) for label in lost.tolist()])
        raise ValueError(
            f"every row of {shown} comes again under another label; expected one label for a row"
        )

    # The ledger may hold one key at several places, and each of them must be in the right class.
    places = ledger.find(batch.keys)
    held = np.flatnonzero(ledger.alive & np.isin(ledger.keys, batch.keys))
    wanted = answers_of(ids[last_in_batch(ledger.keys[held])])
    misplaced = ledger.keys[held[answers_of(ledger.labels[held]) != wanted]]
    is_in_class = (places >= 0) & ~np.isin(batch.keys, misplaced)
    task.copies = int(is_in_class.sum())
    task.before = _update_moved_files(state, batch, places, is_in_class)
    if is_in_class.all():
        return task.before

    ledger = task.before.ledger
    incoming = np.setdiff1d(batch.keys, batch.keys[is_in_class])
    replaced = np.flatnonzero(ledger.alive & np.isin(ledger.keys, incoming))
    emptied = refit.find_empty_classes(ledger.without(replaced), ledger.labels[replaced])
    emptied = np.setdiff1d(emptied, ids)
    batch = batch[~is_in_class]
    learned_ids = torch.from_numpy(_choose_logits(state, batch, ids[~is_in_class])).to(task.device)
    state = task.learn(
        batch, learned_ids, names, discovered, replaced, empties_classes=len(emptied) > 0
    )
    if len(emptied):
        state = refit.remove_rows(task.settings, state, NO_PLACES, emptied, task.ranks)
    return state


def _update_moved_files(
    state: State, batch: KeyedRows, places: np.ndarray, is_in_class: np.ndarray
) -> State:
    """Returns the state in which each held row whose file is gone has its path in the batch."""
    files = state.ledger.files
    with_file = np.flatnonzero(is_in_class & np.not_equal(batch.files, np.array(None)))
    new_paths = {
        places[row]: batch.files[row]
        for row in with_file
        if not os.path.exists(files[places[row]] or "")  # noqa: PTH110
    }
    if not new_paths:
        return state
    ledger = state.ledger.with_files(
        np.array([*new_paths]), np.array([*new_paths.values()], object)
    )
    # The rows are now in another order, so a refit would round differently.
    return replace(state, ledger=ledger, is_whole=False)


def _choose_logits(state: State, batch: KeyedRows, ids: np.ndarray) -> np.ndarray:
    """Returns each row's learned id. A row of a merged class goes to the nearest of its logits."""
    learned, answers = np.array(state.catalogue.learned), np.array(state.catalogue.answers)
    chosen = ids.copy()
    for merged in np.intersect1d(ids, answers[answers != learned]):
        logits = state.model.outputs(batch.rows[torch.from_numpy(ids == merged)]).logits
        columns = np.flatnonzero(answers == merged)
        chosen[ids == merged] = learned[columns][logits.numpy(force=True)[:, columns].argmax(1)]
    return chosen


def set_aside(task: Task, state: State, batch: KeyedRows, labels: np.ndarray | int) -> State:
    """Returns the state with these rows in no class, under the label POOL, JUNK or REJECTED."""
    if len(batch) == 0:
        return state
    distinct = np.sort(np.unique(batch.keys, return_index=True)[1])
    state = remove_keys(task, state, batch.keys)
    labels = np.full(len(batch), labels)[distinct]
    return replace(
        state, ledger=state.ledger.with_rows(batch[distinct], labels, state.ledger.next_batch)
    )


def remove_keys(task: Task, state: State, keys: np.ndarray) -> State:
    """Returns the state without the rows that have these ids."""
    places = np.flatnonzero(state.ledger.alive & np.isin(state.ledger.keys, keys))
    state = replace(state, fresh=state.fresh.without(keys))
    return refit.remove_rows(task.settings, state, places, NO_PLACES, task.ranks)


def _as_row_ids(rows: Inputs) -> np.ndarray | None:
    """Returns the input as row ids if it is one axis of whole numbers, and None otherwise."""
    if isinstance(rows, list | tuple) and not all(
        isinstance(row, int | np.integer) for row in rows
    ):
        return None
    if not isinstance(rows, list | tuple) and getattr(rows, "ndim", None) != 1:
        return None
    ids = np.asarray(rows.cpu() if isinstance(rows, torch.Tensor) else rows)
    return ids.astype(np.int64) if ids.dtype.kind in "iu" or not len(ids) else None


def find_held_keys(state: State, rows: Inputs, others: np.ndarray = NO_PLACES) -> np.ndarray:
    """Returns the ids of these rows or images.

    Raises:
        ValueError: If one is neither in the ledger nor among the ids `others`.
    """
    if (keys := _as_row_ids(rows)) is not None:
        names = [str(key) for key in keys]
    else:
        source = open_source(rows)
        parts = read_rows(source, state.framing, None)
        keys = np.concatenate([hash_rows(part.values) for part in parts])
        names = source.files or [f"row {row}" for row in range(len(keys))]
    is_missing = (state.ledger.find(keys) < 0) & ~np.isin(keys, others)
    if missing := [names[row] for row in np.flatnonzero(is_missing)]:
        raise ValueError(f"the learner does not hold these: {shorten_list(missing)}")
    return keys


def read_given_rows(state: State, rows: Inputs) -> KeyedRows:
    """Returns the rows that a user gave: as images, as embeddings, or by the ids of held rows."""
    if _as_row_ids(rows) is None:
        return read_keyed(open_source(rows), state)
    return fetch_held_rows(state, find_held_keys(state, rows))


def fetch_held_rows(state: State, keys: np.ndarray) -> KeyedRows:
    """Returns the ledger's rows with these ids. Pixels that were not kept are read from files."""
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
    reread = read_keyed(ItemsSource(files), state)
    if changed := reread.files[reread.keys != keys[~is_kept]].tolist():
        raise ValueError(
            f"these files have changed since they were learned: {shorten_list(changed)}"
        )
    return KeyedRows.join([kept, reread])[(~is_kept).argsort(kind="stable").argsort()]
