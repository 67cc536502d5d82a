"""Reproduces the paper's table, which has two methods at three step sizes."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ucl_fast.data.datasets import DataSource, load_dataset
from ucl_fast.experiment.class_order import split_classes
from ucl_fast.experiment.published import PUBLISHED
from ucl_fast.experiment.recipes import Recipe
from ucl_fast.experiment.run import run
from ucl_fast.experiment.tables import format_number


def reproduce(
    data: DataSource,
    recipe: Recipe,
    methods: Sequence[str],
    step_sizes: Sequence[int],
    seeds: Sequence[int],
    out: Path,
    device: str | None,
    watch: Callable[[str], AbstractContextManager[Any]],
) -> list[list[str]]:
    """Runs the cells that `out` does not hold finished, and returns the table as rows of text.

    A cell is one run of `recipe` with one method, step size and seed. `watch` is called with each
    cell's name, and returns a context manager that gives the cell's progress function.
    """
    dataset = load_dataset(data)
    cells = {
        (method, step, seed): recipe.replace(method=method, step_size=step, seed=seed)
        for method, step, seed in itertools.product(methods, step_sizes, seeds)
    }
    # Every cell is checked first, so that a mistake in the last one shows before hours of training.
    for cell in cells.values():
        cell.make_learner(device)
        split = cell.step_size, cell.first_task, cell.tasks, cell.order_seed
        if len(split_classes(len(dataset.class_names), *split)) < 2:
            raise ValueError("tasks is 1; the table needs a second task to detect")

    by_row: dict[tuple[str, int], list[list[float]]] = {}
    for (method, step, seed), cell in cells.items():
        folder = out / f"{method}-step{step}-seed{seed}{'-true-labels' * recipe.true_labels}"
        with watch(folder.name) as progress:
            results = run(
                cell.make_learner(device),
                dataset,
                **cell.run_arguments(),
                out=folder,
                progress=progress,
            )
        metrics = results["average"]["ood"]["task_confidence"]
        of_this_seed = [metrics[key] for key in ("auroc", "aupr_in", "fpr95")]
        by_row.setdefault((method, step), []).append(of_this_seed)

    rows = [["Method", "Step", "Seeds", "Ours" + ", true labels" * recipe.true_labels, "Published"]]
    for (method, step), runs in by_row.items():
        means = map(statistics.fmean, zip(*runs, strict=True))
        published = PUBLISHED.get((method, step), ())
        shown = (" / ".join(map(format_number, values)) for values in (means, published))
        rows.append([method, str(step), str(len(runs)), *shown])
    return rows
