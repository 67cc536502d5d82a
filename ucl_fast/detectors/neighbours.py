"""Detectors that measure the distance to known features."""

from typing import Any, Self

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import class_means
from ucl_fast.detectors.core.base import FeaturesDetector
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.assign import assign
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array, check_count, result_dtype, unit_rows
from ucl_fast.ops.neighbours.search import NeighbourBank, neighbours

# The options of scikit-learn's NearestNeighbors that we can honour. Every algorithm is exact.
_SEARCH_OPTIONS = {
    "metric": ("minkowski", "euclidean", "l2", "cosine"),
    "p": (2,),
    "algorithm": ("auto", "brute"),
}


def _on_sphere(rows: Tensor, is_query: bool) -> Tensor:
    """Unit rows, between which the squared distance is twice the cosine distance.

    A zero row has cosine 0 with every other, so it gets a direction of its own in two more columns.
    """
    unit = unit_rows(rows)
    is_zero = (unit == 0).all(1, keepdim=True)
    return torch.cat([unit, is_zero * is_query, is_zero * (not is_query)], dim=1)


class BankDetector(FeaturesDetector):
    """Searches the known rows in `bank`, which it prepares once."""

    bank: Tensor
    _searchable: NeighbourBank | None = None

    def _distances(self, queries: Tensor, k: int) -> Tensor:
        """The squared distances to each query's k nearest known rows."""
        return self._nearest(queries, k)[1]

    def _nearest(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        bank: Tensor | NeighbourBank = self.bank
        if not torch.compiler.is_compiling():
            if self._searchable is None or self._searchable.rows is not self.bank:
                self._searchable = NeighbourBank(self.bank)
            bank = self._searchable
        indices, squares = neighbours(queries, k, bank, backend=self.backend)
        return indices, squares


@register("knn", k=10)  # which suits a class of 20 exemplars
class KNN(BankDetector):
    """The distance to the k-th nearest known feature (Sun et al. 2022). The search is exact.

    Args:
        normalize: Scale features to unit length first.
        knn_kwargs: `metric` may be "euclidean" or "cosine".
    """

    hyperparameter_space = {"k": [50, 100, 200, 500, 1000]}  # noqa: RUF012
    _fitted = ("bank",)

    def __init__(
        self,
        encoder: Model | None,
        k: int = 50,
        normalize: bool = True,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
        **knn_kwargs: Any,
    ) -> None:
        super().__init__(encoder, channel_axis=channel_axis, dtype=dtype, backend=backend)
        for name, value in knn_kwargs.items():
            if value not in _SEARCH_OPTIONS.get(name, ()):
                raise ValueError(f"KNN does not support {name}={value!r}; it has {_SEARCH_OPTIONS}")
        self.k, self.normalize = check_count(k, "k"), normalize
        self.metric = "cosine" if knn_kwargs.get("metric") == "cosine" else "euclidean"

    @property
    def _n_features(self) -> int:
        return self.bank.shape[1] - 2 * (self.metric == "cosine")

    def fit_features(self, z: Array, labels: Array) -> Self:  # pytorch-ood's name, for KNN alone
        return super().fit_features(z, labels)

    def _prepared(self, features: Tensor, is_query: bool) -> Tensor:
        features = features.to(result_dtype(features.dtype, self.dtype))
        if self.metric == "cosine":
            return _on_sphere(features, is_query)
        return unit_rows(features) if self.normalize else features

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        if len(features) < self.k:
            raise ValueError(f"k is {self.k}; expected at most the {len(features)} known rows")
        self.bank = self._prepared(features, is_query=False)

    def score_rows(self, features: Tensor) -> Tensor:
        squares = self._distances(self._prepared(features, is_query=True), self.k)[:, -1]
        return squares / 2 if self.metric == "cosine" else squares.sqrt()


@register("nearest_mean")
class NearestMean(FeaturesDetector):
    """The cosine distance, 1 - cos, to the nearest mean of a class's features."""

    _fitted = ("means",)
    means: Tensor

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        self.means = class_means(features, labels)[0]

    def score_rows(self, features: Tensor) -> Tensor:
        dtype = result_dtype(features.dtype, self.dtype)
        queries, means = _on_sphere(features.to(dtype), True), _on_sphere(self.means, False)
        squares: Tensor = assign(queries, means.to(dtype), backend=self.backend)[1]
        return squares / 2
