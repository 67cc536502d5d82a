"""Learning an input: under its labels, or as a number of classes that are found in it."""

import numpy as np
import torch

from ucl_fast.data.base import Source
from ucl_fast.data.rows import Progress
from ucl_fast.learner.edits import relabel as corrections
from ucl_fast.learner.edits.classes import classes_text
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.labels.reading import predicted_ids, task_ids
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.state import State
from ucl_fast.learner.tasks import Task
from ucl_fast.ops.inputs import Array, check_count
from ucl_fast.training.trainer import CheckpointSink


def learn(
    engine: Engine,
    source: Source,
    labels: Array | None,
    n_classes: int | None,
    progress: Progress | None,
    keeper: CheckpointSink | None = None,
) -> Outcome:
    """Returns the next state, and a task whose `ids` are the classes of all the source's rows."""
    if labels is not None and n_classes is not None:
        raise ValueError("expected either labels or n_classes, and not both")
    if len(source) == 0:
        raise ValueError("images is empty; expected at least one image")
    if n_classes is None:
        state, task, keys = _with_labels(engine, source, labels, progress, keeper)
    else:
        state, task, keys = _with_no_labels(engine, source, n_classes, progress, keeper)
    ids = state.catalogue.answers_of(state.ledger.labels_of(keys)).clip(-1)
    task.ids = torch.from_numpy(ids).to(engine.device)
    return Outcome(state, f"learn {len(source)} rows: {classes_text(task, state)}", task)


def check_start_without_labels(settings: Settings) -> None:
    if settings.class_names:
        raise ValueError(
            "the learner has seen no row of the classifier's classes, so it cannot tell what "
            "is new; call learn(images) with some usual ones"
        )
    if not settings.keeps_features:
        raise ValueError(
            "the first task needs labels, since the backbone is to be trained on it; a start "
            "with none needs embeddings or a frozen backbone"
        )


def _with_labels(
    engine: Engine,
    source: Source,
    labels: Array | None,
    progress: Progress | None,
    keeper: CheckpointSink | None,
) -> tuple[State, Task, np.ndarray]:
    catalogue = engine.catalogue
    ids, names = task_ids(source, labels, catalogue)
    if ids is not None:
        if (ids < 0).all():
            raise ValueError("no image is in a class's folder; expected at least one")
        engine.check_room(len({*np.unique(ids[ids >= 0]).tolist()} - catalogue.taken))
    task = engine.task(progress, source, keeper)
    if classifier := task.before.classifier:  # so that one that does not fit fails early
        classifier.logits(source, slice(1), task.before.framing)
    seen = task.read(source)
    if ids is None:
        own = torch.from_numpy(predicted_ids(task.before, source, seen)).to(engine.device)
        ids = engine.ranks.agree(own).numpy(force=True)
    return corrections.taught(task, seen[ids >= 0], ids[ids >= 0], names), task, seen.keys


def _with_no_labels(
    engine: Engine,
    source: Source,
    n_classes: int,
    progress: Progress | None,
    keeper: CheckpointSink | None,
) -> tuple[State, Task, np.ndarray]:
    """Clusters the rows that are in no class. The others stay in theirs."""
    if not engine.catalogue.learned:
        check_start_without_labels(engine.settings)
    if check_count(n_classes, "n_classes") > len(source):
        raise ValueError(f"n_classes is {n_classes}; expected at most the {len(source)} images")
    engine.check_room(n_classes)
    task = engine.task(progress, source, keeper)
    seen, ledger = task.read(source), task.before.ledger
    is_new = ledger.labels_of(seen.keys) < 0
    task.copies = int((~is_new).sum())
    if is_new.sum() < max(n_classes, task.copies):
        raise ValueError(
            f"{task.copies} of the {len(source)} images are in classes already; to group those "
            "anew, split or drop their classes, and give learn only the others"
        )
    loose = np.flatnonzero(ledger.alive & np.isin(ledger.keys, seen.keys[is_new]))
    return task.learn(seen[is_new], int(n_classes), {}, leaving=loose), task, seen.keys
