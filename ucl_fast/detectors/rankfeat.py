"""Implements RankFeat.

The paper is Song et al., "RankFeat: Rank-1 Feature Removal for Out-of-distribution Detection"
(NeurIPS 2022):
https://arxiv.org/abs/2209.08590

For a feature map X, channels by pixels, with leading right singular vector v, the score is:

    -logsumexp(head(X - X v v^T))

v is the leading eigenvector of the small matrix G = X^T X. Squaring G repeatedly leaves a multiple
of v v^T. So there is no SVD, only products, which every device and every exporter has.
"""

import math

import torch
from torch import Tensor

from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector, needs_pooling, require_head
from ucl_fast.ops.inputs import result_dtype, row_blocks


class RankFeat(FeatureMapsDetector):
    """Subtracts the best rank-one approximation from each feature map, and scores the logits.

    It needs no fitting. It refuses pooled features, since nothing would be left of them.

    The paper is Song et al. 2022: https://arxiv.org/abs/2209.08590

    Args:
        backbone: Maps inputs to feature maps (n, d, h, w). It may be None if those are passed in.
        head: The layers from the activations to the logits. An `nn.Linear` gets the maps' means.
        detector: Scores the resulting logits. The default is the energy.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    def shaped(self, maps: Tensor) -> Tensor:
        if maps.ndim != 4 or min(maps.shape[1], maps.shape[2] * maps.shape[3]) < 2:
            raise ValueError(
                f"z has shape {tuple(maps.shape)}; RankFeat expects maps (n, d, h, w) before "
                "pooling, since nothing is left of one pixel or one channel"
            )
        is_pooled, x = needs_pooling(require_head(self), maps), maps.flatten(2)
        if torch.compiler.is_compiling():  # A loop would fix the number of rows.
            remainder = _remove_rank_one(x, is_pooled)
        else:
            size = x.shape[:2] if is_pooled else x.shape
            remainder = x.new_empty(size, dtype=result_dtype(x.dtype))
            is_cpu = x.device.type == "cpu"  # A GPU is faster with few, large calls.
            for rows in row_blocks(len(x), x[:1].numel() // (1 if is_cpu else 64)):
                remainder[rows] = _remove_rank_one(x[rows], is_pooled)
        return remainder if is_pooled else remainder.view(maps.shape)


def _remove_rank_one(maps: Tensor, is_pooled: bool) -> Tensor:
    """Returns maps (n, d, pixels) less their rank-one part, averaged if `is_pooled` is set."""
    x = maps.to(result_dtype(maps.dtype))
    if x.shape[1] < x.shape[2]:
        left = _leading_vector(x.mT)
        right = x.mT @ left
    else:
        right = _leading_vector(x)
        left = x @ right
    if is_pooled:
        return x.mean(2) - left[:, :, 0] * right.mean(1)
    return torch.addcmul(x, left, right.mT, value=-1)


def _leading_vector(x: Tensor) -> Tensor:
    """Returns each map's leading right singular vector (n, columns, 1), or zeros for a zero map."""
    precision = torch.finfo(x.dtype)
    x = x / torch.maximum(x.amax((1, 2), True), -x.amin((1, 2), True)).clamp_min(precision.tiny)
    power, may_stop = x.mT @ x, x.device.type == "cpu" and not torch.compiler.is_compiling()
    # These steps separate any two eigenvalues that differ by more than their rounding.
    for step in range(3 - round(math.log2(precision.eps))):
        power = power / _trace(power).clamp_min(precision.tiny)
        power = power @ power
        # The trace was 1 before squaring. It falls by about twice the other eigenvalues' share.
        if may_stop and step >= 2 and not (_trace(power) < 1 - precision.eps**0.5).any():
            break
    longest = power.square().sum(1, keepdim=True).argmax(2, keepdim=True)
    vector = power.gather(2, longest.expand(-1, power.shape[1], 1))
    return vector / vector.square().sum(1, keepdim=True).sqrt().clamp_min(precision.tiny)


def _trace(squares: Tensor) -> Tensor:
    """Returns the trace of each square matrix, in the shape (n, 1, 1)."""
    return squares.flatten(1)[:, :: squares.shape[1] + 1].sum(1)[:, None, None]
