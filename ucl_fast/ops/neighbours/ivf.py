"""Finds approximate neighbours with an inverted file (IVF).

K-means cuts the bank into cells, and a query searches the cells near it. How near is not a setting:
a sample of the queries is searched exactly, and shows how far out the cells of true neighbours lie.
So hard data takes longer and keeps its recall. Where they lie far out, a graph is built by
NN-descent instead; and where neither would save much, the search is exact.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ucl_fast.ops.kmeans.dense import fit_kmeans
from ucl_fast.ops.neighbours.bank import NeighbourLists
from ucl_fast.ops.neighbours.nn_descent import RECALL, meets_recall, search_by_descent
from ucl_fast.ops.neighbours.running_search import RunningSearch

_SAMPLE = 1000  # This many queries are searched exactly, to measure the recall.
_TRAINING_ROWS = 24  # K-means is fitted on this many rows for each cell.
_ITERATIONS = 4  # K-means stops after this many.
_MOST_SHARE = 0.6  # Past this share of the bank, visiting cells takes as long as the exact search.
_PROBES_AT_ONCE = 1 << 22  # This many pairs of a query and a cell are held at once.


def search_near_cells(search: RunningSearch, progress: Callable[[int, int], None] | None) -> None:
    """Fills `search.lists` by cells, NN-descent or exact search, whichever is likely quickest."""
    queries, rows = search.queries, search.rows
    all_queries = torch.arange(len(queries), device=queries.device)
    n_cells = round(1.5 * math.sqrt(len(rows)))
    # Sorting the bank into cells, and the sample, cost as much as this many exact queries.
    if len(queries) < 4 * (n_cells + _SAMPLE) or len(rows) < _TRAINING_ROWS * n_cells:
        return search.search_whole_bank(all_queries, progress)

    rng = np.random.default_rng(0)
    sample = _draw_indices(rng, len(queries), _SAMPLE, queries.device)
    at, (truth, distances) = _search_sample(search, sample)
    centres = _fit_centres(search, rng, n_cells)
    cell_of_row = _nearest_cells(search, rows, centres, 1).indices[:, 0]
    cells = _nearest_cells(search, queries[at], centres, n_cells)
    most_cells, ratio, share = _choose_probes(
        cells, cell_of_row[truth], cell_of_row.bincount(minlength=n_cells)
    )
    # NN-descent may do as much work, in pairs for each row, as the best other way would.
    budget = min(1, share / _MOST_SHARE) * len(rows)
    if search.others_only and search_by_descent(search, at, distances[:, -1:], budget, progress):
        if progress:
            progress(len(queries), len(queries))
    elif share < _MOST_SHARE:
        _search_cells(search, centres, cell_of_row, most_cells, ratio, progress)
    else:
        return search.search_whole_bank(all_queries, progress)

    unfilled = search.lists.indices[:, -1].ge(len(rows)).nonzero()[:, 0]
    if len(unfilled):  # These queries found fewer than k rows, so they are searched again exactly.
        empty = NeighbourLists.empty(unfilled, search.k)
        search.lists.indices[unfilled] = empty.indices
        search.lists.distances[unfilled] = empty.distances
        search.search_whole_bank(unfilled)
    return None


def _search_cells(
    search: RunningSearch,
    centres: Tensor,
    cell_of_row: Tensor,
    most_cells: int,
    ratio: float,
    progress: Callable[[int, int], None] | None,
) -> None:
    """Searches, for each query, up to `most_cells` cells within `ratio` of its nearest one."""
    queries, rows, n_cells = search.queries, search.rows, len(centres)
    all_queries = torch.arange(len(queries), device=queries.device)
    members = _group_by_cell(cell_of_row, torch.arange(len(rows), device=rows.device), n_cells)
    parts = {cell: search.prepare_part(ids) for cell, ids in members}
    for block in all_queries.split(max(1024, _PROBES_AT_ONCE // most_cells)):
        begin, end = int(block[0]), int(block[-1]) + 1
        near = _nearest_cells(search, queries[begin:end], centres, most_cells)
        query, place = (_distance_ratios(near)[:, 1:] <= ratio).nonzero().T
        # Each query's nearest cell goes first: what it finds there rules out most rows of the rest.
        for cell, cell_queries in [
            *_group_by_cell(near.indices[:, 0], block, n_cells),
            *_group_by_cell(near.indices[query, place + 1], query + begin, n_cells),
        ]:
            if cell in parts:
                search.search_part(parts[cell], cell_queries)
        if progress:
            progress(end, len(queries))


def _search_sample(search: RunningSearch, at: Tensor) -> tuple[Tensor, NeighbourLists]:
    """Searches exactly for the queries `at`, and returns the finite ones and their neighbours.

    That search also checks that the bank is finite.
    """
    exact = RunningSearch(
        queries=search.queries,
        bank=search.bank,
        k=search.k,
        cosine=search.cosine,
        backend=search.backend,
        cache=search.cache,
    )
    exact.search_whole_bank(at)
    at = at[exact.lists.distances[at, 0].isfinite()]
    return at, NeighbourLists(exact.lists.indices[at], exact.lists.distances[at])


def _draw_indices(rng: np.random.Generator, n: int, count: int, device: torch.device) -> Tensor:
    """Returns `count` distinct random indices below `n`, sorted."""
    return torch.from_numpy(np.sort(rng.choice(n, count, replace=False))).to(device)


def _fit_centres(search: RunningSearch, rng: np.random.Generator, n_cells: int) -> Tensor:
    """Returns the centres of the cells, by a short K-means on a sample of the bank."""
    rows = search.rows[
        _draw_indices(rng, len(search.rows), _TRAINING_ROWS * n_cells, search.rows.device)
    ]
    metric = "cosine" if search.cosine else "euclidean"
    fit, _ = fit_kmeans(
        rows,
        n_cells,
        init="random",
        n_init=1,
        max_iter=_ITERATIONS,
        tol=0.0,
        seed=0,
        sample_weight=None,
        metric=metric,
        backend=search.backend,
    )
    centres: Tensor = fit.centroids
    return centres


def _nearest_cells(
    search: RunningSearch, rows: Tensor, centres: Tensor, count: int
) -> NeighbourLists:
    """Returns the `count` nearest cells of each of `rows`."""
    cell_search = RunningSearch(
        queries=rows, bank=centres, k=count, cosine=search.cosine, backend=search.backend
    )
    cell_search.search_whole_bank(torch.arange(len(rows), device=rows.device))
    return cell_search.lists


def _distance_ratios(cells: NeighbourLists) -> Tensor:
    """Returns each cell's squared distance to the query, over that of the query's nearest cell."""
    return (cells.distances / cells.distances[:, :1]).nan_to_num(1.0, math.inf)


def _choose_probes(cells: NeighbourLists, truth: Tensor, sizes: Tensor) -> tuple[int, float, float]:
    """Chooses how far queries must search to reach the recall, from the exact sample.

    Args:
        cells: All cells for each query of the sample, the nearest first.
        truth: The cell of each true neighbour of those queries.
        sizes: The number of rows in each cell.

    Returns:
        The most cells that a query visits, the largest distance ratio of a visited cell, and the
        share of the bank that this searches. That is all of it, if no less reaches the recall.
    """
    if len(truth) < _SAMPLE // 2:
        return len(sizes), math.inf, 1.0
    places, ratios = cells.indices.argsort(1).gather(1, truth).cpu(), _distance_ratios(cells).cpu()
    most_cells = int(np.quantile(places, 0.985, method="higher")) + 1
    needed = ratios.gather(1, places).masked_fill(places >= most_cells, math.inf)
    for ratio in np.quantile(needed, np.linspace(RECALL, 0.985, 36), method="higher").tolist():
        if meets_recall(needed <= ratio):
            visited = sizes[cells.indices[:, :most_cells]].cpu() * (ratios[:, :most_cells] <= ratio)
            return most_cells, ratio, int(visited.sum()) / len(truth) / int(sizes.sum())
    return len(sizes), math.inf, 1.0


def _group_by_cell(cells: Tensor, rows: Tensor, n_cells: int) -> Iterator[tuple[int, Tensor]]:
    """Yields each cell that occurs in `cells`, with the entries of `rows` that belong to it."""
    sizes = cells.bincount(minlength=n_cells).tolist()
    groups = rows[cells.int().argsort(stable=True)].split(sizes)
    return ((cell, group) for cell, group in enumerate(groups) if sizes[cell])
