"""This module labels an unlabelled task by clustering its features."""

from typing import Any

import torch
from torch import Tensor

from ucl_fast.cluster.neighbours import reduce_and_smooth
from ucl_fast.ops.inputs import as_labels
from ucl_fast.ops.kmeans.fit import kmeans

_NAMES = ("kmeans", "cosine", "neighbours")
_RESTARTS = 10
_NEIGHBOURS = 9


def check_clusterer(clusterer: Any) -> None:
    """Raises unless this is the name of a clusterer, an estimator or a function."""
    if isinstance(clusterer, str):
        if clusterer not in _NAMES:
            raise ValueError(f"clusterer is {clusterer!r}; expected one of {', '.join(_NAMES)}")
    elif isinstance(clusterer, type) or not (
        callable(clusterer) or hasattr(clusterer, "fit_predict")
    ):
        raise TypeError(f"clusterer is {clusterer!r}; expected a name, an estimator or a function")


def cluster(clusterer: Any, features: Tensor, n_clusters: int, seed: int) -> Tensor:
    """Returns a label from 0 to `n_clusters - 1` for each row.

    Raises:
        ValueError: If the clusterer gives another number of clusters.
    """
    if isinstance(clusterer, str):
        metric: Any = "euclidean" if clusterer == "kmeans" else "cosine"
        # Averaging over more than a small part of a cluster would blur it into the next.
        count = min(_NEIGHBOURS, len(features) // n_clusters // 5)
        if clusterer == "neighbours" and count:
            features = reduce_and_smooth(features, count)
        found = kmeans(features, n_clusters, n_init=_RESTARTS, seed=seed, metric=metric).labels
    elif hasattr(clusterer, "fit_predict"):
        found = _configure_estimator(clusterer, n_clusters, seed).fit_predict(
            features.numpy(force=True)
        )
    else:
        found = clusterer(features, n_clusters)
    labels = as_labels(found, "the clusterer's result", len(features)).to(features.device)
    distinct, labels = torch.unique(labels, return_inverse=True)
    if len(distinct) != n_clusters:
        raise ValueError(
            f"n_classes is {n_clusters}, but clustering the images gave {len(distinct)} groups"
        )
    return labels


def _configure_estimator(estimator: Any, n_clusters: int, seed: int) -> Any:
    """Returns a copy of a scikit-learn estimator with this count, and this seed if it had none."""
    from sklearn.base import clone
    from sklearn.pipeline import Pipeline

    estimator = clone(estimator, safe=False)
    last = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    for name in ("n_clusters", "n_components"):
        if hasattr(last, name):
            setattr(last, name, n_clusters)
            break
    if getattr(last, "random_state", seed) is None:
        last.random_state = seed
    return estimator
