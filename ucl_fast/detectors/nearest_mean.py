"""Implements the nearest class mean, a common baseline.

With m[c] the mean of the known features of class c, the score of a feature x is:

    min over c of 1 - cos(x, m[c])
"""

from torch import Tensor

from ucl_fast.cluster.whitening import class_means
from ucl_fast.detectors.core.bank import on_sphere
from ucl_fast.detectors.core.features import FeaturesDetector
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import result_dtype


@register("nearest_mean")
class NearestMean(FeaturesDetector):
    """Scores features by the cosine distance, 1 - cos, to the nearest class mean.

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    _state_names = ("means",)
    means: Tensor

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        self.means = class_means(features, labels)[0]

    def score_rows(self, features: Tensor) -> Tensor:
        dtype = result_dtype(features.dtype, self.dtype)
        queries = on_sphere(features.to(dtype), is_query=True)
        means = on_sphere(self.means, is_query=False)
        squares: Tensor = assign(queries, means.to(dtype), backend=self.backend)[1]
        return squares / 2
