"""An approximate graph by random trees and descent, for rows that cells do not sort well."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.neighbours.bank import Lists
from ucl_fast.ops.neighbours.running_search import Search

RECALL = 0.95
# Work for each row, counted in the pairs that the exact search compares in the same time.
_TREE, _ROUND = 500, 6  # the second times the square of the lists' width
_TREES = 16


def is_enough(found: Tensor) -> bool:
    """Whether a sample, with a truth for each neighbour, shows RECALL and three standard errors."""
    recalls = found.cpu().double().mean(1).numpy()
    return bool(recalls.mean() - 3 * recalls.std() / math.sqrt(len(recalls)) >= RECALL)


def descend(
    search: Search,
    sample: Tensor,
    farthest: Tensor,
    budget: float,
    progress: Callable[[int, int], None] | None,
) -> bool:
    """Fills `search.lists`, unless that takes more than `budget` pairs a row. Says whether it did.

    Args:
        farthest: The true k-th distance of each row of the `sample`, as a column.
    """
    n_rows, width = len(search.rows), 16 * math.ceil(max(32, 2 * search.k) / 16)
    a_round = _ROUND * width**2
    if search.backend != "native" or 2 * (_TREES * _TREE + a_round) > budget:
        return False
    graph = backends.native.Descent(to_dlpack(search.rows), search.cosine, torch.get_num_threads())
    graph.widen(width)
    lists = Lists.empty(search.rows, search.k)
    work, trees, recall, gain = 0, _TREES, 0.0, 0.0
    while work < budget:
        # Descent spreads what the trees have found. When it has little left, more trees are due.
        if is_planting := gain < 0.1 * (1 - recall):
            graph.plant(trees)
            work, trees = work + trees * _TREE, min(2 * trees, 8 * _TREES)
        else:
            graph.descend()
            work += a_round
        graph.measure(to_dlpack(sample), *map(to_dlpack, lists))
        found = lists.distances[sample] <= farthest * (1 + 1e-9)
        if is_enough(found):
            graph.measure(to_dlpack(torch.arange(n_rows)), *map(to_dlpack, search.lists))
            return True
        before, recall = recall, float(found.double().mean())
        gain = 1.0 if is_planting else recall - before
        if progress and recall > before:  # the last neighbours take the longest to find
            progress(min(n_rows - 1, int(n_rows * recall**4)), n_rows)
    return False
