"""Approximate neighbours: K-means cuts the bank into cells, and a query searches the near ones.

How near is not a setting. A sample of the queries is searched exactly, and shows how far out the
cells of true neighbours lie. Where the cells would save little, the search is exact.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ucl_fast.ops.bank_parts import Lists
from ucl_fast.ops.kmeans import fit_kmeans
from ucl_fast.ops.search import Search

_SAMPLE = 1000
# The share of the sample's neighbours that is found. The promise of 95% is at least 3.7 standard
# errors below it.
_RECALL = 0.97
_TRAINING_ROWS = 24  # for each cell
_ITERATIONS = 4


def search_near_cells(search: Search, progress: Callable[[int, int], None] | None) -> None:
    """Fills `search.lists`. Progress counts the searches of cells."""
    queries, rows = search.queries, search.rows
    everyone = torch.arange(len(queries), device=queries.device)
    n_cells = round(1.5 * math.sqrt(len(rows)))
    # Sorting the bank into cells, and the sample, cost as much as this many exact queries.
    if len(queries) < 4 * (n_cells + _SAMPLE) or len(rows) < _TRAINING_ROWS * n_cells:
        return search.everywhere(everyone, progress)

    rng = np.random.default_rng(0)
    sample = Search(queries, search.bank, search.k, search.cosine, search.backend, search.kept)
    at = _some(rng, len(queries), _SAMPLE, queries.device)
    sample.everywhere(at)  # which also checks the bank
    at = at[sample.lists.distances[at, 0].isfinite()]
    centres = _centres(search, rng, n_cells)
    truth = _nearest(search, rows[sample.lists.indices[at].flatten()], centres, 1).indices
    del sample
    reach = _reach(_nearest(search, queries[at], centres, n_cells), truth.view(-1, search.k))
    if reach is None:
        return search.everywhere(everyone, progress)

    first, further = _probes(search, centres, *reach)
    home = first if search.others_only else _nearest(search, rows, centres, 1).indices[:, 0]
    members = list(_by_cell(home, torch.arange(len(rows), device=rows.device), n_cells))
    parts = {cell: search.part(ids) for cell, ids in members}
    # Each query's nearest cell goes first: its neighbours there rule out most rows of the others.
    visits = [*_by_cell(first, everyone, n_cells), *_by_cell(*further, n_cells)]
    for done, (cell, visitors) in enumerate(visits, 1):
        if cell in parts:
            search.add(parts[cell], visitors)
        if progress:
            progress(done, len(visits))

    short = search.lists.indices[:, -1].ge(len(rows)).nonzero()[:, 0]
    if len(short):  # their cells held fewer than k rows
        for whole, fresh in zip(search.lists, Lists.empty(short, search.k), strict=True):
            whole[short] = fresh
        search.everywhere(short)
    return None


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


def _reach(cells: Lists, truth: Tensor) -> tuple[int, float] | None:
    """The most cells for a query, and the largest ratio among them; None if that saves little.

    `cells` lists all cells for each query of the sample, and `truth` those of its neighbours.
    """
    if not len(truth):
        return None
    places, ratios = cells.indices.argsort(1).gather(1, truth), _ratios(cells)
    most = int(places.flatten().kthvalue(math.ceil((1 + _RECALL) / 2 * places.numel())).values) + 1
    needed = ratios.gather(1, places).masked_fill(places >= most, math.inf).flatten()
    ratio = float(needed.kthvalue(math.ceil(_RECALL * len(needed))).values)
    return (most, ratio) if 8 * most < ratios.shape[1] else None


def _probes(
    search: Search, centres: Tensor, most: int, ratio: float
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Each query's nearest cell; and its other cells, as pairs of a cell and a query."""
    first, cells, visitors = [], [], []
    step = max(1024, (1 << 20) // most)
    for begin in range(0, len(search.queries), step):
        near = _nearest(search, search.queries[begin : begin + step], centres, most)
        query, place = (_ratios(near)[:, 1:] <= ratio).nonzero().T
        first.append(near.indices[:, 0].clone())
        cells.append(near.indices[query, place + 1].int())
        visitors.append(query + begin)
    return torch.cat(first), (torch.cat(cells), torch.cat(visitors))


def _by_cell(cells: Tensor, rows: Tensor, n_cells: int) -> Iterator[tuple[int, Tensor]]:
    sizes = cells.bincount(minlength=n_cells).tolist()
    groups = rows[cells.argsort(stable=True)].split(sizes)
    return ((cell, group) for cell, group in enumerate(groups) if sizes[cell])
