"""From the labels that a user gives, numbers or names, to the ids of new classes."""

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.arrays import label_vector
from ucl_fast.data.source import Source
from ucl_fast.learner.catalogue import Catalogue
from ucl_fast.ops.inputs import Array


def new_ids(
    source: Source, given: Array | None, catalogue: Catalogue
) -> tuple[Tensor, dict[int, str]]:
    """Each row's id, and the names that come with the ids. No class may be a known one."""
    labels = source.labels() if given is None else label_vector(given, "labels", len(source))
    if labels is None:
        raise ValueError("expected either labels or n_classes, and the input has no labels")
    listed = source.class_names if given is None and labels.dtype.kind != "U" else None
    if listed and not 0 <= labels.min() <= labels.max() < len(listed) == len(set(listed)):
        listed = None
    if listed and np.isin(labels, catalogue.learned).any():  # each Dataset counts from 0
        labels = np.array(listed, dtype=str)[labels]
    distinct, index = np.unique(labels, return_inverse=True)
    if labels.dtype.kind == "U":
        names = dict(enumerate(distinct.tolist(), start=catalogue.next_id))
        ids = index + catalogue.next_id
    else:
        _check_unused(distinct.tolist(), catalogue)
        ids, names = labels, {n: str(listed[n]) for n in distinct.tolist()} if listed else {}
    if taken := sorted({*names.values()} & {name for _, name in catalogue.names}):
        raise ValueError(
            f"the classes {taken} are known; expected new classes only. To add images to a known "
            "class, learn them under another name and merge the two"
        )
    return torch.from_numpy(ids), names


def _check_unused(ids: list[int], catalogue: Catalogue) -> None:
    if ids[0] < 0:
        raise ValueError(f"labels has {ids[0]}; expected ids of 0 or more")
    if taken := sorted({*ids} & {*catalogue.discovered}):
        raise ValueError(
            f"labels has the ids {taken}, which were given to discovered classes; use other ids, "
            "and call merge if two are one class"
        )
    if taken := sorted({*ids} & {*catalogue.learned}):
        raise ValueError(f"labels has the known classes {taken}; expected new classes only")
