"""Implements the k-nearest-neighbour detector.

The paper is Sun et al., "Out-of-Distribution Detection with Deep Nearest Neighbors" (ICML 2022):
https://proceedings.mlr.press/v162/sun22d.html

With all features scaled to length 1, the score of a feature x is:

    |x - the k-th nearest known feature|
"""

from typing import Any, Self

from torch import Tensor

from ucl_fast.detectors.core.bank import BankDetector, on_sphere
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array, check_count, result_dtype, unit_rows

# These are the options of scikit-learn's NearestNeighbors that KNN supports. All are exact.
_SEARCH_OPTIONS = {
    "metric": ("minkowski", "euclidean", "l2", "cosine"),
    "p": (2,),
    "algorithm": ("auto", "brute"),
}


@register("knn", k=10)  # This k suits a class of 20 exemplars.
class KNN(BankDetector):
    """Scores features by the distance to the k-th nearest known feature. The search is exact.

    The paper is Sun et al. 2022: https://proceedings.mlr.press/v162/sun22d.html

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        k: Which neighbour's distance is the score.
        normalize: Scale features to length 1 first.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
        **knn_kwargs: Options of scikit-learn's `NearestNeighbors`. `metric` may be "euclidean" or
            "cosine".

    Raises:
        ValueError: An option is not supported, or fitting finds fewer than `k` known rows.

    Examples:
        >>> import torch
        >>> from ucl_fast.detectors import KNN
        >>> known = torch.tensor([[0.0, 0.0], [10.0, 0.0]])
        >>> knn = KNN(None, k=1, normalize=False).fit_features(known, [0, 1])
        >>> knn.predict_features(torch.tensor([[1.0, 0.0], [3.0, 4.0]])).round().tolist()
        [1.0, 5.0]
    """

    hyperparameter_space = {"k": [50, 100, 200, 500, 1000]}  # noqa: RUF012
    _state_names = ("bank",)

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

    def fit_features(self, z: Array, labels: Array) -> Self:
        """Fits the detector on features. The arguments have the names that pytorch-ood gives them.

        Args:
            z: Features (n, d), or maps or tokens that are averaged to that shape.
            labels: Each row's class. Rows with a label below 0 are left out.

        Returns:
            The detector itself.
        """
        return super().fit_features(z, labels)

    def _prepare(self, features: Tensor, is_query: bool) -> Tensor:
        """Returns rows whose Euclidean distances give the chosen metric."""
        features = features.to(result_dtype(features.dtype, self.dtype))
        if self.metric == "cosine":
            return on_sphere(features, is_query)
        return unit_rows(features) if self.normalize else features

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        if len(features) < self.k:
            raise ValueError(f"k is {self.k}; expected at most the {len(features)} known rows")
        self.bank = self._prepare(features, is_query=False)

    def score_rows(self, features: Tensor) -> Tensor:
        squares = self._distances(self._prepare(features, is_query=True), self.k)[:, -1]
        return squares / 2 if self.metric == "cosine" else squares.sqrt()
