"""Builds a linear layer from its weights, or recovers it from its inputs and outputs."""

import torch
from torch import Tensor, nn

from ucl_fast.ops.devices import to_float64
from ucl_fast.ops.inputs import row_blocks

# The fit needs this many more rows than features. With none to spare, any logits fit exactly.
_SPARE_ROWS = 8


def linear_layer(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Returns a frozen layer with copies of the weight and bias. It draws no random numbers."""
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    with torch.inference_mode(False):
        layer.weight, layer.bias = (nn.Parameter(x.detach().clone(), False) for x in (weight, bias))
    return layer


def recover_head(features: Tensor, logits: Tensor) -> nn.Linear:
    """Returns the linear layer that maps the features to the logits, found by least squares.

    A feature that never varies gets no weight.

    Raises:
        ValueError: There are too few rows, a value is not finite, or no linear layer fits.
    """
    n_rows, n_features = features.shape
    if n_rows <= n_features + _SPARE_ROWS:
        raise ValueError(
            f"{n_rows} rows are too few to recover the last layer from {n_features} features"
        )
    if not (features.isfinite().all() and logits.isfinite().all()):
        raise ValueError("the last layer cannot be recovered from values that are not finite")
    blocks = list(row_blocks(n_rows, max(n_features, logits.shape[1])))
    x_mean, z_mean = (
        torch.stack([to_float64(values[rows]).sum(0) for rows in blocks]).sum(0) / n_rows
        for values in (features, logits)
    )
    scatter, cross = (x_mean.new_zeros(n_features, len(mean)) for mean in (x_mean, z_mean))
    for rows in blocks:
        x = to_float64(features[rows]) - x_mean
        scatter += x.T @ x
        cross += x.T @ (to_float64(logits[rows]) - z_mean)
    weight = torch.linalg.pinv(scatter, rtol=1e-12, hermitian=True) @ cross
    residual = variation = magnitude = 0.0
    for rows in blocks:
        z = to_float64(logits[rows])
        fitted = (to_float64(features[rows]) - x_mean) @ weight + z_mean
        residual += float((z - fitted).square().sum())
        variation += float((z - z_mean).square().sum())
        magnitude += float(z.square().sum())
    rounding = max(torch.finfo(values.dtype).eps for values in (features, logits))
    if residual > max(1e-3**2 * variation, (2 * rounding) ** 2 * magnitude):
        raise ValueError(
            "the logits are not a linear function of the features: the best one misses them by "
            f"{(residual / variation) ** 0.5:.1%}"
        )
    dtype = torch.promote_types(features.dtype, torch.float32)
    parts = weight.T.contiguous(), z_mean - x_mean @ weight
    return linear_layer(*(part.to(dtype).to(features.device) for part in parts))
