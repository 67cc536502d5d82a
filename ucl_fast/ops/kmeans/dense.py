"""Runs K-means on dense rows: seeding, Lloyd's algorithm and restarts, on any backend."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.backends import choose_backend
from ucl_fast.ops.inputs import (
    Array,
    as_rows,
    check_finite,
    like,
    not_finite_error,
    result_dtype,
    unit_rows,
)
from ucl_fast.ops.kmeans.arguments import KMeansResult, as_weights, check_options, first_centroids
from ucl_fast.ops.kmeans.lloyd import lloyd_torch, mean_variance
from ucl_fast.ops.kmeans.seeding import kmeans_plusplus_torch


class _Job(NamedTuple):
    """Holds the checked arguments of a fit, as the backends take them."""

    points: Tensor  # (batch, n, d)
    weights: Tensor | None  # (batch, n)
    starts: Tensor | None  # (batch, n_runs, n_clusters, d), or None to seed from the draws
    draws: np.ndarray | None  # the uniform numbers of k-means++, (n_runs, n_clusters, trials)
    n_clusters: int
    n_runs: int
    max_iter: int
    tol: float
    spherical: bool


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
    """Runs `kmeans` in one process, without its warning.

    Returns the result, and the fewest non-empty clusters of any problem. `seeding_effort`
    multiplies the number of candidates that k-means++ tries for each centre.
    """
    original = as_rows(points, "points", batched=True)
    backend_name = choose_backend(backend, original.device)
    n_clusters, n_init, max_iter, tol, seed = check_options(
        n_clusters, n_init, max_iter, tol, seed, metric
    )
    if n_clusters > original.shape[-2]:
        raise ValueError(
            f"n_clusters is {n_clusters}; expected at most the {original.shape[-2]} rows of points"
        )
    if original.numel() == 0:
        raise ValueError(f"points has shape {tuple(original.shape)}; expected at least one problem")

    x = original if original.ndim == 3 else original[None]
    spherical = metric == "cosine"
    weights = as_weights(sample_weight, original)
    # In the other cases, the kernels find a row that is not finite as they read the points.
    if backend_name == "torch" or (backend_name == "triton" and spherical):
        check_finite(original, "points")
    if spherical:
        x = unit_rows(x)
    starts, draws = first_centroids(init, x, weights, n_clusters, n_init, seed, seeding_effort)
    if starts is not None:
        starts = starts.to(result_dtype(x.dtype))
        starts = (unit_rows(starts) if spherical else starts).contiguous()

    job = _Job(
        points=x,
        weights=weights,
        starts=starts,
        draws=draws,
        n_clusters=n_clusters,
        n_runs=n_init,
        max_iter=max_iter,
        tol=tol,
        spherical=spherical,
    )
    if backend_name == "native":
        fields, n_filled = _fit_native(job, original.shape)
    else:
        runs = _run_triton(job, original) if backend_name == "triton" else _run_torch(job)
        fields, n_filled = _pick_best_runs(*runs)
    results = [like(field, points) for field in fields]
    labels, centroids, inertia, n_iter = results if original.ndim == 3 else (r[0] for r in results)
    return KMeansResult(
        labels=labels, centroids=centroids, inertia=inertia, n_iter=n_iter
    ), n_filled


def _fit_native(job: _Job, shape: torch.Size) -> tuple[tuple[Tensor, ...], int]:
    """Fits in C++. Returns the result's fields, and the fewest non-empty clusters of a problem."""
    x = job.points
    batch, n, d = x.shape
    labels = x.new_empty((batch, n), dtype=torch.int64)
    centroids = x.new_empty((batch, job.n_clusters, d), dtype=result_dtype(x.dtype))
    inertia, n_iter = x.new_empty(batch, dtype=torch.float64), labels.new_empty(batch)
    bad_row, n_filled, _ = backends.native.kmeans(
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
        raise not_finite_error("points", bad_row, shape)
    return (labels, centroids, inertia, n_iter), n_filled


def _pick_best_runs(
    centroids: Tensor, labels: Tensor, inertia: Tensor, n_iter: Tensor
) -> tuple[tuple[Tensor, ...], int]:
    """Returns the fields of each problem's best run, and the fewest non-empty clusters.

    Each argument has the leading axes (batch, n_runs).
    """
    best = torch.arange(len(labels), device=labels.device), inertia.argmin(1)
    labels = labels[best].long()
    used = labels.new_zeros(len(labels), centroids.shape[2]).scatter_(1, labels, 1)
    return (labels, centroids[best], inertia[best], n_iter[best].long()), int(used.sum(1).min())


def _run_triton(job: _Job, original: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the centroids, labels, inertia and iterations of all runs, from the GPU kernels."""
    from ucl_fast.kernels.codes import compute_frames
    from ucl_fast.kernels.kmeans import lloyd
    from ucl_fast.kernels.moments import moments
    from ucl_fast.kernels.seeding import kmeans_plusplus

    x, starts = job.points, job.starts
    variances, sizes = moments(x)
    if not variances.isfinite().all():
        check_finite(original, "points")
    frames = compute_frames(x, result_dtype(x.dtype))
    if starts is None:
        rows = kmeans_plusplus(x, job.weights, torch.from_numpy(job.draws).to(x.device), frames)
        starts = x[torch.arange(len(x), device=x.device)[:, None, None], rows].to(frames.dtype)
    tolerances = variances * job.tol
    return lloyd(x, job.weights, starts, job.max_iter, tolerances, job.spherical, frames, sizes)


def _run_torch(job: _Job) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the centroids, labels, inertia and iterations of all runs, from the reference."""
    points, starts = job.points, job.starts
    if starts is None:
        assert job.draws is not None
        starts = kmeans_plusplus_torch(points, job.weights, job.draws)
        starts = starts.to(result_dtype(points.dtype))
    tolerances = mean_variance(points) * job.tol
    masses = tolerances.new_ones(points.shape[:2]) if job.weights is None else job.weights
    runs = [
        lloyd_torch(x, mass, start, job.max_iter, tolerance, job.spherical)
        for x, mass, its_starts, tolerance in zip(
            points, masses, starts, tolerances.tolist(), strict=True
        )
        for start in its_starts
    ]

    def stack(field: tuple[Any, ...]) -> Tensor:
        values = [torch.as_tensor(value, device=points.device) for value in field]
        return torch.stack(values).unflatten(0, starts.shape[:2])

    centroids, labels, inertia, n_iter = map(stack, zip(*runs, strict=True))
    return centroids, labels, inertia, n_iter
