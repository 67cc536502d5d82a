"""A model's last layer, from what went into it and what came out."""

import torch
from torch import Tensor, nn

from ucl_fast.ops.devices import in_float64
from ucl_fast.ops.inputs import row_blocks

_SPARE_ROWS = 8  # beyond the unknowns: with none, any logits fit exactly


def linear_layer(weight: Tensor, bias: Tensor) -> nn.Linear:
    """A frozen layer with copies of these, made without drawing random numbers."""
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    with torch.inference_mode(False):
        layer.weight, layer.bias = (nn.Parameter(x.detach().clone(), False) for x in (weight, bias))
    return layer


def recovered_head(features: Tensor, logits: Tensor) -> nn.Linear:
    """The linear layer that gives these logits, by least squares; a ValueError if there is none.

    A feature that never varies gets no weight.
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
        torch.stack([in_float64(values[rows]).sum(0) for rows in blocks]).sum(0) / n_rows
        for values in (features, logits)
    )
    scatter, cross = (x_mean.new_zeros(n_features, len(mean)) for mean in (x_mean, z_mean))
    for rows in blocks:
        x = in_float64(features[rows]) - x_mean
        scatter += x.T @ x
        cross += x.T @ (in_float64(logits[rows]) - z_mean)
    weight = torch.linalg.pinv(scatter, rtol=1e-12, hermitian=True) @ cross
    missed = spread = size = 0.0
    for rows in blocks:
        z = in_float64(logits[rows])
        fitted = (in_float64(features[rows]) - x_mean) @ weight + z_mean
        missed += float((z - fitted).square().sum())
        spread += float((z - z_mean).square().sum())
        size += float(z.square().sum())
    rounding = max(torch.finfo(values.dtype).eps for values in (features, logits))
    if missed > max(1e-3**2 * spread, (2 * rounding) ** 2 * size):
        raise ValueError(
            "the logits are not a linear function of the features: the best one misses them by "
            f"{(missed / spread) ** 0.5:.1%}"
        )
    dtype = torch.promote_types(features.dtype, torch.float32)
    parts = weight.T.contiguous(), z_mean - x_mean @ weight
    return linear_layer(*(part.to(dtype).to(features.device) for part in parts))
