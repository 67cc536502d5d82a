"""Fits the space in which groups are looked for, from the known classes and the batch.

The known classes show which directions vary within a class, and those count for less. The fewer
classes there are, the less that says about new ones. The batch's own principal components then
count for more: they are kept, and partly whitened.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import RIDGE, class_means
from ucl_fast.discovery.graph import LARGE_BATCH
from ucl_fast.ops.devices import to_float64
from ucl_fast.ops.inputs import row_blocks, unit_rows

# Trust, from 0 to 1, is the weight of the known classes against the batch's principal components.
# With this many known classes, the two count alike.
_CLASSES_FOR_HALF_TRUST = 20
# With no trust, the kept components cover this share of the variance, and each is divided by this
# power of its variance. With full trust, all are kept as they are.
_VARIANCE_KEPT, _WHITENING_POWER = 0.9, 0.2
# The largest components of narrow features may cover that share and still hide small classes.
_MIN_COMPONENTS = 64
# Among very many rows, each has near neighbours by chance in the directions that tell no classes
# apart. Fewer components then make the graph purer as well as cheaper. The price is that a small
# class that differs only in minor components may be missed.
_MAX_COMPONENTS_IF_LARGE = 96
# Wider rows are first reduced to about this many principal components, so that no square matrix is
# as wide as the rows.
_MAX_WIDTH = 512


def project_for_search(rows: Tensor, exemplars: Tensor, classes: Tensor, seed: int) -> Tensor:
    """Returns the rows and then the exemplars, as unit rows in the space fitted to them.

    Args:
        rows: The batch's features.
        exemplars: The features of the known classes' exemplars, which may be none.
        classes: Each exemplar's class.
        seed: Seeds the sample of rows that the space is fitted to.
    """
    generator, n_known = torch.Generator().manual_seed(seed), len(classes.unique())
    trust = n_known / (n_known + _CLASSES_FOR_HALF_TRUST)
    order = torch.randperm(len(rows) + len(exemplars), generator=generator)
    drawn = order[:LARGE_BATCH].sort().values
    drawn_rows, drawn_exemplars = drawn[drawn < len(rows)], drawn[drawn >= len(rows)] - len(rows)
    sample = unit_rows(torch.cat([rows[drawn_rows], exemplars[drawn_exemplars]]).float())
    centre = sample.mean(0)
    sample -= centre
    basis = _main_directions(sample, generator) if sample.shape[1] > _MAX_WIDTH else None

    def narrow(values: Tensor) -> Tensor:
        return values if basis is None else values @ basis

    sample = narrow(sample)
    scatter = to_float64(sample.T @ sample).cpu()
    white = torch.eye(len(scatter), dtype=torch.float64)
    if n_known:
        ridge = RIDGE / trust  # With less trust, the known classes change the metric less.
        white = _fit_class_whitening(narrow(unit_rows(exemplars.float())), classes, ridge)
    variances, axes = torch.linalg.eigh(white.T @ scatter @ white)
    variances, axes = variances.flip(0).clamp_min(0), axes.flip(1)
    kept, power = 1 - (1 - trust) * (1 - _VARIANCE_KEPT), (1 - trust) * _WHITENING_POWER
    count = max(_MIN_COMPONENTS, int((variances.cumsum(0) < kept * variances.sum()).sum()) + 1)
    count = min(count, _MAX_COMPONENTS_IF_LARGE) if len(rows) > LARGE_BATCH else count
    scales = (variances[:count] / (variances[0] + 1e-300) + 1e-4) ** -power
    matrix = (white @ axes[:, :count] * scales).float().to(rows.device)
    matrix = matrix if basis is None else basis @ matrix
    blocks = (part[block] for part in (rows, exemplars) for block in row_blocks(*part.shape))
    return torch.cat([F.normalize((unit_rows(b.float()) - centre) @ matrix) for b in blocks])


def _fit_class_whitening(rows: Tensor, labels: Tensor, ridge: float) -> Tensor:
    """Returns W such that W W^T inverts the within-class scatter plus a ridge.

    The scatter is first scaled to a mean variance of 1. W is in float64 on the CPU.
    """
    means, index = class_means(rows, labels.to(rows.device))
    residuals = rows - means.float().to(rows.device)[index.to(rows.device)]
    scatter = to_float64(residuals.T @ residuals).cpu()
    variances, axes = torch.linalg.eigh(scatter / scatter.diagonal().mean().clamp_min(1e-12))
    white: Tensor = axes * (variances.clamp_min(0) + ridge).rsqrt()
    return white


def _main_directions(sample: Tensor, generator: torch.Generator) -> Tensor:
    """Returns an orthonormal basis of about the first `_MAX_WIDTH` principal components.

    It comes from a randomised range finder with one power iteration.
    """
    mixed = torch.randn(len(sample), min(_MAX_WIDTH, len(sample)), generator=generator)
    basis = mixed.to(sample.device)
    for last in (False, True):
        basis = torch.linalg.qr((sample.T @ basis).cpu()).Q.to(sample.device)
        basis = basis if last else sample @ basis
    return basis
