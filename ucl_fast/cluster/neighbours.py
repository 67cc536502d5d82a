"""Averages features over their nearest neighbours, which makes clusters tighter."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import check_width
from ucl_fast.ops.devices import to_float64
from ucl_fast.ops.inputs import unit_rows
from ucl_fast.ops.neighbours.search import neighbours


def _itself_and_nearest(units: Tensor, count: int) -> Tensor:
    """Returns each row's own index, and then those of up to `count` nearest others by cosine."""
    itself = torch.arange(len(units), device=units.device)[:, None]
    count = min(count, len(units) - 1)
    return torch.cat([itself, neighbours(units, count, metric="cosine")[0]], 1) if count else itself


def average_with_neighbours(units: Tensor, nearest: Tensor, rounds: int) -> Tensor:
    """Replaces each unit row, `rounds` times, with the mean direction of its `nearest` rows."""
    for _ in range(rounds):
        units = F.normalize(F.embedding_bag(nearest, units, mode="mean"))
    return units


def reduce_and_smooth(features: Tensor, count: int) -> Tensor:
    """Returns unit rows on which K-means finds classes more easily.

    They are the 64 principal components, half whitened, and averaged three times over each row's
    `count` nearest neighbours.
    """
    check_width(features.shape[1])
    units = unit_rows(features).float()
    centred = units - units.mean(0)
    if centred.shape[1] > max(64, 2 * len(centred)):
        # A QR factor keeps the distances between the rows, in only as many axes as there are rows.
        centred = torch.linalg.qr(to_float64(centred).T, mode="r").R.T.float().to(units.device)
    variances, axes = torch.linalg.eigh(to_float64(centred.T @ centred))
    scales = (variances[-64:].clamp_min(0) + 1e-4 * variances[-1] + 1e-30) ** -0.25
    reduced = F.normalize(centred @ (axes[:, -64:] * scales).float().to(units.device))
    return average_with_neighbours(reduced, _itself_and_nearest(reduced, count), 3)
