"""Implements a detector that combines the nearest class mean with the nearest known rows.

The method is this library's own, and has no paper.

Features are scaled to length 1, centred on the mean of the class means, and whitened by the scatter
within classes. Let c be the cosine distance to the nearest class mean, n the mean cosine distance
to the k nearest known rows, and r the distance to the centre before whitening. The score is:

    (c + n) * sqrt(r)
"""

from typing import Any

from torch import Tensor

from ucl_fast.cluster.whitening import (
    centring_point,
    class_moments,
    fit_whitening,
    whitened_directions,
)
from ucl_fast.detectors.core.bank import BankDetector
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.assign import assign
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import check_count, unit_rows


@register("mean_and_neighbour")
class MeanAndNeighbour(BankDetector):
    """Scores features by their cosine distances to the nearest class mean and known rows.

    The distance to the nearest mean is added to the mean distance to the k nearest rows. Both are
    measured from the classes' centre, after whitening by the scatter within classes. Rows far from
    that centre have similar directions whatever they show, so the sum is multiplied by the square
    root of the unit row's distance to the centre. The work is in float32.

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        k: The number of neighbours. With fewer known rows, all count.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    _state_names = ("means", "whitening", "bank")
    means: Tensor
    whitening: Tensor

    def __init__(
        self,
        encoder: Model | None,
        k: int = 10,
        *,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.k = check_count(k, "k")

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        self.means, scatter = class_moments(features, labels)
        self.whitening = fit_whitening(scatter)
        self.bank = whitened_directions(unit_rows(features).float(), self.means, self.whitening)

    def score_rows(self, features: Tensor) -> Tensor:
        units, k = unit_rows(features).float(), min(self.k, len(self.bank))
        queries = whitened_directions(units, self.means, self.whitening)
        classes = whitened_directions(self.means, self.means, self.whitening)
        to_class: Tensor = assign(queries, classes, backend=self.backend)[1]
        to_rows = self._distances(queries, k).mean(1)
        to_centre = (units - centring_point(self.means)).square().sum(1).sqrt()
        return (to_class + to_rows) / 2 * to_centre.sqrt()
