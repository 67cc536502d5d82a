"""Builds the graph that links each row to its nearest neighbours."""

from typing import Any

import torch
from torch import Tensor

from ucl_fast.data.progress import Progress
from ucl_fast.ops.neighbours.search import neighbours
from ucl_fast.training.ranks import Ranks

# Past this many rows, the search is approximate and finds only the close neighbours, so that its
# time grows about as the rows do.
LARGE_BATCH = 30_000
# A row is averaged with this many of its nearest neighbours, and they vote on its group.
CLOSE_NEIGHBOURS = 10
# Links to this many show whether two pieces are one class, since such pieces share many neighbours.
WIDE_NEIGHBOURS = 50


def neighbour_graph(units: Tensor, count: int, ranks: Ranks, progress: Progress) -> Tensor:
    """Returns the indices (n, count) of each row's nearest other rows, the nearest first.

    With several processes, each searches for its share of the rows and all get the whole graph.
    """
    count = min(count, len(units) - 1)
    options: dict[str, Any] = {"exact": len(units) <= LARGE_BATCH, "progress": progress}
    if ranks.size == 1:
        found: Tensor = neighbours(units, count, **options)[0]
        return found

    def search(rows: Tensor) -> Tensor:
        nearest = neighbours(units[rows], count + 1, units, **options)[0]
        itself_last = (nearest == rows[:, None]).byte().argsort(dim=1, stable=True)
        others: Tensor = nearest.gather(1, itself_last)
        return others[:, :count]

    return ranks.map(search, torch.arange(len(units), device=units.device).tensor_split(ranks.size))
