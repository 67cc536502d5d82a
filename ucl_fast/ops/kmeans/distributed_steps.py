"""Seeding and Lloyd's algorithm over the shards of a process group. Only sums and counts travel."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import result_dtype, row_blocks


def check_group(group: Any, name: str) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} is {group!r}; expected a torch.distributed process group")


class Shard:
    """This rank's points (n, d), of any number, and the sums that it takes part in."""

    def __init__(self, points: Tensor, weights: Tensor | None, group: Any, backend: Any) -> None:
        self.points, self.group, self.backend = points, group, backend
        ones = points.new_ones(len(points), dtype=torch.float64)
        self.weights = ones if weights is None else weights
        self.rank = dist.get_rank(group)

    def total(self, values: Tensor) -> Tensor:
        values = values.double().contiguous()
        dist.all_reduce(values, group=self.group)
        return values

    def by_rank(self, value: Tensor) -> Tensor:
        """Every rank's value."""
        values = self.weights.new_zeros(dist.get_world_size(self.group), *value.shape)
        values[self.rank] = value
        return self.total(values)

    def nearest(self, centroids: Tensor) -> tuple[Tensor, Tensor]:
        rounded = centroids.to(result_dtype(self.points.dtype))
        labels, distances = assign(self.points, rounded, backend=self.backend)
        return labels, distances.double()

    def mean_variance(self) -> float:
        n, d = self.points.shape
        blocks = [self.points[rows] for rows in row_blocks(n, d)]
        count = self.total(self.weights.new_tensor(n))
        mean = self.total(torch.stack([x.sum(0, dtype=torch.float64) for x in blocks]).sum(0))
        squares = torch.stack([(x - mean / count).square().sum() for x in blocks]).sum()
        return float(self.total(squares) / count / d)

    def draw(self, mass: Tensor, uniform: np.ndarray) -> Tensor:
        """Rows in proportion to `mass`, as if the shards were joined. Each is a sum of one."""
        running = mass.cumsum(0)
        ends = self.by_rank(running[-1:].sum()).cumsum(0)
        if ends[-1] == 0:  # every row sits on a centroid
            return self.draw(self.weights, uniform)
        targets = torch.from_numpy(uniform).to(ends) * ends[-1]
        mine = torch.searchsorted(ends, targets, right=True) == self.rank
        within = targets[mine] - (ends[self.rank - 1] if self.rank else 0)
        rows = torch.searchsorted(running, within, right=True).clamp_max(len(mass) - 1)
        drawn = ends.new_zeros(len(targets), self.points.shape[1])
        drawn[mine] = self.points[rows].double()
        return self.total(drawn)

    def distinct_rows(self, rng: np.random.Generator, count: int) -> Tensor:
        """The first rows to arrive, each after an exponential wait at the rate of its weight."""
        waits = torch.from_numpy(rng.standard_exponential(len(self.points))).to(self.weights)
        absent = waits.new_full((count,), -1.0)  # what a shard with too few rows offers
        speeds, rows = torch.cat([self.weights / waits, absent]).topk(count)
        winners = self.by_rank(speeds).flatten().topk(count).indices
        mine = winners // count == self.rank
        drawn = speeds.new_zeros(count, self.points.shape[1])
        drawn[mine] = self.points[rows[winners[mine] % count]].double()
        return self.total(drawn)


def seed_shards(shard: Shard, draws: np.ndarray) -> Tensor:
    """Greedy k-means++, from one run's draws (n_clusters, trials)."""
    closest = torch.full_like(shard.weights, torch.inf)
    chosen: list[Tensor] = []
    for uniform in draws:
        mass = shard.weights * closest if chosen else shard.weights
        candidates = shard.draw(mass, uniform if chosen else uniform[:1])
        costs = (torch.minimum(shard.nearest(row[None])[1], closest) for row in candidates)
        best = candidates[shard.total(torch.stack([c @ shard.weights for c in costs])).argmin()]
        closest = torch.minimum(shard.nearest(best[None])[1], closest)
        chosen.append(best)
    return torch.stack(chosen)


def lloyd_shards(
    shard: Shard, start: Tensor, max_iter: int, tolerance: float, spherical: bool
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `lloyd_torch`, with one all-reduce an iteration. The labels are this shard's."""
    centroids, n_iter = start.to(result_dtype(shard.points.dtype)), 0
    before = torch.full((len(shard.points),), -1, device=start.device)
    own = shard.weights.new_zeros(len(start), start.shape[1] + 2)  # sums, weight and members
    while n_iter < max_iter:
        n_iter += 1
        labels, distances = shard.nearest(centroids)
        changed = _move_rows(shard, own, before, labels)
        both = shard.total(torch.cat([own.flatten(), own.new_tensor([changed])]))
        totals, changed, before = both[:-1].view_as(own), int(both[-1]), labels
        repaired = _fill_empty_clusters(shard, own, totals[:, -1], labels, distances, centroids)
        if repaired:
            totals = shard.total(own.clone())
        elif not changed:
            break
        sums = totals[:, :-2]
        divisor = (sums.norm(dim=1) if spherical else totals[:, -2])[:, None]
        usable = (divisor > 0) & (totals[:, -1:] > 0)
        moved = torch.where(usable, sums / divisor, centroids).to(centroids.dtype)
        shift, centroids = float((moved.double() - centroids).square().sum()), moved
        if shift <= tolerance and not repaired:
            break
    labels, distances = shard.nearest(centroids)
    return centroids, labels, shard.total(distances @ shard.weights), n_iter


def _move_rows(shard: Shard, own: Tensor, old: Tensor, new: Tensor) -> int:
    """Only rows that change cluster touch the sums. Returns how many did."""
    moved = (old != new).nonzero()[:, 0]
    for block in row_blocks(len(moved), own.shape[1]):
        rows = moved[block]
        weight = shard.weights[rows, None]
        terms = torch.cat([shard.points[rows] * weight, weight, weight > 0], dim=1)
        leaves = old[rows] >= 0
        own.index_put_((new[rows],), terms, accumulate=True)
        own.index_put_((old[rows][leaves],), -terms[leaves], accumulate=True)
    return len(moved)


def _fill_empty_clusters(
    shard: Shard, own: Tensor, members: Tensor, labels: Tensor, distances: Tensor, centroids: Tensor
) -> bool:
    """The rank that has the furthest row moves it, by the rule of the single process."""
    members, repaired = members.clone(), False
    for empty in (members == 0).nonzero()[:, 0].tolist():
        floors = 1e-24 * centroids.double().square().sum(1)[labels]
        far = distances * ((shard.weights > 0) & (distances > floors) & (members[labels] > 1))
        furthest = shard.by_rank(torch.cat([far, far.new_zeros(1)]).max())
        if furthest.max() == 0:
            break
        if furthest.argmax() == shard.rank:
            old = labels.clone()
            labels[far.argmax()] = empty
            _move_rows(shard, own, old, labels)
        members, repaired = shard.total(own[:, -1].clone()), True
    return repaired
