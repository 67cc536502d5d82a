"""Implements SHE, the simplified Hopfield energy.

The paper is Zhang et al., "Out-of-Distribution Detection based on In-Distribution Data Patterns
Memorization with Modern Hopfield Energy" (ICLR 2023):
https://openreview.net/pdf?id=KkazG4lgKL

With m[c] the mean of the correctly classified known features of class c, the score of a feature x
with predicted class p is:

    -x . m[p]
"""

from typing import Self

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import class_means
from ucl_fast.detectors.core.last_layer import HeadDetector
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.inputs import Array, check_count
from ucl_fast.ops.products import products_with_chosen


@register("she", head=None)
class SHE(HeadDetector):
    """Scores features by minus their inner product with the predicted class's pattern.

    A class's pattern is the mean of its known features that the head classifies correctly.

    The paper is Zhang et al. 2023: https://openreview.net/pdf?id=KkazG4lgKL

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        head: The layers from the features to the logits.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    _state_names = ("patterns",)
    patterns: Tensor

    def fit_features(self, z: Array, y: Array, batch_size: int = 1024) -> Self:  # type: ignore[override]
        """Fits the detector on features that have been computed already.

        Args:
            z: Features (n, d), or maps or tokens that are averaged to that shape.
            y: Each row's class. Rows with a label below 0 are left out.
            batch_size: It is accepted for pytorch-ood's sake. The work is in blocks whatever it is.

        Returns:
            The detector itself.

        Raises:
            TypeError: `y` is None.
            ValueError: A label has no logit, or a class has no correctly classified row.
        """
        check_count(batch_size, "batch_size")
        if y is None:
            raise TypeError("y is None; expected each row's class")
        return super().fit_features(z, y)

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        x = self._widen(features)
        n_classes = self._head_logits(x[:1]).shape[1]
        if labels.max() >= n_classes:
            raise ValueError(f"y must have labels from 0 to {n_classes - 1}, one for each logit")
        is_correct = self._predict_classes(x) == labels
        missing = (labels[is_correct].bincount(minlength=n_classes) == 0).nonzero()
        if len(missing):
            raise ValueError(
                f"the head puts no row of class {int(missing[0])} in that class; SHE expects at "
                "least one for each class"
            )
        means = class_means(x, torch.where(is_correct, labels, n_classes))[0]
        self.patterns = means[:n_classes].to(x.dtype).to(x.device)

    def score_rows(self, features: Tensor) -> Tensor:
        x = self._widen(features)
        products = products_with_chosen(x, self.patterns.to(x), self._predict_classes(x))
        return torch.where(products.isfinite(), -products, torch.nan)
