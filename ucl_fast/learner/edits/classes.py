"""These edits change classes and rows at a user's request. Each is one step of the history."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ucl_fast.data.base import shorten_list
from ucl_fast.data.open import Inputs
from ucl_fast.data.progress import Progress
from ucl_fast.learner.edits import relabel
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.labels.pseudo_labels import cluster
from ucl_fast.learner.labels.reading import spelling_of
from ucl_fast.learner.state import refit
from ucl_fast.learner.state.classifier_classes import check_droppable
from ucl_fast.learner.state.ledger import JUNK, NO_PLACES
from ucl_fast.learner.state.state import State
from ucl_fast.learner.tasks import Task
from ucl_fast.ops.inputs import check_count


def new_classes(task: Task, after: State) -> list[int]:
    """Returns the ids of the classes that the task added."""
    return sorted({*after.catalogue.learned} - {*task.catalogue.learned})


def describe_class_changes(task: Task, after: State) -> str:
    """Returns the history's text on which classes a task added, and which it left with no row."""
    text = "no new class"
    if new := new_classes(task, after):
        text = f"new {'classes' if len(new) > 1 else 'class'} {shorten_list([*map(str, new)], 10)}"
    if emptied := sorted({*task.catalogue.answers} - {*after.catalogue.answers}):
        text += f"; emptied {_list_classes(task.before, *emptied)}"
    return text


def _list_classes(state: State, *ids: int) -> str:
    """Returns text that lists these classes by id, with any names in brackets."""
    names = dict(state.catalogue.names)
    return shorten_list([f"{n} ({names[n]})" if n in names else str(n) for n in ids], 10)


def _learned_ids(state: State, ids: Sequence[int]) -> np.ndarray:
    """Returns the learned ids of all logits that predict these classes, merged ones included."""
    return np.array(state.catalogue.learned)[np.isin(state.catalogue.answers, ids)]


def rename_class(engine: Engine, label: int | str, name: str) -> Outcome:
    state = engine.state
    number = state.catalogue.find(label)
    renamed = replace(state, catalogue=state.catalogue.renamed(number, name))
    return Outcome(renamed, f"name class {_list_classes(state, number)}: {name}")


def merge_classes(engine: Engine, label: int | str, others: Sequence[int | str]) -> Outcome:
    state, catalogue = engine.state, engine.state.catalogue
    kept, merged = catalogue.find(label), {*map(catalogue.find, others)}
    if not (sources := sorted(merged - {kept})):
        raise ValueError(f"only the class {label!r} was given; expected two or more to merge")
    what = f"merge {_list_classes(state, *sources)} into {_list_classes(state, kept)}"
    return Outcome(replace(state, catalogue=catalogue.merged(kept, merged)), what)


def drop_classes(engine: Engine, labels: Sequence[int | str]) -> Outcome:
    check_droppable(engine.catalogue, labels)
    state = engine.state
    if not (ids := sorted({*map(state.catalogue.find, labels)})):
        return Outcome(state, None)
    learned = _learned_ids(state, ids)
    after = refit.remove_rows(engine.settings, state, NO_PLACES, learned, engine.ranks)
    removed = state.ledger.keys[state.ledger.places(learned)]
    return Outcome(after, f"drop {_list_classes(state, *ids)}", removed=(removed,))


def split_class(
    engine: Engine, label: int | str, n_classes: int, progress: Progress | None
) -> Outcome:
    """Clusters a class. The outcome's task has its rows' new classes, in the ledger's order."""
    state, number = engine.state, engine.state.catalogue.find(label)
    ledger, count = state.ledger, check_count(n_classes, "n_classes", least=2)
    places = ledger.places(_learned_ids(state, [number]))
    # A row can be clustered only if its values are stored, or if its file can be read again.
    places = places[ledger.has_values[places] | ledger.files[places].astype(bool)]
    if len(places) < count:
        raise ValueError(f"n_classes is {count}; the class has only {len(places)} rows to split")
    batch, task = relabel.fetch_held_rows(state, ledger.keys[places]), engine.task(progress)
    engine.check_room(count - 1)
    features = state.model.encoder.features_of(batch.rows, engine.ranks)
    clusters = cluster(engine.settings.clusterer, features, count, engine.settings.seed)
    parts = engine.ranks.agree(clusters).numpy(force=True)
    # The largest cluster has the rank 0, and keeps the class's id.
    size_ranks = (-np.bincount(parts)).argsort(kind="stable").argsort()[parts]
    ids = np.where(size_ranks == 0, number, state.catalogue.next_id + size_ranks - 1)
    new = ids[size_ranks > 0]
    after = relabel.add_rows(task, batch[size_ranks > 0], new, {}, {*new.tolist()})
    task.ids = torch.from_numpy(ids)
    return Outcome(after, f"split {_list_classes(state, number)} in {count}", task)


def move_rows(engine: Engine, rows: Inputs, label: int | str, progress: Progress | None) -> Outcome:
    """Puts rows in a known class, or in a new one if `label` is a name that no class has."""
    state, catalogue = engine.state, engine.state.catalogue
    label = spelling_of(catalogue).read_name(label) if isinstance(label, str) else label
    number = catalogue.next_id if isinstance(label, str) else catalogue.find(label)
    names = {}
    if isinstance(label, str):
        # `renamed` refuses an empty name.
        names = dict(replace(catalogue, names=()).renamed(number, label).names)
    engine.check_room(len(names))
    batch = relabel.read_given_rows(state, rows)
    after = relabel.add_rows(engine.task(progress), batch, np.full(len(batch), number), names)
    return Outcome(after, f"move {len(batch)} rows to {_list_classes(after, number)}")


def forget_rows(engine: Engine, rows: Inputs, junk: bool) -> Outcome:
    """Deletes rows from the ledger, or with `junk` keeps them under that label."""
    state, task = engine.started_state, engine.task(None)
    if junk:
        batch = relabel.read_given_rows(state, rows)
        after = relabel.set_aside(task, state, batch, JUNK)
        return Outcome(after, f"mark {len(batch)} rows as junk")
    if not len(keys := relabel.find_held_keys(state, rows, state.fresh.keys.numpy())):
        return Outcome(state, None)
    after = relabel.remove_keys(task, state, keys)
    return Outcome(after, f"remove {len(keys)} rows", removed=(keys,))
