"""Runs the costly steps of a discovery, which do not depend on how fine its classes are to be."""

import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from ucl_fast.cluster.copies import copy_radius, find_originals, median_copy_radius
from ucl_fast.cluster.neighbours import average_with_neighbours
from ucl_fast.data.progress import Progress, stage_progress
from ucl_fast.discovery.graph import CLOSE_NEIGHBOURS, LARGE_BATCH, WIDE_NEIGHBOURS, neighbour_graph
from ucl_fast.discovery.overcluster import cut_into_pieces, split_disconnected
from ucl_fast.discovery.space import project_for_search
from ucl_fast.training.ranks import Ranks

MIN_GROUP_SIZE = 3
"""Fewer distinct rows than this are neither searched nor watched."""
# If this share of a large batch is distinct, the copies' links are moved to their originals, which
# spares a second neighbour search.
_MOSTLY_DISTINCT = 0.99
# Pieces of about this many rows are nearly all of one class. They are never cut larger than the
# smallest class, except that a large batch gets pieces of twice the size.
_PIECE_SIZE = 15


class SearchResult(NamedTuple):
    """The neighbour graph and the pieces of a batch, on the CPU. Near-copies count once.

    A saved discovery holds these tensors under the names of the fields.
    """

    original: Tensor
    """For each row of the batch, the row that it is a near-copy of, or its own index."""
    units: Tensor
    """The distinct rows and then the exemplars, as unit rows in the search space."""
    graph: Tensor
    """The nearest neighbours of each of `units`."""
    pieces: Tensor
    """Each distinct row's piece. It is empty if there are too few distinct rows to search."""
    classes: Tensor
    """Each exemplar's class, numbered from 0."""


def count_close_neighbours(min_size: int) -> int:
    """Returns how many neighbours count as close: no more than the smallest class can hold."""
    return min(CLOSE_NEIGHBOURS, min_size - 1)


def search(
    rows: Tensor,
    exemplars: Tensor,
    classes: Tensor,
    min_size: int,
    seed: int,
    progress: Progress,
    ranks: Ranks,
) -> SearchResult:
    """Projects a batch, builds its neighbour graph, sets copies aside and cuts it into pieces.

    Args:
        rows: The batch's features.
        exemplars: The features of the known classes' exemplars, which may be none.
        classes: Each exemplar's class, on the CPU.
        min_size: The fewest rows that a class may have.
        seed: Seeds the projection and K-means.
        progress: Called with the work done and the work in all.
        ranks: The processes that share the search. All return the same pieces.
    """
    n_rows, classes = len(rows), classes.unique(return_inverse=True)[1]
    if n_rows < MIN_GROUP_SIZE:
        return _without_pieces(torch.arange(n_rows), classes)
    is_large = n_rows > LARGE_BATCH
    count = CLOSE_NEIGHBOURS if is_large else WIDE_NEIGHBOURS
    units = project_for_search(rows, exemplars, classes, seed)
    graph = neighbour_graph(units, count, ranks, stage_progress(progress, 0, 0.7)).cpu()

    original = _find_copies(rows.cpu(), exemplars, classes, graph)
    original = ranks.agree(original.to(units.device)).cpu()
    distinct, place = original.unique(return_inverse=True)
    if (n := len(distinct)) < MIN_GROUP_SIZE:
        return _without_pieces(original, classes)
    if n < n_rows:
        kept = torch.cat([distinct, torch.arange(n_rows, len(units))])
        units = units[kept]
        if is_large and n > _MOSTLY_DISTINCT * n_rows:
            new_index = torch.cat([place, torch.arange(n, len(units))])
            graph = new_index[graph[kept]]
        else:
            graph = neighbour_graph(units, count, ranks, stage_progress(progress, 0.7, 0.8)).cpu()

    close = graph[:n, : count_close_neighbours(min_size)]
    with_itself = torch.cat([torch.arange(n)[:, None], close], 1)
    smooth = average_with_neighbours(units, with_itself.to(units.device), 1)
    size = min(_PIECE_SIZE, min_size) * (2 if is_large else 1)
    pieces = ranks.agree(cut_into_pieces(smooth, size, seed, stage_progress(progress, 0.8, 1)))
    return SearchResult(
        original=original,
        units=units.cpu(),
        graph=graph.int(),
        pieces=split_disconnected(pieces.cpu(), with_itself[:, 1:]),
        classes=classes,
    )


def _find_copies(rows: Tensor, exemplars: Tensor, classes: Tensor, graph: Tensor) -> Tensor:
    """Returns, for each row, the first row that it is a near-copy of, or its own index."""
    n_rows = len(rows)
    if len(classes):
        radius = median_copy_radius(exemplars.cpu(), classes, n_rows)
    else:  # With no known class, a row's neighbours stand in for its class.
        radii = [copy_radius(rows[near], n_rows) for near in graph[:: max(1, n_rows // 50)]]
        radius = statistics.median_low(radii)
    # A link to an exemplar becomes a link to the row itself, which is ignored.
    nearest = torch.where(graph[:n_rows] < n_rows, graph[:n_rows], torch.arange(n_rows)[:, None])
    return find_originals(rows, radius, nearest)


def _without_pieces(original: Tensor, classes: Tensor) -> SearchResult:
    """Returns the result for a batch with too few distinct rows to search."""
    empty = classes[:0]
    return SearchResult(
        original=original, units=torch.empty(0, 0), graph=empty, pieces=empty, classes=classes
    )
