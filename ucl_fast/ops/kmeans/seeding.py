"""Chooses where K-means starts. Random numbers are drawn on the host, alike for every backend."""

import math

import numpy as np
import torch
from torch import Tensor

from ucl_fast.ops.devices import widest_float
from ucl_fast.ops.inputs import row_blocks


def seeding_draws(
    rng: np.random.Generator, n_runs: int, n_clusters: int, effort: int
) -> np.ndarray:
    """Returns uniform numbers for greedy k-means++, (n_runs, n_clusters, trials for each centre).

    An `effort` of 1 gives the usual 2 + ln k trials.
    """
    return rng.random((n_runs, n_clusters, effort * (2 + int(math.log(n_clusters)))))


def random_starts(
    rng: np.random.Generator, points: Tensor, weights: Tensor | None, n_runs: int, n_clusters: int
) -> Tensor:
    """Returns distinct rows of `points`, drawn by weight, as (batch, n_runs, n_clusters, d)."""
    batch, n, _ = points.shape
    chances = np.ones((1, n)) if weights is None else weights.numpy(force=True)
    index = random_rows(rng, chances, n_runs, n_clusters).to(points.device)
    return points[torch.arange(batch, device=points.device)[:, None, None], index]


def random_rows(
    rng: np.random.Generator, chances: np.ndarray, n_runs: int, n_clusters: int
) -> Tensor:
    """Draws distinct row indices by `chances` (batch, n), as (batch, n_runs, n_clusters)."""
    # These are the first k to arrive, if each waits an exponential time at the rate of its weight.
    arrivals = (-chances / rng.standard_exponential(chances.shape[1]) for _ in range(n_runs))
    rows = [torch.from_numpy(waits).topk(n_clusters, largest=False).indices for waits in arrivals]
    return torch.stack(rows, dim=1)


def kmeans_plusplus_torch(points: Tensor, weights: Tensor | None, draws: np.ndarray) -> Tensor:
    """Returns the centres of greedy k-means++, (batch, n_runs, n_clusters, d), as the reference.

    It reads nothing back from the device, and takes as many runs at once as a few hundred MB hold.
    """
    batch, n, _ = points.shape
    uniform = torch.from_numpy(draws).to(widest_float(points)).to(points.device)
    mass = uniform.new_ones(batch, n) if weights is None else weights.to(uniform.dtype)
    at_once = max(1, (1 << 24) // (batch * n * draws.shape[2]))
    return torch.cat([_seed_runs(points, mass, runs) for runs in uniform.split(at_once)], dim=1)


def _seed_runs(points: Tensor, mass: Tensor, uniform: Tensor) -> Tensor:
    """Returns the centres of the runs whose draws are `uniform` (n_runs, n_clusters, trials)."""
    batch, n, d = points.shape
    n_runs, n_clusters, _ = uniform.shape
    problem = torch.arange(batch, device=points.device)[:, None, None]
    mass = mass[:, None, :]
    closest = uniform.new_full((batch, n_runs, n), torch.inf)
    chosen = []
    for centre in range(n_clusters):
        if centre == 0:
            rows = _draw_rows(mass.expand_as(closest), uniform[:, 0, :1])
        else:
            rows = _draw_rows(mass * closest, uniform[:, centre])
        costs = _distances(points, points[problem, rows].view(batch, -1, d).to(uniform.dtype))
        costs = torch.minimum(costs.view(batch, n_runs, -1, n), closest[:, :, None])
        best = (costs * mass[:, :, None]).sum(3).argmin(2, keepdim=True)
        closest = costs.take_along_dim(best[..., None], 2)[:, :, 0]
        chosen.append(rows.take_along_dim(best, 2))
    return points[problem, torch.cat(chosen, dim=2)]


def _draw_rows(mass: Tensor, uniform: Tensor) -> Tensor:
    """Draws rows in proportion to `mass`. It sums integers, since CUDA's float cumsum varies."""
    share = (mass / mass.sum(2, keepdim=True)).nan_to_num(0.0)
    running = (share * 2.0**52).long().cumsum(2)
    total = running[:, :, -1:]
    targets = torch.minimum((uniform * total).long(), total - 1)
    return torch.searchsorted(running, targets, right=True)


def _distances(points: Tensor, candidates: Tensor) -> Tensor:
    """Returns squared distances (batch, candidates, n), about the first point to cancel less."""
    batch, n, d = points.shape
    origin = points[:, :1].to(candidates.dtype)
    c = candidates - origin
    result = c.new_empty(batch, c.shape[1], n)
    for rows in row_blocks(n, batch * d // 8):
        x = points[:, rows] - origin
        sizes = c.square().sum(2, keepdim=True) + x.square().sum(2)[:, None]
        result[:, :, rows] = torch.baddbmm(sizes, c, x.mT, alpha=-2).clamp_min(0)
    return result
