"""Orders a data set's classes, and divides them into tasks."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any

import numpy as np

from ucl_fast.data.base import shorten_list
from ucl_fast.data.datasets import Dataset
from ucl_fast.ops.inputs import check_count

LUCIR_SEED = 1993
CLASS_ORDER = "class_order"
"""This key is in a run's config only if the order was stated. Its "order_seed" is then None."""


def choose_order(
    dataset: Dataset, order_seed: int | None, class_order: Iterable[int | str] | None
) -> dict[str, Any]:
    """Checks the two arguments of `run` that can order the classes, and returns config entries.

    A stated order is recorded by names, so that it is the same run however it was written. Labels
    take their place if the data has a name twice.
    """
    if class_order is None:
        seed = LUCIR_SEED if order_seed is None else check_count(order_seed, "order_seed", least=0)
        return {"order_seed": seed}
    if order_seed is not None:
        raise ValueError(
            f"class_order was given, and order_seed is {order_seed}; expected only one of them"
        )
    names = dataset.class_names
    keys = names if len({*names}) == len(names) else dataset.class_labels
    return {"order_seed": None, CLASS_ORDER: [keys[c] for c in _find_classes(dataset, class_order)]}


def plan_tasks(dataset: Dataset, config: Mapping[str, Any]) -> list[np.ndarray]:
    """Returns the classes of each task, from the entries of a config that order and divide them."""
    stated = config.get(CLASS_ORDER)
    order = config["order_seed"] if stated is None else _find_classes(dataset, stated)
    division = config["step_size"], config["first_task"], config["tasks"]
    return split_classes(len(dataset.class_names), *division, order)


def split_classes(
    n_classes: int,
    step_size: int,
    first_task: int | None,
    tasks: int | None,
    order: int | Sequence[int],
) -> list[np.ndarray]:
    """Returns the classes of each task. `order` lists them, or seeds LUCIR's permutation."""
    step = check_count(step_size, "step_size")
    first = step if first_task is None else check_count(first_task, "first_task")
    if first > n_classes or (first == n_classes and tasks != 1):
        raise ValueError(
            f"the first task has {first} classes and the data {n_classes}, which leaves none to "
            "discover; choose a smaller step size or first task"
        )
    if isinstance(order, list | tuple):
        classes = np.array(order)
    else:
        seed = check_count(order, "order_seed", least=0)
        classes = np.random.RandomState(seed).permutation(n_classes)
    task_classes = np.split(classes, range(first, n_classes, step))
    if tasks is not None and check_count(tasks, "tasks") > len(task_classes):
        raise ValueError(
            f"tasks is {tasks}; the data's {n_classes} classes make only {len(task_classes)}"
        )
    return task_classes[:tasks]


def _find_classes(dataset: Dataset, class_order: Any) -> list[int]:
    """Returns the index of each class in a stated order, which must have every class once."""
    given = class_order.tolist() if hasattr(class_order, "tolist") else class_order
    if isinstance(given, str | bytes | AbstractSet | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"class_order is {class_order!r}; expected a list of names or labels")
    names = dataset.class_names
    places: dict[object, int] = {label: i for i, label in enumerate(dataset.class_labels)}
    places |= {name: i for i, name in enumerate(names)}
    counts, order = Counter(names), []
    for entry in given:
        key = entry.tolist() if hasattr(entry, "tolist") else entry
        if isinstance(key, bool) or not isinstance(key, int | str):
            raise TypeError(f"class_order has {entry!r}; expected a name or a whole number")
        if isinstance(dataset.class_labels[0], str):  # A folder may have a number as its name.
            key = str(key)
        if key not in places:
            raise ValueError(
                f"class_order has {entry!r}, which is no class of {dataset.name}; expected "
                f"{shorten_list([*map(repr, names)], 10)}"
            )
        if isinstance(key, str) and counts[key] > 1:
            raise ValueError(f"class_order has {key!r}, which names two classes; give their labels")
        order.append(places[key])
    if twice := [repr(names[c]) for c, count in Counter(order).items() if count > 1]:
        raise ValueError(f"class_order repeats {shorten_list(twice)}; expected each class once")
    if missing := [repr(names[c]) for c in sorted({*range(len(names))} - {*order})]:
        raise ValueError(
            f"class_order lacks {shorten_list(missing)}; expected all {len(names)} classes. To "
            "stop early, give tasks too"
        )
    return order
