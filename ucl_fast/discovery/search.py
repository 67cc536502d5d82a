"""The costly part of a discovery, which does not depend on how fine its classes are to be."""

from typing import NamedTuple

import torch
from torch import Tensor

from ucl_fast.cluster.copies import copy_radius, originals, usual_radius
from ucl_fast.cluster.neighbours import smoothed
from ucl_fast.data.rows import Progress, between
from ucl_fast.discovery.graph import CLOSE, LARGE, WIDE, neighbour_graph
from ucl_fast.discovery.overcluster import connected, pieces_of
from ucl_fast.discovery.space import search_space
from ucl_fast.discovery.watch import LEAST
from ucl_fast.training.ranks import Ranks

_FEW_COPIES = 0.99  # with this share of a large batch distinct, it is not searched again
_PIECE = 15  # rows


class Search(NamedTuple):
    """On the CPU. Copies count once: the graph has one of each, and then the exemplars."""

    original: Tensor
    """For each row of the batch, the one that it is a near-copy of, or itself."""
    units: Tensor
    graph: Tensor
    pieces: Tensor
    """Empty if there are too few distinct rows to search."""
    classes: Tensor
    """Each exemplar's, from 0."""


def close_count(min_size: int) -> int:
    return min(CLOSE, min_size - 1)


def search(
    rows: Tensor,
    exemplars: Tensor,
    classes: Tensor,
    min_size: int,
    seed: int,
    progress: Progress,
    ranks: Ranks,
) -> Search:
    """For the features of a batch, and of the exemplars, whose `classes` are on the CPU."""
    n_rows, classes = len(rows), classes.unique(return_inverse=True)[1]
    own, nothing = torch.arange(n_rows), (torch.empty(0, 0), classes[:0], classes[:0], classes)
    if n_rows < LEAST:
        return Search(own, *nothing)
    units, count = search_space(rows, exemplars, classes, seed), CLOSE if n_rows > LARGE else WIDE
    graph = neighbour_graph(units, count, ranks, between(progress, 0, 0.7)).cpu()
    among_rows, on_cpu = (
        torch.where(graph[:n_rows] < n_rows, graph[:n_rows], own[:, None]),
        rows.cpu(),
    )
    if len(classes):
        radius = usual_radius(exemplars.cpu(), classes, n_rows)
    else:  # a row's neighbours stand in for its class
        radii = [copy_radius(on_cpu[near], n_rows) for near in graph[:: max(1, n_rows // 50)]]
        radius = sorted(radii)[(len(radii) - 1) // 2]
    original = ranks.agree(originals(on_cpu, radius, among_rows).to(units.device)).cpu()
    distinct, place = original.unique(return_inverse=True)
    if (n := len(distinct)) < LEAST:
        return Search(original, *nothing)
    if n < n_rows:
        kept = torch.cat([distinct, torch.arange(n_rows, len(units))])
        units = units[kept]
        if n_rows > LARGE and n > _FEW_COPIES * n_rows:  # their links go to the originals
            graph = torch.cat([place, torch.arange(n, len(units))])[graph[kept]]
        else:
            graph = neighbour_graph(units, count, ranks, between(progress, 0.7, 0.8)).cpu()
    nearest = torch.cat([own[:n, None], graph[:n, : close_count(min_size)]], 1)
    smooth = smoothed(units, nearest.to(units.device), 1)
    size = min(_PIECE, min_size) * (2 if n_rows > LARGE else 1)
    pieces = ranks.agree(pieces_of(smooth, size, seed, between(progress, 0.8, 1)))
    pieces = connected(pieces.cpu(), nearest[:, 1:])
    return Search(original, units.cpu(), graph.int(), pieces, classes)
