"""Provides `kmeans`, which chooses between the plain, hierarchical and distributed fits."""

import warnings
from typing import Any, Literal

from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array
from ucl_fast.ops.kmeans.arguments import KMeansResult
from ucl_fast.ops.kmeans.dense import fit_kmeans
from ucl_fast.ops.kmeans.distributed import fit_shards
from ucl_fast.ops.kmeans.hierarchical import fit_hierarchically


class EmptyClustersWarning(UserWarning):
    """Warns that K-means ended with fewer non-empty clusters than were asked for."""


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
    hierarchical: bool = False,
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
        hierarchical: True is approximate, and faster for thousands of clusters. It
            splits the points into sqrt(n_clusters) regions and runs K-means in each, which leaves
            more inertia. The labels are still the nearest centroids, so a few clusters
            may stay empty. It takes one problem in one process, and no centroids as `init`.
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
    if hierarchical:
        if process_group is not None:
            raise ValueError("hierarchical is True; expected False with a process_group")
        result, n_filled = fit_hierarchically(*arguments)
    elif process_group is None:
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
