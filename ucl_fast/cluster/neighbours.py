"""Neighbours by cosine, and features that are averaged over them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.ops.inputs import row_blocks, unit_rows


def nearest_rows(units: Tensor, count: int) -> Tensor:
    """For each unit row (n, d), itself and then its `count` nearest others, or all there are."""
    found = []
    for rows in row_blocks(len(units), len(units) // 16):
        cosines = units[rows] @ units.T
        cosines.diagonal(rows.start).fill_(torch.inf)
        found.append(cosines.topk(min(count + 1, len(units))).indices)
    return torch.cat(found)


def smoothed(units: Tensor, neighbours: Tensor, rounds: int) -> Tensor:
    """Each row moved to its neighbours' mean direction, which draws a cluster together."""
    for _ in range(rounds):
        units = F.normalize(F.embedding_bag(neighbours, units, mode="mean"))
    return units


def drawn_together(features: Tensor, count: int) -> Tensor:
    """For K-means: the 64 main components, half whitened, averaged over `count` neighbours."""
    units = unit_rows(features).float()
    centred = units - units.mean(0)
    variances, axes = torch.linalg.eigh((centred.T @ centred).double())
    scales = (variances[-64:].clamp_min(0) + 1e-4 * variances[-1] + 1e-30) ** -0.25
    reduced = F.normalize(centred @ (axes[:, -64:] * scales).float())
    return smoothed(reduced, nearest_rows(reduced, count), 3)
