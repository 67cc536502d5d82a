"""Opens a data set's training and test inputs, of any kind, and matches their classes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, SequentialSampler, Subset

from ucl_fast.data.arrays import label_vector
from ucl_fast.data.base import ArraySource, Source, shorten_list
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.items import DatasetSource
from ucl_fast.data.open import Inputs, Split, open_source

_ROWS_READ_TWICE = 32  # A random flip leaves so many images alone once in 4 billion times.


class LabelledSplit(NamedTuple):
    """The rows of one split, and their classes as that split has them."""

    source: Source
    classes: np.ndarray
    """These are the distinct labels, sorted: ids or names."""
    codes: np.ndarray
    """Each row has an index into `classes`."""
    names: list[str] | None
    """These are the classes' names, or None if the split has bare ids."""


def open_split(given: Inputs, split: Split) -> LabelledSplit:
    """Opens an input that has labels of its own, or a pair of an input and its labels.

    Raises:
        ValueError: If it is empty, has no labels, or gives other rows each time that it is read.
    """
    inputs, labels = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
    # A loader or a transform may draw from the caller's generator.
    with torch.random.fork_rng(devices=[]):
        source = open_source(inputs, labelled=split)
        _check_repeatable(inputs, source, split)
        listed = _listed_names(inputs, source) if labels is None else None
        if labels is None and (labels := source.labels()) is None:
            raise ValueError(
                f"the {split} data has no labels; expected data to be (train, test), each with "
                "labels of its own or as a pair (x, y)"
            )
    if len(source) == 0:
        raise ValueError(f"the {split} data is empty; expected at least one row of each class")
    labels = label_vector(labels, f"y_{split}", len(source))
    if isinstance(source, ArraySource):
        _check_values(source)
    if isinstance(inputs, DataLoader) and not isinstance(inputs.sampler, SequentialSampler):
        # Its order is new in each process, and a resumed run and all ranks need the same one.
        order = np.lexsort((labels, np.array(source.row_digests())))
        source, labels = source.subset(order), labels[order]
    classes, codes = np.unique(labels, return_inverse=True)
    return LabelledSplit(source, classes, codes, name_classes(classes, listed))


def name_classes(classes: np.ndarray, listed: Any) -> list[str] | None:
    """Returns the names of sorted labels: their text, or what an input lists for its ids if any."""
    if classes.dtype.kind != "i" or not len(classes):
        return [str(label) for label in classes]
    if listed is None:
        return None
    names = [str(name) for name in np.asarray(listed).astype(str)]
    if len(names) == len(classes):
        return names
    if classes[0] >= 0 and classes[-1] < len(names):
        # The classes are a subset of a larger data set's, and their ids index its names.
        return [names[label] for label in classes]
    raise ValueError(f"class_names has {len(names)} names; expected {len(classes)}")


def match_classes(train: LabelledSplit, test: LabelledSplit) -> tuple[np.ndarray, list[str]]:
    """Returns each test row's class as an index into the training classes, and those ones' names.

    Each split may number its classes in its own way, so names decide where both have them.

    Raises:
        ValueError: If a class is in one split only.
    """
    ours, theirs = ([str(label) for label in split.classes] for split in (train, test))
    are_ids = train.classes.dtype.kind == test.classes.dtype.kind == "i"
    is_by_id = train.names is None or test.names is None or train.names == test.names
    if not (are_ids and is_by_id and ours == theirs):
        is_named = not are_ids or (train.names and test.names)
        ours, theirs = (train.names or ours, test.names or theirs) if is_named else (ours, theirs)
    for split, keys in (("train", ours), ("test", theirs)):
        if len({*keys}) < len(keys):
            twice = next(key for key in keys if keys.count(key) > 1)
            raise ValueError(
                f"the {split} data has two classes called {twice!r}, and the other split lists its "
                "classes otherwise; expected distinct names, or the same list in both"
            )
    unpaired = {"train": {*ours} - {*theirs}, "test": {*theirs} - {*ours}}
    if faults := [
        f"only {split} has {shorten_list([*map(repr, sorted(keys))])}"
        for split, keys in unpaired.items()
        if keys
    ]:
        raise ValueError(f"train and test must hold the same classes; {', and '.join(faults)}")
    places = {key: place for place, key in enumerate(ours)}
    names = train.names or (test.names if are_ids else None) or ours
    return np.array([places[key] for key in theirs])[test.codes], names


def _listed_names(inputs: Inputs, source: Source) -> Any:
    """Returns the names that an input lists for its ids, also through a loader or a `Subset`."""
    if not isinstance(inputs, DataLoader | Subset):
        return source.class_names
    while isinstance(inputs, DataLoader | Subset) and not hasattr(inputs, "classes"):
        inputs = inputs.dataset
    return getattr(inputs, "classes", None)


def _check_repeatable(inputs: Inputs, source: Source, split: Split) -> None:
    """Refuses a Dataset or a loader whose rows change, since no run on it could be repeated."""
    if isinstance(inputs, DataLoader):
        first, second = (sorted(each.row_digests()) for each in (source, open_source(inputs)))
    elif isinstance(source, DatasetSource):
        rows = np.linspace(0, len(source) - 1, _ROWS_READ_TWICE).astype(np.int64)
        first, second = (source.subset(rows).row_digests() for _ in range(2))
    else:
        return
    if first != second:
        raise ValueError(
            f"the {split} data gives other rows each time that it is read; expected no random "
            "transform, sampling or drop_last. A run reads each image once, so give augmentation "
            "to Learner(augment=), which draws it anew for each batch"
        )


def _check_values(source: ArraySource) -> None:
    """Reads all of an array once, so that a bad value in a later task shows before training."""
    framing = None
    if not source.holds_embeddings():
        channels, height, width = source.image_shape()
        framing = Framing(channels, height, width)
    for _ in source.batches(framing, 256):
        pass
