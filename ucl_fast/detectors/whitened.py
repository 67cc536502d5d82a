"""A detector that joins the nearest class with the nearest known rows."""

from typing import Any

from torch import Tensor

from ucl_fast.cluster.whitening import centre_of, class_moments, directions, whitening
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.neighbours import BankDetector
from ucl_fast.ops.assign import assign
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import check_count, unit_rows


@register("mean_and_neighbour")
class MeanAndNeighbour(BankDetector):
    """The cosine distance to the nearest class mean, plus the mean one to the k nearest rows.

    Both are measured from the classes' centre, after whitening by the scatter within classes. Rows
    far from that centre have close directions whatever they show, so the sum is multiplied by the
    root of the unit row's distance to it. With fewer than k known rows, all count.
    """

    _fitted = ("means", "whitening", "bank")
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
        self.whitening = whitening(scatter)
        self.bank = directions(unit_rows(features).float(), self.means, self.whitening)

    def score_rows(self, features: Tensor) -> Tensor:
        units, k = unit_rows(features).float(), min(self.k, len(self.bank))
        queries = directions(units, self.means, self.whitening)
        classes = directions(self.means, self.means, self.whitening)
        to_class: Tensor = assign(queries, classes, backend=self.backend)[1]
        to_rows = self._distances(queries, k).mean(1)
        to_centre = (units - centre_of(self.means)).square().sum(1).sqrt()
        return (to_class + to_rows) / 2 * to_centre.sqrt()
