"""The graph that joins each row to its nearest neighbours."""

from typing import Any

import torch
from torch import Tensor

from ucl_fast.data.rows import Progress
from ucl_fast.ops.neighbours.search import neighbours
from ucl_fast.training.ranks import Ranks

LARGE = 30_000  # rows, past which the search is approximate, and for the close neighbours only
CLOSE, WIDE = 10, 30  # neighbours: those that vote on a row, and those that join pieces


def neighbour_graph(units: Tensor, count: int, ranks: Ranks, progress: Progress) -> Tensor:
    """Each row's `count` nearest others. Each rank searches for its share of the rows."""
    count = min(count, len(units) - 1)
    options: dict[str, Any] = {"exact": len(units) <= LARGE, "progress": progress}
    if ranks.size == 1:
        found: Tensor = neighbours(units, count, **options)[0]
        return found

    def search(rows: Tensor) -> Tensor:
        both = neighbours(units[rows], count + 1, units, **options)[0]
        others: Tensor = both.gather(1, (both == rows[:, None]).byte().argsort(dim=1, stable=True))
        return others[:, :count]

    return ranks.map(search, torch.arange(len(units), device=units.device).tensor_split(ranks.size))
