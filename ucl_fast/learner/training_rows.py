"""Builds the rows that a method's hooks see, with the exemplars' extra fields."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.rows import Rows
from ucl_fast.learner.state.exemplar_fields import ExemplarFields
from ucl_fast.learner.state.state import State
from ucl_fast.training.methods import Method
from ucl_fast.training.ranks import Ranks
from ucl_fast.training.task_rows import TaskRows


def make_task_rows(
    before: State,
    method: Method,
    rows: Rows,
    targets: Tensor,
    *,
    keys: np.ndarray,
    n_exemplars: int,
    ranks: Ranks,
) -> tuple[TaskRows, ExemplarFields]:
    """Returns a task's training rows, and the state's fields with those that the method has added.

    Args:
        before: The state before the task. Its model gives the fields that exemplars still lack.
        rows: The task's own rows, followed by `n_exemplars` exemplars.
        keys: Each row's id.
    """
    device, classes, fields = targets.device, before.catalogue.learned, before.exemplar_fields
    is_exemplar = np.arange(len(keys)) >= len(keys) - n_exemplars
    task_rows = TaskRows(
        stored=rows,
        targets=targets,
        ids=torch.from_numpy(keys).to(device),
        is_exemplar=torch.from_numpy(is_exemplar).to(device),
        n_old=len(classes),
        _ranks=ranks,
    )
    if (lacks_fields := is_exemplar & ~np.isin(keys, fields.keys)).any():
        exemplars = task_rows[torch.from_numpy(lacks_fields).to(device)]
        values, new_keys = method.exemplar_fields(before.model, exemplars), keys[lacks_fields]
        fields = fields.extended(new_keys, before.ledger.labels_of(new_keys), classes, values)
    by_row = {name: values.to(device) for name, values in fields.of_rows(keys, is_exemplar).items()}
    return replace(task_rows, fields=by_row), fields
