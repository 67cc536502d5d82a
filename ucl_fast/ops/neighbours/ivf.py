"""Approximate neighbours: K-means cuts the bank into cells, and a query searches the near ones.

How near is not a setting. A sample of the queries is searched exactly, and shows how far out the
cells of true neighbours lie. Where that is far, a graph is built by descent instead; and where
neither would save much, the search is exact.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ucl_fast.ops.kmeans.dense import fit_kmeans
from ucl_fast.ops.neighbours.bank import Lists
from ucl_fast.ops.neighbours.nn_descent import RECALL, descend, is_enough
from ucl_fast.ops.neighbours.running_search import Search

_SAMPLE = 1000
_TRAINING_ROWS = 24  # for each cell
_ITERATIONS = 4
_MOST_SHARE = 0.6  # of the bank; past this, visiting cells takes as long as the exact search
_PROBES_AT_ONCE = 1 << 22


def search_near_cells(search: Search, progress: Callable[[int, int], None] | None) -> None:
    """Fills `search.lists`. Progress counts queries."""
    queries, rows = search.queries, search.rows
    everyone = torch.arange(len(queries), device=queries.device)
    n_cells = round(1.5 * math.sqrt(len(rows)))
    # Sorting the bank into cells, and the sample, cost as much as this many exact queries.
    if len(queries) < 4 * (n_cells + _SAMPLE) or len(rows) < _TRAINING_ROWS * n_cells:
        return search.everywhere(everyone, progress)

    rng = np.random.default_rng(0)
    at, (truth, distances) = _sample(search, _some(rng, len(queries), _SAMPLE, queries.device))
    centres = _centres(search, rng, n_cells)
    home = _nearest(search, rows, centres, 1).indices[:, 0]
    cells = _nearest(search, queries[at], centres, n_cells)
    most, ratio, share = _reach(cells, home[truth], home.bincount(minlength=n_cells))
    budget = min(1, share / _MOST_SHARE) * len(rows)
    if search.others_only and descend(search, at, distances[:, -1:], budget, progress):
        if progress:
            progress(len(queries), len(queries))
    elif share < _MOST_SHARE:
        _visit(search, centres, home, most, ratio, progress)
    else:
        return search.everywhere(everyone, progress)

    short = search.lists.indices[:, -1].ge(len(rows)).nonzero()[:, 0]
    if len(short):  # they met fewer than k rows
        for whole, fresh in zip(search.lists, Lists.empty(short, search.k), strict=True):
            whole[short] = fresh
        search.everywhere(short)
    return None


def _visit(
    search: Search,
    centres: Tensor,
    home: Tensor,
    most: int,
    ratio: float,
    progress: Callable[[int, int], None] | None,
) -> None:
    queries, rows, n_cells = search.queries, search.rows, len(centres)
    everyone = torch.arange(len(queries), device=queries.device)
    members = _by_cell(home, torch.arange(len(rows), device=rows.device), n_cells)
    parts = {cell: search.part(ids) for cell, ids in members}
    for block in everyone.split(max(1024, _PROBES_AT_ONCE // most)):
        begin, end = int(block[0]), int(block[-1]) + 1
        near = _nearest(search, queries[begin:end], centres, most)
        query, place = (_ratios(near)[:, 1:] <= ratio).nonzero().T
        # Each query's nearest cell goes first: what it finds there rules out most rows of the rest.
        for cell, visitors in [
            *_by_cell(near.indices[:, 0], block, n_cells),
            *_by_cell(near.indices[query, place + 1], query + begin, n_cells),
        ]:
            if cell in parts:
                search.add(parts[cell], visitors)
        if progress:
            progress(end, len(queries))


def _sample(search: Search, at: Tensor) -> tuple[Tensor, Lists]:
    """Those of these queries that are finite, and their true neighbours. It checks the bank too."""
    exact = Search(
        search.queries, search.bank, search.k, search.cosine, search.backend, search.kept
    )
    exact.everywhere(at)
    at = at[exact.lists.distances[at, 0].isfinite()]
    return at, Lists(exact.lists.indices[at], exact.lists.distances[at])


def _some(rng: np.random.Generator, n: int, count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.sort(rng.choice(n, count, replace=False))).to(device)


def _centres(search: Search, rng: np.random.Generator, n_cells: int) -> Tensor:
    rows = search.rows[_some(rng, len(search.rows), _TRAINING_ROWS * n_cells, search.rows.device)]
    metric = "cosine" if search.cosine else "euclidean"
    fit = fit_kmeans(rows, n_cells, "random", 1, _ITERATIONS, 0.0, 0, None, metric, search.backend)
    centres: Tensor = fit[0].centroids
    return centres


def _nearest(search: Search, rows: Tensor, centres: Tensor, count: int) -> Lists:
    among = Search(rows, centres, count, search.cosine, search.backend)
    among.everywhere(torch.arange(len(rows), device=rows.device))
    return among.lists


def _ratios(cells: Lists) -> Tensor:
    """Each cell's squared distance over the nearest one's."""
    return (cells.distances / cells.distances[:, :1]).nan_to_num(1.0, math.inf)


def _reach(cells: Lists, truth: Tensor, sizes: Tensor) -> tuple[int, float, float]:
    """The most cells for a query, the largest ratio among them, and the share of the bank in those.

    `cells` lists all cells for each query of the sample, and `truth` those of its neighbours.
    """
    if len(truth) < _SAMPLE // 2:
        return len(sizes), math.inf, 1.0
    places, ratios = cells.indices.argsort(1).gather(1, truth).cpu(), _ratios(cells).cpu()
    most = int(np.quantile(places, 0.985, method="higher")) + 1
    needed = ratios.gather(1, places).masked_fill(places >= most, math.inf)
    for ratio in np.quantile(needed, np.linspace(RECALL, 0.985, 36), method="higher").tolist():
        if is_enough(needed <= ratio):
            visited = sizes[cells.indices[:, :most]].cpu() * (ratios[:, :most] <= ratio)
            return most, ratio, int(visited.sum()) / len(truth) / int(sizes.sum())
    return len(sizes), math.inf, 1.0


def _by_cell(cells: Tensor, rows: Tensor, n_cells: int) -> Iterator[tuple[int, Tensor]]:
    sizes = cells.bincount(minlength=n_cells).tolist()
    groups = rows[cells.int().argsort(stable=True)].split(sizes)
    return ((cell, group) for cell, group in enumerate(groups) if sizes[cell])
