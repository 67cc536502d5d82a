"""Reproduces the paper's table, which has two methods at three step sizes."""

import dataclasses
import functools
from collections.abc import Sequence

from ucl_fast.experiment.published import PUBLISHED
from ucl_fast.experiment.recipes import Recipe
from ucl_fast.experiment.sweep_cells import Cell, plan_cells
from ucl_fast.experiment.sweep_table import SweepTable
from ucl_fast.experiment.tables import format_number
from ucl_fast.learner.learner import Learner


def plan_reproduction(
    recipe: Recipe,
    methods: Sequence[str],
    step_sizes: Sequence[int],
    seeds: Sequence[int],
    device: str | None,
) -> list[Cell]:
    """Returns a cell for each method, step size and seed, all in the recipe's one class order."""
    if recipe.tasks == 1:
        raise ValueError("tasks is 1; the table needs a second task to detect")

    def make(method: str, seed: int) -> Learner:
        return recipe.replace(method=method, seed=seed).make_learner(device)

    makers = {method: functools.partial(make, method) for method in methods}
    orders = None if recipe.order_seed is None else [recipe.order_seed]
    cells = plan_cells(makers, dict.fromkeys(step_sizes), orders, dict.fromkeys(seeds))
    suffix = "-true-labels" * recipe.true_labels
    return [
        dataclasses.replace(c, folder=f"{c.method}-step{c.step_size}-seed{c.seed}{suffix}")
        for c in sorted(cells, key=lambda cell: methods.index(cell.method))
    ]


def compare_with_published(table: SweepTable) -> list[list[str]]:
    """Returns task confidence's mean AUROC, AUPR and FPR95 beside the paper's, as rows of text."""
    frame = table.frame.query("detector == 'task_confidence' and n > 0")
    means = frame.set_index(["method", "step_size", "metric"])["mean"].to_dict()
    heading = "Ours" + ", true labels" * table.has_true_labels
    rows = [["Method", "Step", "Seeds", heading, "Published"]]
    for (method, step), runs in table.results.items():
        ours = [means.get((method, step, key)) for key in ("auroc", "aupr_in", "fpr95")]
        published = PUBLISHED.get((method, step), ())
        shown = (" / ".join(map(format_number, values)) for values in (ours, published))
        rows.append([method, str(step), str(len(runs)), *shown])
    return rows
