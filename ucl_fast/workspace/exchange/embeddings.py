"""Writes embeddings as a file that a learner with no backbone can learn from."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ucl_fast.data.base import Source
from ucl_fast.data.items import FolderSource
from ucl_fast.data.progress import Progress
from ucl_fast.data.shared_folders import read_shared_labels
from ucl_fast.learner.access import catalogue_of
from ucl_fast.learner.labels.reading import read_labels, spelling_of
from ucl_fast.learner.learner import Learner
from ucl_fast.store.safe_files import write_atomically


def write_embeddings(
    path: Path, learner: Learner, source: Source, progress: Progress | None
) -> np.ndarray:
    """Embeds the source, writes an .npz with any files and labels, and returns the embeddings."""
    arrays: dict[str, Any] = {
        "y": _choose_labels(source, learner),
        "class_names": source.class_names,
    }
    arrays |= {"files": source.files, "x": learner.embed(source, progress=progress)}
    content = io.BytesIO()
    np.savez(content, **{name: value for name, value in arrays.items() if value is not None})
    write_atomically(path, content.getvalue(), unlocked=True)
    return np.asarray(arrays["x"])


def _choose_labels(source: Source, learner: Learner) -> np.ndarray | None:
    """Returns the source's labels in a form that this learner takes for the same classes."""
    is_flat = isinstance(source, FolderSource) and all("/" not in f for f in source.files or ())
    if is_flat or not source.has_labels:
        return None
    try:
        if isinstance(source, FolderSource) and (shared := read_shared_labels(source.folder)):
            return np.array(shared)
        if source.label_origin != "csv":
            return source.labels()
        labels = read_labels(source, None, catalogue_of(learner), makes_classes=False)
    except ValueError as error:
        warnings.warn(f"no labels are written: {error}", stacklevel=4)
        return None
    assert labels is not None
    meanings, names = [reading.label for reading in labels.readings], learner.names
    spelling = spelling_of(catalogue_of(learner))
    if all(isinstance(label, int) and label not in names for label in meanings):
        return np.array(meanings)[labels.index]
    texts = [x if isinstance(x, str) else spelling.write_data(x, is_csv=False) for x in meanings]
    return np.array(texts)[labels.index]
