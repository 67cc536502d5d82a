"""Checks the arguments of K-means and defines its result, for all forms of the fit."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ucl_fast.ops.devices import widest_float
from ucl_fast.ops.inputs import (
    Array,
    as_rows,
    as_tensor,
    check_count,
    check_finite,
    check_real,
    result_dtype,
)
from ucl_fast.ops.kmeans.seeding import random_starts, seeding_draws


@dataclass(frozen=True)
class KMeansResult:
    """Holds the best run of `kmeans`. For a batch, each field has the batch as its first axis."""

    labels: Array
    """The index of each point's nearest centroid, (n,) in int64."""
    centroids: Array
    """The centroids, (n_clusters, d), in float64 for float64 points and otherwise in float32."""
    inertia: Array
    """The weighted sum of squared distances to the nearest centroids, in float64."""
    n_iter: Array
    """The number of Lloyd iterations."""


def check_options(
    n_clusters: int, n_init: int, max_iter: int, tol: float, seed: int | None, metric: str
) -> tuple[int, int, int, float, int | None]:
    """Checks all options, and returns `n_clusters`, `n_init`, `max_iter`, `tol` and `seed`."""
    if metric not in ("euclidean", "cosine"):
        raise ValueError(f"metric is {metric!r}; expected 'euclidean' or 'cosine'")
    return (
        check_count(n_clusters, "n_clusters"),
        check_count(n_init, "n_init"),
        check_count(max_iter, "max_iter"),
        check_real(tol, "tol", zero=True),
        None if seed is None else check_count(seed, "seed", least=0),
    )


def as_weights(sample_weight: Array | None, points: Tensor, shard: bool = False) -> Tensor | None:
    """Checks the weights, and returns them as (batch, n) on the points' device, or None.

    They may all be zero only for a `shard` of a distributed fit.
    """
    if sample_weight is None:
        return None
    weights = as_tensor(sample_weight, "sample_weight").detach()
    if weights.shape != points.shape[:-1]:
        raise ValueError(
            f"sample_weight has shape {tuple(weights.shape)}; expected {tuple(points.shape[:-1])}"
        )
    weights = weights.to(widest_float(points)).to(points.device)
    weights = weights if weights.ndim == 2 else weights[None]
    if not ((weights >= 0) & weights.isfinite()).all():
        raise ValueError("sample_weight has a negative or non-finite entry; expected weights >= 0")
    if not shard and not (weights > 0).any(1).all():
        raise ValueError("sample_weight is all zero; expected at least one weight above 0")
    return weights.contiguous()


def first_centroids(
    init: str | Array,
    x: Tensor,
    weights: Tensor | None,
    n_clusters: int,
    n_init: int,
    seed: int | None,
    effort: int,
) -> tuple[Tensor | None, np.ndarray | None]:
    """Returns (each run's first centroids, None), or for k-means++ (None, its random draws)."""
    if isinstance(init, str):
        if init == "k-means++":
            return None, seeding_draws(np.random.default_rng(seed), n_init, n_clusters, effort)
        if init == "random":
            return random_starts(np.random.default_rng(seed), x, weights, n_init, n_clusters), None
        raise unknown_init(init)
    shape = (len(x), n_clusters, x.shape[2])
    return given_centroids(init, shape, result_dtype(x.dtype), n_init, x.device)[:, None], None


def unknown_init(init: str) -> ValueError:
    """Returns the error for an `init` string that names no method."""
    return ValueError(f"init is {init!r}; expected 'k-means++', 'random' or centroids")


def given_centroids(
    init: Array,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    n_init: int,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Checks the caller's centroids, and returns them in `shape` (batch, n_clusters, d)."""
    centroids = as_rows(init, "init", batched=True)
    if centroids.shape not in (shape, shape[1:]):
        raise ValueError(f"init has shape {tuple(centroids.shape)}; expected {shape[1:]}")
    if n_init != 1:
        raise ValueError(f"n_init is {n_init}; expected 1, since init gives the only start")
    centroids = centroids.to(dtype)
    check_finite(centroids, "init")
    return centroids.to(device).expand(shape)
