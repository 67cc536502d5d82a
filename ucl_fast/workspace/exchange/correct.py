"""Teaches a learner the corrections that people made to shared predictions."""

import warnings

import numpy as np

from ucl_fast.data.base import shorten_list
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.progress import Progress
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.labels.spelling import Label
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discovery import is_current
from ucl_fast.learner.state.ledger import JUNK, hash_rows
from ucl_fast.learner.state.state import read_rows
from ucl_fast.workspace.discovery_files import DiscoveryFiles
from ucl_fast.workspace.exchange.annotations import Annotations


def check_not_of_last_discovery(
    annotations: Annotations, files: DiscoveryFiles, learner: Learner
) -> None:
    """Refuses annotations of the last discovery while `accept` can still take them."""
    if (token := annotations.manifest.token) and files.exists():
        found = files.load()
        if token == found.token and is_current(found, snapshot_of(learner).started_state):
            raise ValueError(f"{annotations.origin} shows the last discovery; use accept --from")


def apply_annotations(
    learner: Learner, annotations: Annotations, progress: Progress | None
) -> dict[str, Label]:
    """Learns each image that was given another class, and returns the labels by file.

    An image that kept its class may not have been looked at, and is not learned.
    """
    edits = annotations.resolve({*learner.classes}, learner.names, {}, is_current=False)
    manifest = annotations.manifest
    if manifest.has_folders and (missing := [entry.file for entry in edits.find_missing()]):
        warnings.warn(
            f"{len(missing)} images were deleted from {annotations.origin}, which corrects nothing "
            f"({shorten_list(missing, 3)}); move junk into _junk",
            stacklevel=3,
        )
    corrected: dict[str, Label] = {}
    for index, label in edits.labels.items():
        file = manifest.find_original(index) or annotations.find_copy(index, edits.locations[index])
        corrected[str(file)] = label
    labelled = {file: to for file, to in corrected.items() if isinstance(to, str) or to >= 0}
    unlearned = _find_learned_rows(learner, [file for file, to in corrected.items() if to == -1])
    junk = [file for file, to in corrected.items() if to == JUNK]
    if labelled or junk or unlearned:
        with learner.one_change(f"correct {len(corrected)} images from {annotations.origin.name}"):
            if labelled:
                learner.learn([*labelled], [*labelled.values()], progress=progress)
            if junk:
                learner.remove(junk, junk=True)
            if unlearned:
                learner.remove(unlearned)
    return corrected


def _find_learned_rows(learner: Learner, files: list[str]) -> list[int]:
    """Returns the row ids of those images that are in a class. They are matched by content."""
    state = snapshot_of(learner).started_state
    parts = read_rows(ItemsSource(files), state.framing, None) if files else ()
    keys = [key for rows in parts for key in hash_rows(rows.values).tolist()]
    labels = state.ledger.labels_of(np.array(keys, np.int64))
    return [key for key, label in zip(keys, labels, strict=True) if label >= 0]
