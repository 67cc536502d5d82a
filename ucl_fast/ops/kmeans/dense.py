"""K-means: seeding, Lloyd's algorithm and restarts."""

import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.backends import Backend, choose_backend
from ucl_fast.ops.inputs import (
    Array,
    as_rows,
    check_finite,
    like,
    not_finite,
    result_dtype,
    unit_rows,
)
from ucl_fast.ops.kmeans.arguments import KMeansResult, as_weights, check_options, first_centroids
from ucl_fast.ops.kmeans.distributed import fit_shards
from ucl_fast.ops.kmeans.lloyd import lloyd_torch, mean_variance
from ucl_fast.ops.kmeans.seeding import kmeans_plusplus_torch


class EmptyClustersWarning(UserWarning):
    """K-means ended with fewer non-empty clusters than were asked for."""


class _Job(NamedTuple):
    points: Tensor  # (batch, n, d)
    weights: Tensor | None  # (batch, n)
    starts: Tensor | None  # (batch, n_runs, n_clusters, d), or None to seed from the draws
    draws: np.ndarray | None
    n_clusters: int
    n_runs: int
    max_iter: int
    tol: float
    spherical: bool


def kmeans(
    points: Array,
    n_clusters: int,
    *,
    init: str | Array = "k-means++",
    n_init: int = 1,
    max_iter: int = 300,
    tol: float = 1e-4,
    seed: int | None = 0,
    sample_weight: Array | None = None,
    metric: Literal["euclidean", "cosine"] = "euclidean",
    backend: Backend | None = None,
    process_group: Any = None,
) -> KMeansResult:
    """Clusters `points`, (n, d) or (batch, n, d). Each problem of a batch ends as it would alone.

    Args:
        init: "k-means++", "random" (distinct rows), or the centroids to start from.
        n_init: Runs from different seedings; the one of least inertia is kept.
        max_iter: A run ends after this many iterations, or when no label changes.
        tol: A run also ends when the centroids' squared shifts add up to no more than this times
            the mean variance of the features.
        seed: Fixes the seeding. None draws a fresh one.
        sample_weight: A weight of at least 0 for each point.
        metric: "cosine" clusters a unit-length copy of the points around unit-length centroids.
        process_group: Each of its ranks gives a shard (n, d) of the points, of any size, and the
            same other arguments. Each gets its shard's labels, and the whole fit's other fields.
    """
    arguments = (
        points,
        n_clusters,
        init,
        n_init,
        max_iter,
        tol,
        seed,
        sample_weight,
        metric,
        backend,
    )
    if process_group is None:
        result, found = fit_kmeans(*arguments)
    else:
        result, found = fit_shards(*arguments, process_group)
    if found < n_clusters:
        warnings.warn(
            f"K-means filled only {found} of its {n_clusters} clusters: points has too few "
            "distinct rows, or max_iter ended the fit early",
            EmptyClustersWarning,
            stacklevel=2,
        )
    return result


def fit_kmeans(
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
    seeding_effort: int = 1,
) -> tuple[KMeansResult, int]:
    """`kmeans` without its warning: the result, and the fewest clusters that a problem filled."""
    given = as_rows(points, "points", batched=True)
    backend_name = choose_backend(backend, given.device)
    n_clusters, n_init, max_iter, tol, seed = check_options(
        n_clusters, n_init, max_iter, tol, seed, metric
    )
    if n_clusters > given.shape[-2]:
        raise ValueError(
            f"n_clusters is {n_clusters}; expected at most the {given.shape[-2]} rows of points"
        )
    if given.numel() == 0:
        raise ValueError(f"points has shape {tuple(given.shape)}; expected at least one problem")

    x = given if given.ndim == 3 else given[None]
    spherical = metric == "cosine"
    weights = as_weights(sample_weight, given)
    if backend_name == "torch" or (backend_name == "triton" and spherical):  # else, as it is read
        check_finite(given, "points")
    if spherical:
        x = unit_rows(x)
    starts, draws = first_centroids(init, x, weights, n_clusters, n_init, seed, seeding_effort)
    if starts is not None:
        starts = starts.to(result_dtype(x.dtype))
        starts = (unit_rows(starts) if spherical else starts).contiguous()

    job = _Job(x, weights, starts, draws, n_clusters, n_init, max_iter, tol, spherical)
    if backend_name == "native":
        fields, found = _fit_native(job, given.shape)
    else:
        runs = _runs_on_triton(job, given) if backend_name == "triton" else _runs_in_torch(job)
        fields, found = _best_of(*runs)
    results = (like(field, points) for field in fields)
    return KMeansResult(*(field if given.ndim == 3 else field[0] for field in results)), found


def _fit_native(job: _Job, shape: torch.Size) -> tuple[tuple[Tensor, ...], int]:
    x = job.points
    batch, n, d = x.shape
    labels = x.new_empty((batch, n), dtype=torch.int64)
    centroids = x.new_empty((batch, job.n_clusters, d), dtype=result_dtype(x.dtype))
    inertia, n_iter = x.new_empty(batch, dtype=torch.float64), labels.new_empty(batch)
    bad_row, found = backends.native.kmeans(
        to_dlpack(x.resolve_neg()),
        None if job.weights is None else to_dlpack(job.weights),
        None if job.starts is None else to_dlpack(job.starts),
        job.draws,
        job.n_clusters,
        job.n_runs,
        job.max_iter,
        job.tol,
        job.spherical,
        to_dlpack(centroids),
        to_dlpack(labels),
        to_dlpack(inertia),
        to_dlpack(n_iter),
        torch.get_num_threads(),
    )
    if bad_row >= 0:
        raise not_finite("points", bad_row, shape)
    return (labels, centroids, inertia, n_iter), found


def _best_of(
    centroids: Tensor, labels: Tensor, inertia: Tensor, n_iter: Tensor
) -> tuple[tuple[Tensor, ...], int]:
    """Each problem's best run, from fields with the axes (batch, n_runs)."""
    best = torch.arange(len(labels), device=labels.device), inertia.argmin(1)
    labels = labels[best].long()
    used = labels.new_zeros(len(labels), centroids.shape[2]).scatter_(1, labels, 1)
    return (labels, centroids[best], inertia[best], n_iter[best].long()), int(used.sum(1).min())


def _runs_on_triton(job: _Job, given: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from ucl_fast.kernels.codes import compute_frames
    from ucl_fast.kernels.kmeans import lloyd
    from ucl_fast.kernels.moments import moments
    from ucl_fast.kernels.seeding import kmeans_plusplus

    x, starts = job.points, job.starts
    variances, sizes = moments(x)
    if not variances.isfinite().all():
        check_finite(given, "points")
    frames = compute_frames(x, result_dtype(x.dtype))
    if starts is None:
        rows = kmeans_plusplus(x, job.weights, torch.from_numpy(job.draws).to(x.device), frames)
        starts = x[torch.arange(len(x), device=x.device)[:, None, None], rows].to(frames.dtype)
    tolerances = variances * job.tol
    return lloyd(x, job.weights, starts, job.max_iter, tolerances, job.spherical, frames, sizes)


def _runs_in_torch(job: _Job) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    points, starts = job.points, job.starts
    if starts is None:
        assert job.draws is not None
        starts = kmeans_plusplus_torch(points, job.weights, job.draws)
        starts = starts.to(result_dtype(points.dtype))
    tolerances = mean_variance(points) * job.tol
    masses = tolerances.new_ones(points.shape[:2]) if job.weights is None else job.weights
    runs = [
        lloyd_torch(x, mass, start, job.max_iter, tolerance, job.spherical)
        for x, mass, own, tolerance in zip(points, masses, starts, tolerances.tolist(), strict=True)
        for start in own
    ]
    centroids, labels, inertia, n_iter = (
        torch.stack([torch.as_tensor(value, device=points.device) for value in field]).unflatten(
            0, starts.shape[:2]
        )
        for field in zip(*runs, strict=True)
    )
    return centroids, labels, inertia, n_iter
