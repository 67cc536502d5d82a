"""The cells of a sweep. Each is one run, with one method, step size, class order and seed."""

import copy
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ucl_fast.experiment.class_order import LUCIR_SEED
from ucl_fast.learner.access import ranks_of, settings_of
from ucl_fast.learner.learner import Learner
from ucl_fast.ops.inputs import check_count
from ucl_fast.store.checksums import hash_bytes
from ucl_fast.training.context import training_context

Methods: TypeAlias = Mapping[str, Callable[[int], Learner]]
ORDER_SEEDS = (LUCIR_SEED, 1, 2)
"""These are the default class orders. The first is the paper's."""
_MAX_NAME = 40


@dataclass(frozen=True)
class Cell:
    """One run of a sweep."""

    method: str
    make: Callable[[int], Learner]
    step_size: int
    order_seed: int | None
    """This is None if the class order is stated."""
    seed: int
    folder: str
    """This is the name of the run's folder inside the sweep's."""

    def run_arguments(self) -> dict[str, Any]:
        """Returns the arguments of `run` in which cells differ."""
        return {"step_size": self.step_size, "order_seed": self.order_seed}

    def make_learner(self) -> Learner:
        """Returns a new learner. The seed also fixes what `make` draws, such as first weights."""
        with training_context(self.seed, torch.device("cpu")):
            learner = self.make(self.seed)
        name = f"methods[{self.method!r}]"
        if not isinstance(learner, Learner):
            raise TypeError(f"{name} returned a {type(learner).__name__}; expected a Learner")
        if learner.task_sizes:
            raise ValueError(f"{name} returned a learner that has learned; expected a new one")
        if ranks_of(learner).size > 1:
            raise ValueError(
                f"{name} returned a learner with a process_group; ranks take whole runs, so give "
                "the group to sweep alone"
            )
        return learner


def plan_cells(
    methods: Methods,
    step_sizes: Iterable[int],
    order_seeds: Iterable[int] | None,
    seeds: Iterable[int] | None,
) -> list[Cell]:
    """Returns the cells, by step size and then by method. `order_seeds` is None for a stated order.

    With no `seeds`, each cell's seed is that of its class order.
    """
    if not isinstance(methods, Mapping):
        raise TypeError(
            f"methods is a {type(methods).__name__}; expected a dict from names to functions, as "
            'in {"wa": lambda seed: Learner(method="wa", seed=seed)}'
        )
    if not methods:
        raise ValueError("methods is empty; expected at least one")
    for name, make in methods.items():
        if not isinstance(name, str):
            raise TypeError(f"methods has the key {name!r}; expected a name as text")
        if not name.strip():
            raise ValueError(f"methods has the key {name!r}; expected a name that is not blank")
        if not callable(make):
            raise TypeError(
                f"methods[{name!r}] is a {type(make).__name__}; expected a function from a seed to "
                "a new Learner"
            )
    orders = [None] if order_seeds is None else _check_numbers(order_seeds, "order_seeds", 0)
    repeats: list[tuple[int | None, int]]
    if seeds is not None:
        repeats = [*itertools.product(orders, _check_numbers(seeds, "seeds", 0))]
    elif order_seeds is None:
        repeats = [(None, seed) for seed in ORDER_SEEDS]
    else:
        repeats = [(order, order) for order in orders if order is not None]
    cells = []
    for step, name in itertools.product(_check_numbers(step_sizes, "step_sizes", 1), methods):
        for order, seed in repeats:
            of_order = "" if order is None else f"-order{order}"
            folder = f"{to_folder_name(name)}-step{step}{of_order}-seed{seed}"
            cells.append(Cell(name, methods[name], step, order, seed, folder))
    return cells


def _check_numbers(given: Iterable[int], name: str, least: int) -> list[int]:
    """Returns the distinct whole numbers of a list. A repeated one would count twice in a mean."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{name} is {given!r}; expected a list of whole numbers")
    numbers = [check_count(number, f"one of {name}", least=least) for number in given]
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"{name} is {numbers}; expected at least one number, and none twice")
    return numbers


def to_folder_name(name: str) -> str:
    """Returns a safe name that depends on this name alone, and that no other name gets.

    A name that had to be changed ends in a dot and its hash. Capitals are changed too, since some
    file systems do not tell them from small letters.
    """
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:_MAX_NAME].strip("-") or "method"
    if plain == name:
        return name
    return f"{plain}.{hash_bytes(name.encode(errors='surrogatepass'))[:8]}"


class LearnerMaker:
    """Makes each cell's learner, so that none holds what another cell has trained or fitted."""

    def __init__(self) -> None:
        self._shared: list[Any] = []

    def check(self, cells: list[Cell], check_cell: Callable[[Cell, Learner], None]) -> None:
        """Makes and checks every learner, so that a mistake in the last shows before training."""
        seen: dict[int, Any] = {}  # Holding the objects keeps their ids from being used again.
        runs = set()
        for cell in cells:
            learner = cell.make_learner()
            check_cell(cell, learner)
            run = cell.method, cell.step_size, cell.order_seed, settings_of(learner).seed
            if run in runs:
                raise ValueError(
                    f"methods[{cell.method!r}] gave a learner the seed {run[-1]} for two of seeds, "
                    "so one run would count twice; pass the seed on, as in Learner(seed=seed)"
                )
            runs.add(run)
            for part in _stateful_parts(learner):
                if id(part) in seen:
                    self._shared.append(part)
                seen[id(part)] = part

    def make(self, cell: Cell) -> Learner:
        """Returns the cell's learner. It is copied if it shares an object with another cell's."""
        learner = cell.make_learner()
        if any(part is other for part in _stateful_parts(learner) for other in self._shared):
            return copy_for_cell(learner, f"what methods[{cell.method!r}] shares between runs")
        return learner


def _stateful_parts(learner: Learner) -> list[Any]:
    """Returns the objects that a run may change. The learner copies its backbone itself."""
    settings = settings_of(learner)
    own = settings.own_components()
    return [settings.method, *(own[k] for k in ("detector", "clusterer", "augment") if k in own)]


def copy_for_cell(value: Any, name: str) -> Any:
    """Returns a deep copy, in which one run may leave what it likes."""
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{name} cannot be copied ({error}); each run needs objects of its own, so expected "
            "ones that copy.deepcopy takes"
        ) from error
