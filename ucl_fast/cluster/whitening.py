"""A metric in which the directions that vary within classes count for less.

A scatter matrix and its whitening are (d, d). For m wide rows, with m under d / 2, they are kept as
factors (m, d), so that the cost follows the data: the scatter is R^T R, and the whitening is
I - B^T B, up to a scale that directions do not see.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.ops.devices import float64_device, in_float64
from ucl_fast.ops.inputs import row_blocks, unit_rows

_RIDGE = 0.3  # of the mean variance: it bounds how far a quiet direction is stretched
_NARROW = 512  # up to this many features, the square matrices cost little
MAX_FEATURES = 32_768  # a scatter matrix of these takes 4 GB, and its factors several times that


def check_width(n_features: int) -> None:
    if n_features > MAX_FEATURES:
        raise ValueError(
            f"a row has {n_features:,} values; the limit is {MAX_FEATURES:,}, since their "
            "covariance is kept. For images, use a backbone; for features, pool or project "
            "them first"
        )


def class_means(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's mean in float64, by rising label, and each row's index into them.

    Both are on the CPU if the features' device has no float64.
    """
    classes, index = labels.to(float64_device(features.device)).unique(return_inverse=True)
    sums = index.new_zeros(len(classes), features.shape[1], dtype=torch.float64)
    for rows in row_blocks(*features.shape):  # unlike index_add_, this repeats its bits on CUDA
        sums.index_put_((index[rows],), in_float64(features[rows]), accumulate=True)
    return sums / index.bincount()[:, None], index


def class_moments(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Of the unit features: each class's mean, by rising label, and the scatter about those."""
    check_width(features.shape[1])
    units = unit_rows(features).float()
    means, index = class_means(units, labels)
    means = means.float().to(units.device)
    residuals = units - means[index]
    return means, scatter_of(residuals)


def scatter_of(residuals: Tensor) -> Tensor:
    n_rows, n_features = residuals.shape
    return residuals if n_features > max(_NARROW, 2 * n_rows) else residuals.T @ residuals


def _is_factor(matrix: Tensor) -> bool:
    return matrix.shape[0] < matrix.shape[1]


def joined_scatter(first: Tensor, second: Tensor) -> Tensor:
    if _is_factor(first) and _is_factor(second):
        return scatter_of(torch.cat([first, second]))
    first, second = (part.T @ part if _is_factor(part) else part for part in (first, second))
    return first + second


def whitening(scatter: Tensor) -> Tensor:
    """W such that W W^T inverts the scatter plus a ridge."""
    wide = in_float64(scatter)
    if _is_factor(scatter):
        wide = wide / (wide.square().sum() / wide.shape[1]).clamp_min(1e-12).sqrt()
        variances, axes = torch.linalg.eigh(wide @ wide.T)
        total = variances.clamp_min(0) + _RIDGE  # each axis shrinks to (_RIDGE / total) ** 0.5
        shrinking: Tensor = (axes * (total + (total * _RIDGE).sqrt()).rsqrt()).T @ wide
        return shrinking.float().to(scatter.device)
    level = wide.diagonal().mean().clamp_min(1e-12)
    identity = torch.eye(len(wide), dtype=torch.float64, device=wide.device)
    factor = torch.linalg.cholesky(scatter.to(wide.device) / level + _RIDGE * identity)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse.T.float().contiguous().to(scatter.device)


def centre_of(means: Tensor) -> Tensor:
    """Where the classes are seen from.

    From their mean one class has no direction, and two have only a line, so those are seen from
    halfway to the origin.
    """
    return means.mean(0) if len(means) > 2 else means.mean(0) / 2


def whitened(centred: Tensor, matrix: Tensor) -> Tensor:
    return centred - centred @ matrix.T @ matrix if _is_factor(matrix) else centred @ matrix


def directions(units: Tensor, means: Tensor, matrix: Tensor) -> Tensor:
    """Whitened unit rows, seen from the classes' centre."""
    return F.normalize(whitened(units - centre_of(means), matrix))
