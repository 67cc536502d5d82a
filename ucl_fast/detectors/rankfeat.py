"""RankFeat (Song et al. 2022).

A map X, channels by pixels, loses its leading singular part X v v^T. Only v is needed, and it is
the leading eigenvector of the small matrix G = X^T X. Squaring G again and again leaves a multiple
of v v^T, so there is no SVD: only products, which any device and any exporter has.
"""

import math

import torch
from torch import Tensor

from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector, head_of, pools
from ucl_fast.ops.inputs import result_dtype, row_blocks


class RankFeat(FeatureMapsDetector):
    """Takes the best rank-one approximation away from each feature map (n, d, h, w)."""

    def shaped(self, maps: Tensor) -> Tensor:
        if maps.ndim != 4 or min(maps.shape[1], maps.shape[2] * maps.shape[3]) < 2:
            raise ValueError(
                f"z has shape {tuple(maps.shape)}; RankFeat expects maps (n, d, h, w) before "
                "pooling, since nothing is left of one pixel or one channel"
            )
        pooled, x = pools(head_of(self), maps), maps.flatten(2)
        if torch.compiler.is_compiling():  # a loop would fix the number of rows
            rest = _remainder(x, pooled)
        else:
            size = x.shape[:2] if pooled else x.shape
            rest = x.new_empty(size, dtype=result_dtype(x.dtype))
            cached = x.device.type == "cpu"  # a GPU wants few, large calls
            for rows in row_blocks(len(x), x[:1].numel() // (1 if cached else 64)):
                rest[rows] = _remainder(x[rows], pooled)
        return rest if pooled else rest.view(maps.shape)


def _remainder(maps: Tensor, pooled: bool) -> Tensor:
    """Of (n, d, pixels); with `pooled`, only its mean over the pixels."""
    x = maps.to(result_dtype(maps.dtype))
    if x.shape[1] < x.shape[2]:
        left = _leading_vector(x.mT)
        right = x.mT @ left
    else:
        right = _leading_vector(x)
        left = x @ right
    if pooled:
        return x.mean(2) - left[:, :, 0] * right.mean(1)
    return torch.addcmul(x, left, right.mT, value=-1)


def _leading_vector(x: Tensor) -> Tensor:
    """The right singular vectors (n, columns, 1); zero for a map of zeros."""
    precision = torch.finfo(x.dtype)
    x = x / torch.maximum(x.amax((1, 2), True), -x.amin((1, 2), True)).clamp_min(precision.tiny)
    power, may_stop = x.mT @ x, x.device.type == "cpu" and not torch.compiler.is_compiling()
    # Enough to part any two eigenvalues that differ by more than their rounding.
    for step in range(3 - round(math.log2(precision.eps))):
        power = power / _trace(power).clamp_min(precision.tiny)
        power = power @ power
        # With a trace of 1 before, 1 - the trace now is about twice the other eigenvalues' share.
        if may_stop and step >= 2 and not (_trace(power) < 1 - precision.eps**0.5).any():
            break
    longest = power.square().sum(1, keepdim=True).argmax(2, keepdim=True)
    vector = power.gather(2, longest.expand(-1, power.shape[1], 1))
    return vector / vector.square().sum(1, keepdim=True).sqrt().clamp_min(precision.tiny)


def _trace(squares: Tensor) -> Tensor:
    return squares.flatten(1)[:, :: squares.shape[1] + 1].sum(1)[:, None, None]
