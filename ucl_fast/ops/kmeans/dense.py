"""Runs K-means on dense rows: seeding, Lloyd's algorithm and restarts, on any backend."""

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
    not_finite_error,
    result_dtype,
    unit_rows,
)
from ucl_fast.ops.kmeans.arguments import KMeansResult, as_weights, check_options, first_centroids
from ucl_fast.ops.kmeans.distributed import fit_shards
from ucl_fast.ops.kmeans.lloyd import lloyd_torch, mean_variance
from ucl_fast.ops.kmeans.seeding import kmeans_plusplus_torch


class EmptyClustersWarning(UserWarning):
    """Warns that K-means ended with fewer non-empty clusters than were asked for."""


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
    """Clusters points by Lloyd's algorithm, and returns the best of `n_init` runs.

    A cluster that becomes empty takes the row that is furthest from its centroid. On the C++ and
    Triton backends, a seed gives the same bits on one device and instruction set, whatever the
    number of threads. No global random generator is used.

    Args:
        points: The rows to cluster, (n, d) or (batch, n, d). Each problem of a batch ends as it
            would alone.
        n_clusters: The number of clusters, from 1 to n.
        init: "k-means++", "random" (distinct rows), or the centroids to start from, which needs
            `n_init=1`.
        n_init: The number of runs from different seedings. The one of least inertia is kept.
        max_iter: A run ends after this many iterations, or when no label changes.
        tol: A run also ends when the centroids' squared shifts add up to no more than this times
            the mean variance of the features.
        seed: Fixes the seeding. None draws a fresh one.
        sample_weight: A weight of at least 0 for each point. They must not all be 0.
        metric: "euclidean", or "cosine" to cluster a unit-length copy of the points around
            unit-length centroids.
        backend: "auto", "native", "triton" or "torch". None takes `UCL_FAST_BACKEND`, or "auto".
        process_group: A `torch.distributed` group, to cluster the rows of all its ranks. Each rank
            gives a shard (n, d) of any size, even empty, and the same other arguments. Each gets
            its shard's labels, and the whole fit's other fields. A mistake on one rank raises on
            all. An iteration is one all-reduce of the clusters' sums, but k-means++ takes three for
            each centre, so prefer `init="random"` for many clusters.

    Returns:
        The labels, centroids, inertia and number of iterations, as tensors if `points` is one and
        as NumPy values otherwise.

    Raises:
        ValueError: A shape is wrong, an option is out of range, the backend cannot run, or a row is
            not finite; the message names that row.
        TypeError: `points` is not a dense array of real numbers, or an option has the wrong type.

    Warns:
        EmptyClustersWarning: Some clusters stayed empty, as with too few distinct rows.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> points = torch.tensor([[0.0], [2.0], [10.0], [12.0]])
        >>> fit = uf.kmeans(points, 2)
        >>> sorted(fit.centroids[:, 0].tolist()), float(fit.inertia)
        ([1.0, 11.0], 4.0)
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
        result, n_filled = fit_kmeans(*arguments)
    else:
        result, n_filled = fit_shards(*arguments, process_group)
    if n_filled < n_clusters:
        warnings.warn(
            f"K-means filled only {n_filled} of its {n_clusters} clusters: points has too few "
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
    bad_row, n_filled = backends.native.kmeans(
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
