"""These edits apply a discovery to a learner, together with the labels that a user gave it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.progress import Progress
from ucl_fast.learner.edits import relabel
from ucl_fast.learner.edits.classes import describe_class_changes
from ucl_fast.learner.edits.pool import add_to_pool
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.labels.reading import read_verdict_ids
from ucl_fast.learner.novelty.discovery import (
    Discovery,
    batch_rows,
    check_discovery,
    fetch_keyed_rows,
    fetch_rows,
    find_erased_rows,
    metric_head,
)
from ucl_fast.learner.state.ledger import JUNK, POOL, REJECTED, KeyIndex
from ucl_fast.learner.state.snapshot import Snapshot
from ucl_fast.learner.state.state import State
from ucl_fast.learner.tasks import Task
from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import Array, as_tensor, check_count


@dataclass
class Verdict:
    """A verdict gathers the final label of each row that is to be learned or set aside."""

    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """These are the rows' ids."""
    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """Each row has a class id, or POOL, JUNK or REJECTED."""
    names: dict[int, str] = field(default_factory=dict)
    """These classes are to get these names."""

    def set(self, keys: Any, ids: Any) -> None:
        """Gives these rows these labels, in place of any that they had."""
        keys = np.asarray(keys, np.int64)
        others = ~np.isin(self.keys, keys)
        self.keys = np.concatenate([self.keys[others], keys])
        self.ids = np.concatenate([self.ids[others], np.full(len(keys), ids, np.int64)])

    def get(self, keys: Any, default: Any) -> np.ndarray:
        """Returns the label of each of these rows, or `default` for one that has none."""
        places = KeyIndex(self.keys)(np.asarray(keys, np.int64))
        return np.where(places >= 0, np.append(self.ids, 0)[places], default)


def accept_discovery(
    engine: Engine,
    found: Discovery,
    classes: Iterable[int] | None,
    labels: Array | None,
    corrections: Mapping[int, int | str],
    names: Mapping[int, str],
    progress: Progress | None,
) -> Outcome:
    """Learns the chosen proposals. The outcome's task has the class of each of the batch's rows."""
    check_discovery(found, state := engine.started_state)
    verdict = _build_verdict(found, state, classes, labels, corrections, names)
    return _learn_verdict(engine, found, verdict, progress)


def accept_exactly(
    engine: Engine, found: Discovery, labels: Mapping[int, int | str], names: Mapping[int, str]
) -> Outcome:
    """Gives these rows these labels, which may be REJECTED, and pools the batch's other rows.

    Unlike `accept_discovery`, it infers nothing about a row that is not listed.
    """
    check_discovery(found, state := engine.started_state)
    # Users cannot give REJECTED as a label, so it is read as POOL and then put back.
    given = [POOL if label == REJECTED else label for label in labels.values()]
    columns = {"labels": (given, len(given))}
    (ids,), new_names = read_verdict_ids(columns, state.catalogue, found.new_classes, names)
    ids[[label == REJECTED for label in labels.values()]] = REJECTED
    verdict = Verdict(np.array([*labels], np.int64), ids, new_names | dict(names))
    return _learn_verdict(engine, found, verdict, None)


def mark_removed_rows(now: Snapshot, found: Discovery) -> Discovery:
    """Returns the discovery with the rows that were removed after it marked as erased."""
    n_changes_since = now.n_changes - found._n_changes
    later = now.history[max(0, len(now.history) - n_changes_since) :]
    removed = np.concatenate([np.empty(0, np.int64), *(entry.removed for entry in later)])
    return replace(found, _erased=(*found._erased, *removed.tolist())) if len(removed) else found


def _learn_verdict(
    engine: Engine, found: Discovery, verdict: Verdict, progress: Progress | None
) -> Outcome:
    """Applies the verdict, and returns that as an "accept" step of the history."""
    new_classes = {*verdict.ids[verdict.ids >= 0]} - engine.started_state.catalogue.taken
    engine.check_room(len(new_classes))
    task = engine.task(progress)
    after = _apply_verdict(task, mark_removed_rows(engine.snapshot, found), verdict)
    task.ids = torch.from_numpy(_final_labels(found, after))
    what = f"accept {len(task.ids)} rows: {describe_class_changes(task, after)}"
    return Outcome(after, what, task, remembered=(found.token,))


def reject_proposals(
    engine: Engine, found: Discovery, classes: Iterable[int], junk: bool
) -> Outcome:
    """Marks the rows of these proposals as rejected or junk. The user's own edits still apply."""
    check_discovery(found, state := engine.started_state)
    chosen = check_chosen_classes(found, classes)
    verdict = _build_verdict(found, state, classes=[], labels=None, corrections={}, names={})
    keys = np.array([key for label in chosen for key in found.groups[label].rows], np.int64)
    verdict.set(np.setdiff1d(keys, verdict.keys), JUNK if junk else REJECTED)
    what = f"reject the proposed {chosen}" + (" as junk" if junk else "")
    after = _apply_verdict(engine.task(None), mark_removed_rows(engine.snapshot, found), verdict)
    return Outcome(after, what, remembered=(found.token,))


def pool_batch(engine: Engine, found: Discovery) -> Outcome:
    """Puts a discovery's batch in the pool and learns nothing, however old the discovery is."""
    rows = batch_rows(mark_removed_rows(engine.snapshot, found))
    after = add_to_pool(engine.task(None), engine.started_state, rows)
    return Outcome(after, f"remember {len(rows)} rows", remembered=(found.token,))


def check_chosen_classes(found: Discovery, classes: Iterable[int] | None) -> list[int]:
    """Returns the `classes` argument as a checked list of proposed ids. None chooses all."""
    if not isinstance(classes, Iterable | None):
        raise TypeError(f"classes is {classes!r}; expected a list of proposed ids")
    if classes is None:
        return found.new_classes
    chosen = [check_count(label, "classes", least=0) for label in classes]
    if unknown := [label for label in chosen if label not in found.groups]:
        raise ValueError(f"classes has {unknown}; the proposed ones are {found.new_classes}")
    return chosen


def _build_verdict(
    found: Discovery,
    state: State,
    classes: Iterable[int] | None,
    labels: Array | None,
    corrections: Mapping[int, int | str],
    names: Mapping[int, str],
) -> Verdict:
    """Combines all that the user said about a discovery into one label for each row.

    Each of these overrides those before it: the chosen proposals, `labels`, edits to
    `found.labels`, `found.corrections`, and `corrections`.
    """
    chosen, proposed = check_chosen_classes(found, classes), np.asarray(found._proposed_labels)
    n_rows, ledger = len(proposed), state.ledger
    columns = {
        "the discovery's labels": (found.labels, n_rows),
        "labels": ([], 0) if labels is None else (labels, n_rows),
        "the discovery's corrections": ([*found.corrections.values()], len(found.corrections)),
        "corrections": ([*corrections.values()], len(corrections)),
    }
    ids, new_names = read_verdict_ids(
        columns, state.catalogue, found.new_classes, names, {*proposed.tolist()}
    )
    edited, given, found_corrections, given_corrections = ids
    verdict, is_edit = Verdict(names=new_names | dict(names)), edited != proposed
    if labels is not None and (is_edit & (edited != given)).any():
        raise ValueError("the discovery's labels were edited, and labels differs; give one of them")

    # `labels` alone says nothing of a proposal that lies wholly in the pool, so that is left out.
    if labels is not None and classes is None:
        groups = {label: found.groups[label].rows for label in chosen if found.members[label]}
    else:
        groups = {label: found.groups[label].rows for label in chosen}
    keys = np.array([key for rows in groups.values() for key in rows], np.int64)
    group_labels = np.repeat([*groups], [*map(len, groups.values())])
    # Rejected rows are learned only if their proposal was chosen by its id.
    is_open = np.isin(ledger.labels_of(keys), [POOL] if classes is None else [POOL, REJECTED])
    verdict.set(keys[is_open], group_labels[is_open])
    if labels is not None:
        is_unchosen = (given == proposed) & np.isin(given, np.setdiff1d(found.new_classes, chosen))
        # A -1 does not take a row out of the class, or the junk, that it is in already.
        is_placed = (given == POOL) & (ledger.labels_of(found.rows) != POOL)
        applies = ~is_unchosen & ~is_placed
        verdict.set(found.rows[applies], given[applies])
    verdict.set(found.rows[is_edit], edited[is_edit])
    verdict.set(_row_ids(found.corrections), found_corrections)
    if labels is not None or is_edit.any() or found.corrections:
        _relabel_pooled_members(found, state, verdict)
    verdict.set(_row_ids(corrections), given_corrections)
    if (verdict.ids == POOL).any():
        # A proposal with -1 for most of its rows counts as rejected.
        for group in found.groups.values():
            is_out = verdict.get(group.rows, 0) == POOL
            if is_out.mean() > 0.5:
                verdict.set(np.array(group.rows)[is_out], REJECTED)
    return verdict


def _row_ids(labels: Mapping[Any, Any]) -> np.ndarray:
    """Returns the checked keys of a mapping of corrections."""
    return np.array(
        [check_count(key, "a row id in corrections", least=0) for key in labels], np.int64
    )


def _relabel_pooled_members(found: Discovery, state: State, verdict: Verdict) -> None:
    """Extends the user's labels from a proposal's rows in the batch to its rows in the pool.

    If most of those in the batch got other labels, each pooled row takes that of the nearest one.
    """

    def embed(keys: np.ndarray) -> Tensor:
        features = state.model.encoder.features_of(fetch_rows(found, state, keys))
        return metric_head(state).embed(features)

    for label, group in found.groups.items():
        in_batch = found.rows[found.members[label]]
        in_pool = np.setdiff1d(group.rows, [*in_batch, *found.corrections])
        in_pool = in_pool[state.ledger.labels_of(in_pool) == POOL]
        if not len(in_batch) or not len(in_pool):
            continue
        batch_labels = verdict.get(in_batch, label)
        if (batch_labels != label).mean() > 0.5:
            nearest = assign(embed(in_pool), embed(in_batch), backend="auto")[0]
            verdict.set(in_pool, batch_labels[nearest.numpy(force=True)])


def _apply_verdict(task: Task, found: Discovery, verdict: Verdict) -> State:
    """Returns the state with the verdict applied, and the batch's other rows in the pool."""
    exists = ~np.isin(verdict.keys, find_erased_rows(found, task.before))
    state, keys, ids = task.before, verdict.keys[exists], verdict.ids[exists]
    valid = {*state.catalogue.taken, *found.new_classes, *verdict.names}
    if gone := {*ids[ids >= 0].tolist()} - valid:
        raise ValueError(f"the classes {sorted(gone)} have gone since this discovery was made")
    if unused := sorted({*verdict.names} - {*ids.tolist(), *state.catalogue.answers}):
        raise ValueError(f"names has {unused}, which no row is learned as")
    is_change = (ids >= 0) | (state.ledger.labels_of(keys) != ids)
    # The batch's order is kept, so that the same rows give the same learner however they came.
    order = KeyIndex(found.rows)(keys).argsort(kind="stable")
    to_learn, to_set_aside = order[ids[order] >= 0], order[(is_change & (ids < 0))[order]]
    aside_rows = fetch_keyed_rows(found, state, keys[to_set_aside])
    if len(to_learn):
        rows = fetch_keyed_rows(found, state, keys[to_learn])
        state = relabel.add_rows(task, rows, ids[to_learn], {}, discovered={*ids.tolist()})
    catalogue = state.catalogue
    for number, name in verdict.names.items():
        catalogue = catalogue.renamed(catalogue.find(number), name)
    state = replace(state, catalogue=catalogue)
    state = relabel.set_aside(task, state, aside_rows, ids[to_set_aside])
    return replace(add_to_pool(task, state, batch_rows(found)), accepted=found.token)


def _final_labels(found: Discovery, state: State) -> np.ndarray:
    """Returns each batch row's class in `state`, or else its predicted class.

    A row gets -1 if it is an outlier, junk or rejected, or if its proposal was left out.
    """
    proposed = as_tensor(found._proposed_labels, "labels").numpy()
    held = state.ledger.labels_of(found.rows)
    unlearned = np.where(np.isin(proposed, found.new_classes) | (held < POOL), -1, proposed)
    return np.where(held >= 0, state.catalogue.answers_of(held), unlearned)
