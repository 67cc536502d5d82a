"""Neighbours by cosine, and features that are averaged over them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import check_width
from ucl_fast.ops.devices import in_float64
from ucl_fast.ops.inputs import unit_rows
from ucl_fast.ops.neighbours.search import neighbours


def nearest_rows(units: Tensor, count: int) -> Tensor:
    """For each unit row (n, d), itself and then its `count` nearest others, or all there are."""
    itself, count = (
        torch.arange(len(units), device=units.device)[:, None],
        min(count, len(units) - 1),
    )
    return torch.cat([itself, neighbours(units, count, metric="cosine")[0]], 1) if count else itself


def smoothed(units: Tensor, nearest: Tensor, rounds: int) -> Tensor:
    """Each row moved to its neighbours' mean direction, which draws a cluster together."""
    for _ in range(rounds):
        units = F.normalize(F.embedding_bag(nearest, units, mode="mean"))
    return units


def drawn_together(features: Tensor, count: int) -> Tensor:
    """For K-means: the 64 main components, half whitened, averaged over `count` neighbours."""
    check_width(features.shape[1])
    units = unit_rows(features).float()
    centred = units - units.mean(0)
    if centred.shape[1] > max(64, 2 * len(centred)):  # the same geometry in as many axes as rows
        centred = torch.linalg.qr(in_float64(centred).T, mode="r").R.T.float().to(units.device)
    variances, axes = torch.linalg.eigh(in_float64(centred.T @ centred))
    scales = (variances[-64:].clamp_min(0) + 1e-4 * variances[-1] + 1e-30) ** -0.25
    reduced = F.normalize(centred @ (axes[:, -64:] * scales).float().to(units.device))
    return smoothed(reduced, nearest_rows(reduced, count), 3)
