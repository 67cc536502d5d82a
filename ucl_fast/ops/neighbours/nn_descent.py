"""Builds an approximate neighbour graph by random trees and NN-descent.

It serves rows whose neighbours are spread over too many of the cells of `ivf.py`.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.neighbours.bank import NeighbourLists
from ucl_fast.ops.neighbours.running_search import RunningSearch

RECALL = 0.95
# Work is counted for each row, in the pairs that the exact search compares in the same time.
_TREE_WORK = 500
_ROUND_WORK = 6  # A round of descent costs this times the square of the lists' width.
_TREES = 16  # So many trees are grown at first.


def meets_recall(found: Tensor) -> bool:
    """Returns whether a sample's mean recall is at least three standard errors above RECALL.

    `found` (queries, k) says for each true neighbour whether the search found it.
    """
    recalls = found.cpu().double().mean(1).numpy()
    return bool(recalls.mean() - 3 * recalls.std() / math.sqrt(len(recalls)) >= RECALL)


def search_by_descent(
    search: RunningSearch,
    sample: Tensor,
    farthest: Tensor,
    budget: float,
    progress: Callable[[int, int], None] | None,
) -> bool:
    """Fills `search.lists` if the recall is reached within `budget`, and returns whether it was.

    Only the C++ backend has this search; on the others it returns False at once.

    Args:
        search: A search of rows among themselves.
        sample: The indices of the rows that the recall is measured on.
        farthest: The true k-th squared distance of each row of the sample, as a column.
        budget: The most work to do, in pairs for each row.
        progress: Called with an estimate of the rows done, and the number of rows.
    """
    n_rows, width = len(search.rows), 16 * math.ceil(max(32, 2 * search.k) / 16)
    round_work = _ROUND_WORK * width**2
    if search.backend != "native" or 2 * (_TREES * _TREE_WORK + round_work) > budget:
        return False
    graph = backends.native.Descent(to_dlpack(search.rows), search.cosine, torch.get_num_threads())
    graph.widen(width)
    lists = NeighbourLists.empty(search.rows, search.k)
    work, trees, recall, gain = 0, _TREES, 0.0, 0.0
    while work < budget:
        # Descent spreads what the trees have found. When it has little left, more trees are due.
        is_planting = gain < 0.1 * (1 - recall)
        if is_planting:
            graph.plant(trees)
            work, trees = work + trees * _TREE_WORK, min(2 * trees, 8 * _TREES)
        else:
            graph.descend()
            work += round_work
        graph.measure(to_dlpack(sample), *map(to_dlpack, lists))
        found = lists.distances[sample] <= farthest * (1 + 1e-9)
        if meets_recall(found):
            graph.measure(to_dlpack(torch.arange(n_rows)), *map(to_dlpack, search.lists))
            return True
        old_recall, recall = recall, float(found.double().mean())
        gain = 1.0 if is_planting else recall - old_recall
        if progress and recall > old_recall:  # the last neighbours take the longest to find
            progress(min(n_rows - 1, int(n_rows * recall**4)), n_rows)
    return False
