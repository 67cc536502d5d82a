"""Divides a data set's classes into tasks."""

import numpy as np

from ucl_fast.ops.inputs import check_count


def split_classes(
    n_classes: int, step_size: int, first_task: int | None, tasks: int | None, order_seed: int
) -> list[np.ndarray]:
    """Returns the classes of each task, in LUCIR's order. `run` documents the arguments."""
    step = check_count(step_size, "step_size")
    first = step if first_task is None else check_count(first_task, "first_task")
    if first > n_classes or (first == n_classes and tasks != 1):
        raise ValueError(
            f"the first task has {first} classes and the data {n_classes}, which leaves none to "
            "discover; choose a smaller step size or first task"
        )
    seed = check_count(order_seed, "order_seed", least=0)
    order = np.random.RandomState(seed).permutation(n_classes)
    task_classes = np.split(order, range(first, n_classes, step))
    if tasks is not None and check_count(tasks, "tasks") > len(task_classes):
        raise ValueError(
            f"tasks is {tasks}; the data's {n_classes} classes make only {len(task_classes)}"
        )
    return task_classes[:tasks]
