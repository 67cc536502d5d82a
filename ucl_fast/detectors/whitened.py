"""A detector that joins the nearest class with the nearest known rows."""

from typing import Any

from torch import Tensor

from ucl_fast.cluster.whitening import class_moments, directions, whitening
from ucl_fast.detectors.base import FeaturesDetector
from ucl_fast.detectors.models import Model
from ucl_fast.ops.assign import assign
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import check_count, unit_rows
from ucl_fast.ops.kth_distance import kth_distance


class MeanAndNeighbour(FeaturesDetector):
    """The cosine distance to the nearest class mean, plus that to the k-th nearest known row.

    Both are measured after whitening by the scatter within classes. With fewer than k known rows,
    the furthest one counts.
    """

    _fitted = ("means", "whitening", "bank")
    means: Tensor
    whitening: Tensor
    bank: Tensor

    def __init__(
        self,
        encoder: Model | None,
        k: int = 5,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, dtype=dtype, backend=backend)
        self.k = check_count(k, "k")

    def _directions(self, features: Tensor) -> Tensor:
        return directions(unit_rows(features).float(), self.means, self.whitening)

    def _fit_rows(self, features: Tensor, labels: Tensor) -> None:
        self.means, scatter = class_moments(features, labels)
        self.whitening = whitening(scatter)
        self.bank = self._directions(features)

    def _score_rows(self, features: Tensor) -> Tensor:
        queries, k = self._directions(features), min(self.k, len(self.bank))
        classes = directions(self.means, self.means, self.whitening)
        to_class: Tensor = assign(queries, classes, backend=self.backend)[1]
        to_row: Tensor = kth_distance(queries, self.bank, k, backend=self.backend)
        return (to_class + to_row) / 2
