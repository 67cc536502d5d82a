"""Teaches a learner the corrections to shared predictions."""

import warnings

import numpy as np

from ucl_fast.data.base import some
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.rows import Progress
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.labels.spelling import Label
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.state.ledger import JUNK, keys_of
from ucl_fast.learner.state.state import read_rows
from ucl_fast.workspace.exchange.annotations import Annotations


def apply_annotations(
    learner: Learner, shared: Annotations, progress: Progress | None
) -> dict[str, Label]:
    """Learns each image that was given another class, and returns the labels by file.

    An image that kept its class may not have been looked at, and is not learned.
    """
    edits = shared.read({*learner.classes}, learner.names, {}, is_current=False)
    if shared.manifest.has_folders and (missing := [entry.file for entry in edits.missing()]):
        warnings.warn(
            f"{len(missing)} images were deleted from {shared.origin}, which corrects nothing "
            f"({some(missing, 3)}); move junk into _junk",
            stacklevel=3,
        )
    moved: dict[str, Label] = {}
    for place, label in edits.labels.items():
        file = shared.manifest.original(place) or shared.copy_of(place, edits.where[place])
        moved[str(file)] = label
    labelled = {file: to for file, to in moved.items() if isinstance(to, str) or to >= 0}
    learned = _held_in_a_class(learner, [file for file, to in moved.items() if to == -1])
    junk = [file for file, to in moved.items() if to == JUNK]
    if labelled or junk or learned:
        with learner.one_change(f"correct {len(moved)} images from {shared.origin.name}"):
            if labelled:
                learner.learn([*labelled], [*labelled.values()], progress=progress)
            if junk:
                learner.remove(junk, junk=True)
            if learned:
                learner.remove(learned)
    return moved


def _held_in_a_class(learner: Learner, files: list[str]) -> list[int]:
    """Returns the ids of those images that are in a class, wherever they lay when learned."""
    state = snapshot_of(learner).begun
    parts = read_rows(ItemsSource(files), state.framing, None) if files else ()
    keys = [key for rows in parts for key in keys_of(rows.values).tolist()]
    labels = state.ledger.labels_of(np.array(keys, np.int64))
    return [key for key, label in zip(keys, labels, strict=True) if label >= 0]
