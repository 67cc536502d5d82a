"""From a discovery and what a person made of it, to the next state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ucl_fast.data.base import Source
from ucl_fast.data.rows import Progress
from ucl_fast.learner.edits import relabel as corrections
from ucl_fast.learner.edits.classes import classes_text
from ucl_fast.learner.edits.learn import check_start_without_labels
from ucl_fast.learner.edits.pool import pooled
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.labels.reading import verdict_ids
from ucl_fast.learner.novelty import discover as discovering
from ucl_fast.learner.novelty.discover import Discovery, Options
from ucl_fast.learner.state.ledger import JUNK, POOL, REJECTED, Index
from ucl_fast.learner.state.snapshot import Snapshot
from ucl_fast.learner.state.state import State
from ucl_fast.learner.tasks import Task, blank_state
from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import Array, as_tensor, check_count
from ucl_fast.training.ranks import Ranks


@dataclass
class Verdict:
    """A label for some rows, by their ids."""

    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    names: dict[int, str] = field(default_factory=dict)

    def set(self, keys: Any, ids: Any) -> None:
        """In place of what these rows had."""
        others = ~np.isin(self.keys, keys := np.asarray(keys, np.int64))
        self.keys = np.concatenate([self.keys[others], keys])
        self.ids = np.concatenate([self.ids[others], np.full(len(keys), ids, np.int64)])

    def of(self, keys: Any, default: Any) -> np.ndarray:
        places = Index(self.keys)(np.asarray(keys, np.int64))
        return np.where(places >= 0, np.append(self.ids, 0)[places], default)


def discover(
    engine: Engine, source: Source, options: Options, progress: Progress | None, ranks: Ranks
) -> Discovery:
    """Discovers in a batch. A new learner gets its network here, which the features come from."""
    if (state := engine.learned) and state.catalogue.learned:
        scorer = engine.scorer()
        return discovering.discover(scorer.state, scorer, source, options, progress, ranks)
    check_start_without_labels(engine.settings)
    if state:
        return discovering.discover(state, None, source, options, progress, ranks)
    if len(source) == 0:
        raise ValueError("batch is empty; a new learner expects at least one image")
    with engine.turn:
        if engine.learned:  # another thread came first
            return discover(engine, source, options, progress, ranks)
        blank = blank_state(engine.settings, source, engine.device)
        found = discovering.discover(blank, None, source, options, progress, ranks)
        engine.change(lambda: Outcome(blank, None))
    return found


def accept(
    engine: Engine,
    found: Discovery,
    classes: Iterable[int] | None,
    labels: Array | None,
    corrected: Mapping[int, int | str],
    names: Mapping[int, str],
    progress: Progress | None,
) -> Outcome:
    """Returns the next state, and a task whose `ids` are the classes of the batch's rows."""
    check_discovery(found, state := engine.begun)
    verdict = verdict_on(found, state, classes, labels, corrected, names)
    return _accepted(engine, found, verdict, progress)


def accept_exactly(
    engine: Engine, found: Discovery, labels: Mapping[int, int | str], names: Mapping[int, str]
) -> Outcome:
    """Gives these rows these labels, which may be REJECTED, and pools the batch's other rows.

    Unlike `accept`, it infers nothing about a row that is not listed.
    """
    check_discovery(found, state := engine.begun)
    given = [POOL if label == REJECTED else label for label in labels.values()]
    columns = {"labels": (given, len(given))}
    (ids,), new_names = verdict_ids(columns, state.catalogue, found.new_classes, names)
    ids[[label == REJECTED for label in labels.values()]] = REJECTED
    verdict = Verdict(np.array([*labels], np.int64), ids, new_names | dict(names))
    return _accepted(engine, found, verdict, None)


def without_removed(now: Snapshot, found: Discovery) -> Discovery:
    """Returns the discovery with the rows that were removed since it was made marked as erased."""
    later = now.history[max(0, len(now.history) - (now.n_changes - found._n_changes)) :]
    removed = np.concatenate([np.empty(0, np.int64), *(past.removed for past in later)])
    return replace(found, _erased=(*found._erased, *removed.tolist())) if len(removed) else found


def _accepted(
    engine: Engine, found: Discovery, verdict: Verdict, progress: Progress | None
) -> Outcome:
    engine.check_room(len({*verdict.ids[verdict.ids >= 0]} - engine.begun.catalogue.taken))
    after = applied(task := engine.task(progress), without_removed(engine.now, found), verdict)
    task.ids = torch.from_numpy(given_labels(found, after))
    what = f"accept {len(task.ids)} rows: {classes_text(task, after)}"
    return Outcome(after, what, task, remembered=(found.token,))


def reject(engine: Engine, found: Discovery, classes: Iterable[int], junk: bool) -> Outcome:
    check_discovery(found, state := engine.begun)
    chosen, verdict = chosen_classes(found, classes), verdict_on(found, state, [], None, {}, {})
    keys = np.array([key for c in chosen for key in found.groups[c].rows], np.int64)
    verdict.set(np.setdiff1d(keys, verdict.keys), JUNK if junk else REJECTED)
    what = f"reject the proposed {chosen}" + " as junk" * junk
    after = applied(engine.task(None), without_removed(engine.now, found), verdict)
    return Outcome(after, what, remembered=(found.token,))


def remember(engine: Engine, found: Discovery) -> Outcome:
    """Puts a discovery's batch in the pool and learns nothing, however old the discovery is."""
    rows = discovering.batch_rows(without_removed(engine.now, found))
    after = pooled(engine.task(None), engine.begun, rows)
    return Outcome(after, f"remember {len(rows)} rows", remembered=(found.token,))


def check_discovery(found: Discovery, state: State) -> None:
    if not isinstance(found, Discovery):
        raise TypeError(f"found is a {type(found).__name__}; expected the result of discover")
    if not discovering.is_current(found, state):
        raise ValueError(
            "this discovery is another learner's, or classes were learned or dropped since; "
            "discover again"
        )
    if discovering.token_of(found) != found.token:
        raise ValueError(
            "the discovery's groups, members, new_classes or is_novel were changed; change its "
            "labels in their place, or give accept labels= or classes="
        )


def chosen_classes(found: Discovery, classes: Iterable[int] | None) -> list[int]:
    if not isinstance(classes, Iterable | None):
        raise TypeError(f"classes is {classes!r}; expected a list of proposed ids")
    if classes is None:
        return found.new_classes
    chosen = [check_count(label, "classes", least=0) for label in classes]
    if unknown := [label for label in chosen if label not in found.groups]:
        raise ValueError(f"classes has {unknown}; the proposed ones are {found.new_classes}")
    return chosen


def verdict_on(
    found: Discovery,
    state: State,
    classes: Iterable[int] | None,
    labels: Array | None,
    own: Mapping[int, int | str],
    names: Mapping[int, str],
) -> Verdict:
    """The chosen proposals, under the edits to the batch's rows, under the corrections `own`."""
    chosen, proposed = chosen_classes(found, classes), np.asarray(found._labels)
    n, ledger = len(proposed), state.ledger
    columns = {
        "the discovery's labels": (found.labels, n),
        "labels": ([], 0) if labels is None else (labels, n),
        "the discovery's corrections": ([*found.corrections.values()], len(found.corrections)),
        "corrections": ([*own.values()], len(own)),
    }
    ids, new_names = verdict_ids(
        columns, state.catalogue, found.new_classes, names, {*proposed.tolist()}
    )
    edited, given, noted, corrected = ids
    verdict, is_edit = Verdict(names=new_names | dict(names)), edited != proposed
    if labels is not None and (is_edit & (edited != given)).any():
        raise ValueError("the discovery's labels were edited, and labels differs; give one of them")

    unasked = labels is not None and classes is None  # then a proposal needs a row of the batch
    groups = {c: found.groups[c].rows for c in chosen if found.members[c] or not unasked}
    keys = np.array([key for rows in groups.values() for key in rows], np.int64)
    is_open = np.isin(ledger.labels_of(keys), [POOL] if classes is None else [POOL, REJECTED])
    verdict.set(keys[is_open], np.repeat([*groups], [*map(len, groups.values())])[is_open])
    if labels is not None:
        left_out = (given == proposed) & np.isin(given, np.setdiff1d(found.new_classes, chosen))
        stays = (given == POOL) & (ledger.labels_of(found.rows) != POOL)
        verdict.set(found.rows[~left_out & ~stays], given[~left_out & ~stays])
    verdict.set(found.rows[is_edit], edited[is_edit])
    verdict.set(_row_ids(found.corrections), noted)
    if labels is not None or is_edit.any() or found.corrections:
        _follow_the_batch(found, state, verdict)
    verdict.set(_row_ids(own), corrected)
    if (verdict.ids == POOL).any():
        for group in found.groups.values():
            is_out = verdict.of(group.rows, 0) == POOL
            if is_out.mean() > 0.5:
                verdict.set(np.array(group.rows)[is_out], REJECTED)
    return verdict


def _row_ids(labels: Mapping[Any, Any]) -> np.ndarray:
    return np.array(
        [check_count(key, "a row id in corrections", least=0) for key in labels], np.int64
    )


def _follow_the_batch(found: Discovery, state: State, verdict: Verdict) -> None:
    """Where most of a proposal's rows in the batch got other labels, those in the pool go along."""

    def units(keys: np.ndarray) -> Any:
        rows = discovering.rows_of(found, state, keys)
        return discovering.metric(state).embed(state.model.encoder.features_of(rows))

    for label, group in found.groups.items():
        shown = found.rows[found.members[label]]
        others = np.setdiff1d(group.rows, [*shown, *found.corrections])
        others = others[state.ledger.labels_of(others) == POOL]
        if (
            len(shown)
            and len(others)
            and ((theirs := verdict.of(shown, label)) != label).mean() > 0.5
        ):
            nearest = assign(units(others), units(shown), backend="auto")[0]
            verdict.set(others, theirs[nearest.numpy(force=True)])


def applied(task: Task, found: Discovery, verdict: Verdict) -> State:
    """The batch's other rows go to the pool."""
    is_left = ~np.isin(verdict.keys, discovering.gone_rows(found, task.before))
    state, keys, ids = task.before, verdict.keys[is_left], verdict.ids[is_left]
    valid = {*state.catalogue.taken, *found.new_classes, *verdict.names}
    if gone := {*ids[ids >= 0].tolist()} - valid:
        raise ValueError(f"the classes {sorted(gone)} have gone since this discovery was made")
    if unused := sorted({*verdict.names} - {*ids.tolist(), *state.catalogue.answers}):
        raise ValueError(f"names has {unused}, which no row is learned as")
    is_change = (ids >= 0) | (state.ledger.labels_of(keys) != ids)
    # In the batch's order, so that the same rows give the same learner however they were chosen.
    order = Index(found.rows)(keys).argsort(kind="stable")
    learned, aside = order[ids[order] >= 0], order[(is_change & (ids < 0))[order]]
    loose = discovering.keyed_rows(found, state, keys[aside])
    if len(learned):
        rows = discovering.keyed_rows(found, state, keys[learned])
        state = corrections.taught(task, rows, ids[learned], {}, discovered={*ids.tolist()})
    catalogue = state.catalogue
    for number, name in verdict.names.items():
        catalogue = catalogue.renamed(catalogue.find(number), name)
    state = corrections.set_aside(task, replace(state, catalogue=catalogue), loose, ids[aside])
    return replace(pooled(task, state, discovering.batch_rows(found)), accepted=found.token)


def given_labels(found: Discovery, state: State) -> np.ndarray:
    """Each row's class after `applied`: -1 for a row of a proposal that was left out."""
    proposed = as_tensor(found._labels, "labels").numpy()
    held = state.ledger.labels_of(found.rows)
    usual = np.where(np.isin(proposed, found.new_classes) | (held < POOL), -1, proposed)
    return np.where(held >= 0, state.catalogue.answers_of(held), usual)
