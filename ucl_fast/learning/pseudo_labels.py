"""Labels for an unlabelled task, from clustering its features."""

from typing import Any, Literal

import torch
from torch import Tensor

from ucl_fast.ops.inputs import as_labels
from ucl_fast.ops.kmeans import kmeans

_METRICS: dict[str, Literal["euclidean", "cosine"]] = {"kmeans": "euclidean", "cosine": "cosine"}
_RESTARTS = 10


def check_clusterer(clusterer: Any) -> None:
    if isinstance(clusterer, str):
        if clusterer not in _METRICS:
            raise ValueError(f"clusterer is {clusterer!r}; expected {' or '.join(_METRICS)}")
    elif isinstance(clusterer, type) or not (
        callable(clusterer) or hasattr(clusterer, "fit_predict")
    ):
        raise TypeError(f"clusterer is {clusterer!r}; expected a name, an estimator or a function")


def cluster(clusterer: Any, features: Tensor, n_clusters: int, seed: int) -> Tensor:
    """Labels from 0 to n_clusters - 1, each of them used."""
    if isinstance(clusterer, str):
        metric = _METRICS[clusterer]
        found = kmeans(features, n_clusters, n_init=_RESTARTS, seed=seed, metric=metric).labels
    elif hasattr(clusterer, "fit_predict"):
        found = _configured(clusterer, n_clusters, seed).fit_predict(features.numpy(force=True))
    else:
        found = clusterer(features, n_clusters)
    labels = as_labels(found, "the clusterer's result", len(features)).to(features.device)
    distinct, labels = torch.unique(labels, return_inverse=True)
    if len(distinct) != n_clusters:
        raise ValueError(
            f"n_classes is {n_clusters}, but clustering the images gave {len(distinct)} groups"
        )
    return labels


def _configured(estimator: Any, n_clusters: int, seed: int) -> Any:
    """A copy of a scikit-learn estimator with this task's count, and a seed if it had none."""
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
