"""The paper's table: two methods at three step sizes."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ucl_fast.data.datasets import DataSource, load_dataset
from ucl_fast.experiment import run as protocol
from ucl_fast.experiment.published import PUBLISHED
from ucl_fast.experiment.recipes import Recipe
from ucl_fast.experiment.tables import number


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

    `watch` is entered around each cell, with its name, and gives its progress function.
    """
    dataset = load_dataset(data)
    cells = {
        (method, step, seed): recipe.changed(method=method, step_size=step, seed=seed)
        for method, step, seed in itertools.product(methods, step_sizes, seeds)
    }
    for cell in cells.values():  # so that a mistake in the last cell does not wait for the first
        cell.learner(device)
        split = cell.step_size, cell.first_task, cell.tasks, cell.order_seed
        if len(protocol.split_classes(len(dataset.class_names), *split)) < 2:
            raise ValueError("tasks is 1; the table needs a second task to detect")

    figures: dict[tuple[str, int], list[list[float]]] = {}
    for (method, step, seed), cell in cells.items():
        folder = out / f"{method}-step{step}-seed{seed}{'-true-labels' * recipe.true_labels}"
        with watch(folder.name) as progress:
            results = protocol.run(
                cell.learner(device), dataset, **cell.protocol(), out=folder, progress=progress
            )
        metrics = results["average"]["ood"]["task_confidence"]
        found = [metrics[key] for key in ("auroc", "aupr_in", "fpr95")]
        figures.setdefault((method, step), []).append(found)

    rows = [["Method", "Step", "Seeds", "Ours" + ", true labels" * recipe.true_labels, "Published"]]
    for (method, step), runs in figures.items():
        means = map(statistics.fmean, zip(*runs, strict=True))
        cited = PUBLISHED.get((method, step), ())
        shown = (" / ".join(map(number, values)) for values in (means, cited))
        rows.append([method, str(step), str(len(runs)), *shown])
    return rows
