"""Implements fDBD, the fast decision-boundary detector.

The paper is Liu and Qin, "Fast Decision Boundary based Out-of-Distribution Detector" (ICML 2024):
https://arxiv.org/abs/2312.11536

For a feature x with logits z and predicted class p, and the last layer's weights w, the score is:

    -mean over c != p of ((z[p] - z[c]) / |w[p] - w[c]|) / |x - the known features' mean|

Each term is linear in x, so fitting sums them over c into one vector for each p. Scoring then needs
only the predicted class, and not all the logits.
"""

import torch
from torch import Tensor

from ucl_fast.detectors.core.last_layer import CentredHeadDetector, linear_parts
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.devices import to_float64
from ucl_fast.ops.inputs import row_blocks


@register("fdbd", head=None)
class fDBD(CentredHeadDetector):
    """Scores features by how near they lie to the predicted class's decision boundaries.

    The score is minus the mean distance to those boundaries, over the distance to the known
    features' mean. Two classes with the same weights have no boundary, and add nothing.

    The paper is Liu and Qin 2024: https://arxiv.org/abs/2312.11536

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        head: The model's last layer, which must be an `nn.Linear`.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        TypeError: Fitting finds that `head` is not an `nn.Linear`.
        ValueError: Fitting finds that `head` has a single logit.
    """

    _state_names = ("weight", "bias", "train_mean", "normals", "offsets")
    train_mean: Tensor
    normals: Tensor
    offsets: Tensor

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        if len(linear_parts(self._require_head())[0]) < 2:
            raise ValueError(
                "head has 1 class, a single logit; expected at least 2, to have a boundary. For a "
                "binary classifier, give a head with the weights (-w, w) / 2"
            )
        self.train_mean = self._fit_layer(features)
        w = to_float64(self.weight)
        w = w - w.mean(0)
        logits_at_mean = w @ to_float64(self.train_mean) + to_float64(self.bias)
        layer = torch.cat([w, logits_at_mean[:, None]], 1)
        squares = w.square().sum(1)
        sums = []
        for rows in row_blocks(len(w), len(w)):
            square_sums = squares[rows, None] + squares
            square_distances = torch.addmm(square_sums, w[rows], w.T, alpha=-2)
            inverse = torch.where(
                square_distances > 1e-13 * square_sums, square_distances.rsqrt(), 0
            )
            sums.append(inverse.sum(1, keepdim=True) * layer[rows] - inverse @ layer)
        means = (torch.cat(sums) / (len(w) - 1)).to(self.weight.dtype).to(self.weight.device)
        self.normals, self.offsets = means[:, :-1].contiguous(), means[:, -1].contiguous()

    def score_rows(self, features: Tensor) -> Tensor:
        return -self._project(self._widen(features), self.train_mean, self.normals, self.offsets)
