"""Runs `kmeans` over a process group: the checks that all ranks make together, and the restarts."""

import secrets
import zlib
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ucl_fast.ops.backends import choose_backend
from ucl_fast.ops.inputs import Array, as_rows, check_finite, like, result_dtype, unit_rows
from ucl_fast.ops.kmeans.arguments import KMeansResult, as_weights, check_options, first_centroids
from ucl_fast.ops.kmeans.distributed_steps import (
    Shard,
    check_process_group,
    lloyd_shards,
    seed_shards,
)
from ucl_fast.ops.kmeans.seeding import seeding_draws


def fit_shards(
    points: Array,
    n_clusters: int,
    init: str | Array,
    n_init: int,
    max_iter: int,
    tol: float,
    seed: int | None,
    sample_weight: Array | None,
    metric: str,
    backend: str | None,
    group: Any,
) -> tuple[KMeansResult, int]:
    """Clusters the shards of all ranks in `group`. It takes and returns what `fit_kmeans` does."""
    check_process_group(group, "process_group")
    problem: Exception | None = None
    try:
        x = as_rows(points, "points")
        options = check_options(n_clusters, n_init, max_iter, tol, seed, metric)
        check_finite(x, "points")
        weights = as_weights(sample_weight, x, shard=True)
        backend_name = choose_backend(backend, x.device)
        start = None
        if not isinstance(init, str) or init not in ("k-means++", "random"):
            start = first_centroids(init, x[None], None, *options[:2], None, 1)[0]
        init_id = init if start is None else zlib.crc32(start.cpu().contiguous().numpy().data)
        shared = x.shape[1], result_dtype(x.dtype), options, metric, init_id
    except (ValueError, TypeError) as error:
        problem, shared = error, None
    seed = _check_ranks_agree(problem, shared, seed, group)

    spherical = metric == "cosine"
    shard_weights = None if weights is None else weights[0]
    shard = Shard(unit_rows(x) if spherical else x, shard_weights, group, backend_name)
    n_rows, mass = shard.sum_over_ranks(
        torch.stack([shard.weights.new_tensor(len(x)), shard.weights.sum()])
    )
    if n_clusters > n_rows:
        raise ValueError(f"n_clusters is {n_clusters}; expected at most the {n_rows:.0f} rows")
    if mass == 0:
        raise ValueError("sample_weight is all zero; expected at least one weight above 0")
    tolerance = shard.mean_variance() * tol if tol else 0.0
    starts = _draw_starts(shard, str(init), n_init, n_clusters, seed) if start is None else start[0]
    runs = (
        lloyd_shards(
            shard, unit_rows(first) if spherical else first, max_iter, tolerance, spherical
        )
        for first in starts
    )
    centroids, labels, inertia, n_iter = min(runs, key=lambda run: float(run[2]))
    n_filled = int(shard.sum_over_ranks(labels.bincount(minlength=n_clusters)).count_nonzero())
    fields = labels, centroids, inertia, labels.new_tensor(n_iter)
    labels, centroids, inertia, n_iter = (like(field[None], points)[0] for field in fields)
    return KMeansResult(
        labels=labels, centroids=centroids, inertia=inertia, n_iter=n_iter
    ), n_filled


def _check_ranks_agree(problem: Exception | None, shared: Any, seed: int | None, group: Any) -> int:
    """Checks that no rank had a `problem` and that all have the same `shared` settings.

    It raises on every rank, since one that stopped alone would leave the others waiting. It returns
    rank 0's seed, which that rank draws if `seed` is None.
    """
    reports: list[Any] = [None] * dist.get_world_size(group)
    own_seed = secrets.randbits(63) if seed is None else seed
    dist.all_gather_object(reports, (problem, shared, own_seed), group=group)
    for rank, (error, _, _) in enumerate(reports):
        if error is not None:
            raise type(error)(f"on rank {rank}, {error}")
    for rank, (_, theirs, _) in enumerate(reports):
        if theirs != reports[0][1]:
            raise ValueError(
                f"ranks 0 and {rank} differ in the points' width or type, or in an option: "
                f"{reports[0][1]} and {theirs}"
            )
    return int(reports[0][2])


def _draw_starts(shard: Shard, init: str, n_init: int, n_clusters: int, seed: int) -> list[Tensor]:
    """Returns each run's first centroids, which are the same on all ranks."""
    if init == "k-means++":
        draws = seeding_draws(np.random.default_rng(seed), n_init, n_clusters, 1)
        return [seed_shards(shard, run) for run in draws]
    rng = np.random.default_rng([seed, shard.rank])
    return [shard.draw_distinct_rows(rng, n_clusters) for _ in range(n_init)]
