"""Whitens features, so that the directions that vary within classes count for less.

A scatter matrix and its whitening are (d, d). For m wide rows, with m under d / 2, they are kept as
factors (m, d), so that the cost follows the data. The scatter is then R^T R, and the whitening is I
- B^T B, up to a scale that does not change directions.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.ops.devices import float64_device, to_float64
from ucl_fast.ops.inputs import row_blocks, unit_rows

# This share of the mean variance is added to each, which bounds how far a direction is stretched.
RIDGE = 0.3
# Up to this many features, square matrices cost little and are always used.
_NARROW = 512
# A scatter matrix of this width takes 4 GB, and factorising it takes several times that.
MAX_FEATURES = 32_768


def check_width(n_features: int) -> None:
    """Raises a ValueError if rows are too wide for their covariance to be kept."""
    if n_features > MAX_FEATURES:
        raise ValueError(
            f"a row has {n_features:,} values; the limit is {MAX_FEATURES:,}, since their "
            "covariance is kept. For images, use a backbone; for features, pool or project "
            "them first"
        )


def class_means(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each class's mean in float64, in order of label, and each row's index into those.

    Both are on the CPU if the features' device has no float64.
    """
    classes, index = labels.to(float64_device(features.device)).unique(return_inverse=True)
    sums = index.new_zeros(len(classes), features.shape[1], dtype=torch.float64)
    # Unlike index_add_, index_put_ gives the same bits in each run on CUDA.
    for rows in row_blocks(*features.shape):
        sums.index_put_((index[rows],), to_float64(features[rows]), accumulate=True)
    return sums / index.bincount()[:, None], index


def class_moments(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the unit features' class means, in order of label, and the scatter about them."""
    check_width(features.shape[1])
    units = unit_rows(features).float()
    means, index = class_means(units, labels)
    means = means.float().to(units.device)
    residuals = units - means[index]
    return means, compute_scatter(residuals)


def compute_scatter(residuals: Tensor) -> Tensor:
    """Returns the scatter matrix of these residuals, or the residuals as its factor if smaller."""
    n_rows, n_features = residuals.shape
    return residuals if n_features > max(_NARROW, 2 * n_rows) else residuals.T @ residuals


def _is_factor(matrix: Tensor) -> bool:
    return matrix.shape[0] < matrix.shape[1]


def add_scatters(first: Tensor, second: Tensor) -> Tensor:
    """Returns the sum of two scatters, each of which may be a matrix or a factor."""
    if _is_factor(first) and _is_factor(second):
        return compute_scatter(torch.cat([first, second]))
    first, second = (part.T @ part if _is_factor(part) else part for part in (first, second))
    return first + second


def fit_whitening(scatter: Tensor) -> Tensor:
    """Returns W such that W W^T inverts the scatter plus a ridge, or a factor for a factor."""
    wide = to_float64(scatter)
    if _is_factor(scatter):
        wide = wide / (wide.square().sum() / wide.shape[1]).clamp_min(1e-12).sqrt()
        variances, axes = torch.linalg.eigh(wide @ wide.T)
        # Each axis is scaled by sqrt(RIDGE / total).
        total = variances.clamp_min(0) + RIDGE
        shrinking: Tensor = (axes * (total + (total * RIDGE).sqrt()).rsqrt()).T @ wide
        return shrinking.float().to(scatter.device)
    mean_variance = wide.diagonal().mean().clamp_min(1e-12)
    identity = torch.eye(len(wide), dtype=torch.float64, device=wide.device)
    factor = torch.linalg.cholesky(scatter.to(wide.device) / mean_variance + RIDGE * identity)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse.T.float().contiguous().to(scatter.device)


def centring_point(means: Tensor) -> Tensor:
    """Returns the point that features are centred on before cosines are taken.

    It is the mean of the class means. Centred on that, one class would have no direction and two
    would lie on a line, so for those it is halfway to the origin.
    """
    return means.mean(0) if len(means) > 2 else means.mean(0) / 2


def whiten(centred: Tensor, matrix: Tensor) -> Tensor:
    """Applies a whitening, which may be a matrix or a factor, to centred rows."""
    return centred - centred @ matrix.T @ matrix if _is_factor(matrix) else centred @ matrix


def whitened_directions(units: Tensor, means: Tensor, matrix: Tensor) -> Tensor:
    """Returns the rows centred on the classes' centre, whitened, and scaled to length 1."""
    return F.normalize(whiten(units - centring_point(means), matrix))
