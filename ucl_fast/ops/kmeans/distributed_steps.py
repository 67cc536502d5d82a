"""Runs k-means++ and Lloyd's algorithm over the shards of a process group.

Only sums, counts and candidate centres pass between the ranks, never the shards. An iteration's
all-reduce carries 8 * (k * (d + 2) + 1) bytes, whatever the number of rows.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import result_dtype, row_blocks


def check_process_group(group: Any, name: str) -> None:
    """Raises TypeError unless `group` is a process group or None."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} is {group!r}; expected a torch.distributed process group")


class Shard:
    """Holds this rank's points (n, d), which may be none, and reduces values over all ranks."""

    def __init__(self, points: Tensor, weights: Tensor | None, group: Any, backend: Any) -> None:
        self.points, self.group, self.backend = points, group, backend
        ones = points.new_ones(len(points), dtype=torch.float64)
        self.weights = ones if weights is None else weights
        self.rank = dist.get_rank(group)

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        """Returns the sum of `values` over all ranks, in float64. It may overwrite `values`."""
        values = values.double().contiguous()
        dist.all_reduce(values, group=self.group)
        return values

    def gather_from_ranks(self, value: Tensor) -> Tensor:
        """Returns every rank's `value`, stacked in the order of the ranks."""
        values = self.weights.new_zeros(dist.get_world_size(self.group), *value.shape)
        values[self.rank] = value
        return self.sum_over_ranks(values)

    def nearest(self, centroids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the nearest centroid of each of this rank's points, and the squared distance."""
        rounded = centroids.to(result_dtype(self.points.dtype))
        labels, distances = assign(self.points, rounded, backend=self.backend)
        return labels, distances.double()

    def mean_variance(self) -> float:
        """Returns the mean variance of the features, over the points of all ranks."""
        n, d = self.points.shape
        blocks = [self.points[rows] for rows in row_blocks(n, d)]
        count = self.sum_over_ranks(self.weights.new_tensor(n))
        mean = self.sum_over_ranks(
            torch.stack([x.sum(0, dtype=torch.float64) for x in blocks]).sum(0)
        )
        squares = torch.stack([(x - mean / count).square().sum() for x in blocks]).sum()
        return float(self.sum_over_ranks(squares) / count / d)

    def draw_rows(self, mass: Tensor, uniform: np.ndarray) -> Tensor:
        """Draws a row for each `uniform` number in proportion to `mass`, as if from joined shards.

        All ranks get the rows from one sum, to which only a row's owner adds more than zeros.
        """
        running = mass.cumsum(0)
        ends = self.gather_from_ranks(running[-1:].sum()).cumsum(0)
        if ends[-1] == 0:  # every row sits on a centroid
            return self.draw_rows(self.weights, uniform)
        targets = torch.from_numpy(uniform).to(ends) * ends[-1]
        mine = torch.searchsorted(ends, targets, right=True) == self.rank
        within = targets[mine] - (ends[self.rank - 1] if self.rank else 0)
        rows = torch.searchsorted(running, within, right=True).clamp_max(len(mass) - 1)
        drawn = ends.new_zeros(len(targets), self.points.shape[1])
        drawn[mine] = self.points[rows].double()
        return self.sum_over_ranks(drawn)

    def draw_distinct_rows(self, rng: np.random.Generator, count: int) -> Tensor:
        """Draws `count` distinct rows by weight from all shards, and returns them on every rank.

        They are the first to arrive, if each row waits an exponential time at the rate of its
        weight.
        """
        waits = torch.from_numpy(rng.standard_exponential(len(self.points))).to(self.weights)
        absent = waits.new_full((count,), -1.0)  # what a shard with too few rows offers
        speeds, rows = torch.cat([self.weights / waits, absent]).topk(count)
        winners = self.gather_from_ranks(speeds).flatten().topk(count).indices
        mine = winners // count == self.rank
        drawn = speeds.new_zeros(count, self.points.shape[1])
        drawn[mine] = self.points[rows[winners[mine] % count]].double()
        return self.sum_over_ranks(drawn)


def seed_shards(shard: Shard, draws: np.ndarray) -> Tensor:
    """Returns the centres of greedy k-means++, from one run's draws (n_clusters, trials)."""
    closest = torch.full_like(shard.weights, torch.inf)
    chosen: list[Tensor] = []
    for uniform in draws:
        mass = shard.weights * closest if chosen else shard.weights
        candidates = shard.draw_rows(mass, uniform if chosen else uniform[:1])
        costs = (torch.minimum(shard.nearest(row[None])[1], closest) for row in candidates)
        best = candidates[
            shard.sum_over_ranks(torch.stack([c @ shard.weights for c in costs])).argmin()
        ]
        closest = torch.minimum(shard.nearest(best[None])[1], closest)
        chosen.append(best)
    return torch.stack(chosen)


def lloyd_shards(
    shard: Shard, start: Tensor, max_iter: int, tolerance: float, spherical: bool
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Runs `lloyd_torch`'s steps with one all-reduce an iteration. The labels are this shard's."""
    centroids, n_iter = start.to(result_dtype(shard.points.dtype)), 0
    old_labels = torch.full((len(shard.points),), -1, device=start.device)
    # Each cluster has this shard's weighted sum of rows, then their weight, then their number.
    local_sums = shard.weights.new_zeros(len(start), start.shape[1] + 2)
    while n_iter < max_iter:
        n_iter += 1
        labels, distances = shard.nearest(centroids)
        changed = _move_rows(shard, local_sums, old_labels, labels)
        reduced = shard.sum_over_ranks(
            torch.cat([local_sums.flatten(), local_sums.new_tensor([changed])])
        )
        totals, changed = reduced[:-1].view_as(local_sums), int(reduced[-1])
        old_labels = labels
        repaired = _fill_empty_clusters(
            shard, local_sums, totals[:, -1], labels, distances, centroids
        )
        if repaired:
            totals = shard.sum_over_ranks(local_sums.clone())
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
    return centroids, labels, shard.sum_over_ranks(distances @ shard.weights), n_iter


def _move_rows(shard: Shard, local_sums: Tensor, old: Tensor, new: Tensor) -> int:
    """Moves the rows whose label changed between the local sums, and returns their number."""
    moved = (old != new).nonzero()[:, 0]
    for block in row_blocks(len(moved), local_sums.shape[1]):
        rows = moved[block]
        weight = shard.weights[rows, None]
        terms = torch.cat([shard.points[rows] * weight, weight, weight > 0], dim=1)
        leaves = old[rows] >= 0
        local_sums.index_put_((new[rows],), terms, accumulate=True)
        local_sums.index_put_((old[rows][leaves],), -terms[leaves], accumulate=True)
    return len(moved)


def _fill_empty_clusters(
    shard: Shard,
    local_sums: Tensor,
    members: Tensor,
    labels: Tensor,
    distances: Tensor,
    centroids: Tensor,
) -> bool:
    """Gives each empty cluster the furthest row of any rank, and returns whether any row moved.

    It follows the rule of `lloyd.fill_empty_clusters`. The rank that has the row moves it.
    """
    members, repaired = members.clone(), False
    for empty in (members == 0).nonzero()[:, 0].tolist():
        floors = 1e-24 * centroids.double().square().sum(1)[labels]
        far = distances * ((shard.weights > 0) & (distances > floors) & (members[labels] > 1))
        furthest = shard.gather_from_ranks(torch.cat([far, far.new_zeros(1)]).max())
        if furthest.max() == 0:
            break
        if furthest.argmax() == shard.rank:
            old = labels.clone()
            labels[far.argmax()] = empty
            _move_rows(shard, local_sums, old, labels)
        members, repaired = shard.sum_over_ranks(local_sums[:, -1].clone()), True
    return repaired
