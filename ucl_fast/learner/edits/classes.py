"""The changes that a person makes to classes and rows. Each returns one step of the history."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ucl_fast.data.base import some
from ucl_fast.data.open import Inputs
from ucl_fast.data.rows import Progress
from ucl_fast.learner.edits import relabel as corrections
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.labels.pseudo_labels import cluster
from ucl_fast.learner.labels.reading import spelling_of
from ucl_fast.learner.state import refit as upkeep
from ucl_fast.learner.state.classifier_classes import check_droppable
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.learner.state.state import State
from ucl_fast.learner.tasks import Task
from ucl_fast.ops.inputs import check_count


def new_classes(task: Task, after: State) -> list[int]:
    return sorted({*after.catalogue.learned} - {*task.catalogue.learned})


def classes_text(task: Task, after: State) -> str:
    """Says, for the history, which classes a task has made and which it has left with no row."""
    new = new_classes(task, after)
    text = f"new class{'es' * (len(new) > 1)} {some([*map(str, new)], 10)}"
    gone = sorted({*task.catalogue.answers} - {*after.catalogue.answers})
    return (text if new else "no new class") + f"; emptied {_shown(task.before, *gone)}" * bool(
        gone
    )


def _shown(state: State, *ids: int) -> str:
    names = dict(state.catalogue.names)
    return some([f"{n} ({names[n]})" if n in names else str(n) for n in ids], 10)


def _logits_of(state: State, ids: Sequence[int]) -> np.ndarray:
    return np.array(state.catalogue.learned)[np.isin(state.catalogue.answers, ids)]


def rename(engine: Engine, label: int | str, name: str) -> Outcome:
    state = engine.state
    number = state.catalogue.find(label)
    renamed = replace(state, catalogue=state.catalogue.renamed(number, name))
    return Outcome(renamed, f"name class {_shown(state, number)}: {name}")


def merge(engine: Engine, label: int | str, others: Sequence[int | str]) -> Outcome:
    state, catalogue = engine.state, engine.state.catalogue
    kept, gone = catalogue.find(label), {*map(catalogue.find, others)}
    if not gone - {kept}:
        raise ValueError(f"only the class {label!r} was given; expected two or more to merge")
    what = f"merge {_shown(state, *sorted(gone - {kept}))} into {_shown(state, kept)}"
    return Outcome(replace(state, catalogue=catalogue.merged(kept, gone)), what)


def drop(engine: Engine, labels: Sequence[int | str]) -> Outcome:
    check_droppable(engine.catalogue, labels)
    state = engine.state
    if not (ids := sorted({*map(state.catalogue.find, labels)})):
        return Outcome(state, None)
    logits = _logits_of(state, ids)
    left = upkeep.forgotten(engine.settings, state, corrections.NO_PLACES, logits, engine.ranks)
    removed = state.ledger.keys[state.ledger.places(logits)]
    return Outcome(left, f"drop {_shown(state, *ids)}", removed=(removed,))


def split(engine: Engine, label: int | str, n_classes: int, progress: Progress | None) -> Outcome:
    """The task's `ids` are those of the class's rows, in the order in which they were learned."""
    state, number = engine.state, engine.state.catalogue.find(label)
    ledger, count = state.ledger, check_count(n_classes, "n_classes", least=2)
    places = ledger.places(_logits_of(state, [number]))
    # Of images that were trained on and have no file, only the exemplars can be looked at again.
    places = places[ledger.has_values[places] | ledger.files[places].astype(bool)]
    if len(places) < count:
        raise ValueError(f"n_classes is {count}; the class has only {len(places)} rows to split")
    seen, task = corrections.held_rows(state, ledger.keys[places]), engine.task(progress)
    engine.check_room(count - 1)
    features = state.model.encoder.features_of(seen.rows, engine.ranks)
    found = cluster(engine.settings.clusterer, features, count, engine.settings.seed)
    parts = engine.ranks.agree(found).numpy(force=True)
    turns = (-np.bincount(parts)).argsort(kind="stable").argsort()[parts]
    ids = np.where(turns == 0, number, state.catalogue.next_id + turns - 1)
    new = ids[turns > 0]
    after = corrections.taught(task, seen[turns > 0], new, {}, {*new.tolist()})
    task.ids = torch.from_numpy(ids)
    return Outcome(after, f"split {_shown(state, number)} in {count}", task)


def move(engine: Engine, rows: Inputs, label: int | str, progress: Progress | None) -> Outcome:
    state, catalogue = engine.state, engine.state.catalogue
    label = spelling_of(catalogue).read_name(label) if isinstance(label, str) else label
    number = catalogue.next_id if isinstance(label, str) else catalogue.find(label)
    names = {}
    if isinstance(label, str):
        names = dict(replace(catalogue, names=()).renamed(number, label).names)
    engine.check_room(len(names))
    seen = corrections.given_rows(state, rows)
    after = corrections.taught(engine.task(progress), seen, np.full(len(seen), number), names)
    return Outcome(after, f"move {len(seen)} rows to {_shown(after, number)}")


def remove(engine: Engine, rows: Inputs, junk: bool) -> Outcome:
    state, task = engine.begun, engine.task(None)
    if junk:
        seen = corrections.given_rows(state, rows)
        after = corrections.set_aside(task, state, seen, JUNK)
        return Outcome(after, f"mark {len(seen)} rows as junk")
    if not len(keys := corrections.held_keys(state, rows)):
        return Outcome(state, None)
    after = corrections.without(task, state, keys)
    return Outcome(after, f"remove {len(keys)} rows", removed=(keys,))
