"""This edit learns an input, either under its labels or as a given number of new classes."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from ucl_fast.data.base import Source
from ucl_fast.data.progress import Progress
from ucl_fast.learner.edits import relabel
from ucl_fast.learner.edits.classes import describe_class_changes
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.labels.reading import predict_labels, read_task_ids
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.state import State
from ucl_fast.learner.tasks import Task
from ucl_fast.ops.inputs import Array, check_count
from ucl_fast.training.epochs import OnEpoch
from ucl_fast.training.trainer import CheckpointSink


def learn_source(
    engine: Engine,
    source: Source,
    labels: Array | None,
    n_classes: int | None,
    progress: Progress | None,
    checkpoints: CheckpointSink | None = None,
    on_epoch: OnEpoch | None = None,
) -> Outcome:
    """Learns the source. The outcome's task has the class of each of the source's rows."""
    if labels is not None and n_classes is not None:
        raise ValueError("expected either labels or n_classes, and not both")
    if len(source) == 0:
        raise ValueError("images is empty; expected at least one image")
    make_task = functools.partial(engine.task, progress, source, checkpoints, on_epoch)
    if n_classes is None:
        state, task, keys = _learn_labelled(engine, source, labels, make_task)
    else:
        state, task, keys = _learn_unlabelled(engine, source, n_classes, make_task)
    ids = state.catalogue.answers_of(state.ledger.labels_of(keys)).clip(-1)
    task.ids = torch.from_numpy(ids).to(engine.device)
    return Outcome(state, f"learn {len(source)} rows: {describe_class_changes(task, state)}", task)


def check_start_without_labels(settings: Settings) -> None:
    """Raises a ValueError if a learner with these settings needs labels for its first classes."""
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


def _learn_labelled(
    engine: Engine,
    source: Source,
    labels: Array | None,
    make_task: Callable[[], Task],
) -> tuple[State, Task, np.ndarray]:
    """Learns under the given labels, the source's own, or else the classifier's predictions.

    Returns:
        The next state, the task, and the id of each of the source's rows.
    """
    catalogue = engine.catalogue
    ids, names = read_task_ids(source, labels, catalogue)
    if ids is not None:
        if (ids < 0).all():
            raise ValueError("no image is in a class's folder; expected at least one")
        engine.check_room(len({*np.unique(ids[ids >= 0]).tolist()} - catalogue.taken))
    task = make_task()
    if classifier := task.before.classifier:
        # One row is tried now, so that a classifier that does not fit fails before the long read.
        classifier.logits(source, slice(1), task.before.framing)
    batch = task.read(source)
    if ids is None:
        predicted = torch.from_numpy(predict_labels(task.before, source, batch)).to(engine.device)
        ids = engine.ranks.agree(predicted).numpy(force=True)
    return relabel.add_rows(task, batch[ids >= 0], ids[ids >= 0], names), task, batch.keys


def _learn_unlabelled(
    engine: Engine,
    source: Source,
    n_classes: int,
    make_task: Callable[[], Task],
) -> tuple[State, Task, np.ndarray]:
    """Clusters the rows that are in no class, and learns those clusters. Other rows stay put.

    Returns:
        The next state, the task, and the id of each of the source's rows.
    """
    if not engine.catalogue.learned:
        check_start_without_labels(engine.settings)
    if check_count(n_classes, "n_classes") > len(source):
        raise ValueError(f"n_classes is {n_classes}; expected at most the {len(source)} images")
    engine.check_room(n_classes)
    task = make_task()
    batch, ledger = task.read(source), task.before.ledger
    is_new = ledger.labels_of(batch.keys) < 0
    task.copies = int((~is_new).sum())
    if is_new.sum() < max(n_classes, task.copies):
        raise ValueError(
            f"{task.copies} of the {len(source)} images are in classes already; to group those "
            "anew, split or drop their classes, and give learn only the others"
        )
    replaced = np.flatnonzero(ledger.alive & np.isin(ledger.keys, batch.keys[is_new]))
    return task.learn(batch[is_new], int(n_classes), {}, replaced=replaced), task, batch.keys
