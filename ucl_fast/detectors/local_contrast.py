"""Implements local contrast, the default detector for embeddings and frozen backbones.

The method is this library's own, and has no paper.

Features are whitened as in `MeanAndNeighbour`. Let c be a row's cosine to a class's mean, l the
logarithm of its distance from the classes' centre, and mean_c and mean_l their means over that
class's known rows. The score is:

    min over the classes of (0.25 mean_c - c + 0.4 (l - mean_l))
    + 0.5 * the weighted mean c of the k nearest known rows, each to its own class
    + 0.3 * the cosine distance to the nearest known row

A class's mean is noisy if it has few rows. Its own rows then fit it too well, and later rows too
badly. So a known row's c is taken to the mean of the class's other rows, and every c is divided by
the share of the mean's length that is not noise.
"""

from typing import Any

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import (
    centring_point,
    class_means,
    class_moments,
    fit_whitening,
    whiten,
)
from ucl_fast.detectors.core.bank import BankDetector
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import check_count, row_blocks, unit_rows

# These weights of the score's terms were chosen on one class order of CIFAR-100's embeddings.
_CLASS_LEVEL, _LENGTH, _LOCAL_LEVEL, _NEAREST = 0.25, 0.4, 0.5, 0.3
_BLOCK_ROWS = 4096  # This many rows' cosines with all classes are held at once.


@register("local_contrast")
class LocalContrast(BankDetector):
    """Scores how much worse a row matches its best class than nearby known rows match theirs.

    The match is the cosine to a class's mean, measured from the classes' centre and after
    whitening, as in `MeanAndNeighbour`. A row also looks novel if it is further from that centre
    than the class's rows are, or far from the nearest known row.

    Args:
        encoder: Maps inputs to features. It may be None if the features are passed in.
        k: The number of neighbours. With fewer known rows, all count.
        max_rows: The most known rows that are searched, which bounds a decision's time. If there
            are more, each class gives an equal number, and at least one. The classes are fitted on
            all rows.
        allows_for_size: Whether the noise in a small class's mean is allowed for. Without that,
            such a class's later rows look too novel.
        channel_axis: The channel axis of features with more than two axes: 1 or -1.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.
    """

    _state_names = ("bank", "fits", "centre", "whitening", "classes", "offsets")
    fits: Tensor
    """This is the cosine of each row in `bank` to its own class's mean."""
    centre: Tensor
    whitening: Tensor
    classes: Tensor
    """These are the whitened class means, each divided by its length without noise."""
    offsets: Tensor
    """This is 0.4 mean_l - 0.25 mean_c for each class."""

    def __init__(
        self,
        encoder: Model | None,
        k: int = 50,
        *,
        max_rows: int = 20_000,
        allows_for_size: bool = True,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.k, self.max_rows = check_count(k, "k"), check_count(max_rows, "max_rows")
        self.allows_for_size = allows_for_size

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        means, scatter = class_moments(features, labels)
        self.centre, self.whitening = centring_point(means), fit_whitening(scatter)
        index = labels.unique(return_inverse=True)[1]
        self.classes, mean_log_lengths = self._polar(means)
        parts = []
        for rows in row_blocks(*features.shape):
            direction, log_length = self._polar(unit_rows(features[rows]).float())
            parts.append(torch.stack([(direction * self.classes[index[rows]]).sum(1), log_length]))
        fits, log_lengths = torch.cat(parts, 1)
        if self.allows_for_size:
            fits, gains = _allow_for_size(fits, log_lengths.exp(), mean_log_lengths.exp(), index)
            self.classes = self.classes * gains[:, None]
        offsets = _LENGTH * log_lengths - _CLASS_LEVEL * fits
        kept = _subsample_classes(index, self.max_rows)
        self.bank, self.fits = unit_rows(features[kept]).float(), fits[kept]
        self.offsets = class_means(offsets[:, None], labels)[0][:, 0].float().to(features.device)

    def score_rows(self, features: Tensor) -> Tensor:
        units = unit_rows(features).float()
        direction, log_length = self._polar(units)
        blocks = [direction] if torch.compiler.is_compiling() else direction.split(_BLOCK_ROWS)
        best = torch.cat([self.offsets.addmm(rows, self.classes.T).amax(1) for rows in blocks])
        indices, squares = self._nearest(units, min(self.k, len(self.bank)))
        # The k-th neighbour weighs nothing, so the score does not jump where it changes.
        weights = squares[:, -1:] - squares + 1e-6
        neighbours_fit = (weights * self.fits[indices]).sum(1) / weights.sum(1)
        return (
            _LOCAL_LEVEL * neighbours_fit
            - best
            + _LENGTH * log_length
            + _NEAREST / 2 * squares[:, 0]
        )

    def _polar(self, units: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the whitened rows' directions from the centre, and their log lengths."""
        white = whiten(units - self.centre, self.whitening)
        length = torch.linalg.vector_norm(white, dim=1).clamp_min(1e-6)
        return white / length[:, None], length.log()


def _allow_for_size(
    cosines: Tensor, lengths: Tensor, mean_lengths: Tensor, index: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each row's fit to the other rows of its class, and each class's factor on cosines.

    If rows scatter with a total variance v, the squared length of a mean of n is v / n too large.

    Args:
        cosines: Each row's cosine to its class's mean.
        lengths: Each whitened row's length.
        mean_lengths: Each whitened mean's length.
        index: Each row's class, numbered from 0.
    """
    counts, own = index.bincount(), mean_lengths[index]
    squares = lengths.square() - 2 * cosines * lengths * own + own.square()
    variance = squares.sum().clamp_min(0) / max(1, len(index) - len(counts))
    # A mean that is mostly noise says little about the true length, so the factor stops at 2.
    gains = (1 - variance / (counts * mean_lengths.square())).clamp_min(0.25).rsqrt()
    n = counts[index]
    fits = gains[index] * (n * cosines - lengths / own) / (n - 1).clamp_min(1)
    # The only row of a class has no others, and gets the usual fit.
    usual = fits[n > 1].mean() if len(index) > len(counts) else 1.0
    return torch.where(n > 1, fits, usual), gains


def _subsample_classes(index: Tensor, max_rows: int) -> Tensor:
    """Returns the indices of all rows, or above `max_rows` evenly spaced ones of each class."""
    if len(index) <= max_rows:
        return torch.arange(len(index), device=index.device)
    order, counts = index.argsort(stable=True), index.bincount()
    classes, quota = index[order], max(1, max_rows // len(counts))
    ranks = torch.arange(len(index), device=index.device) - (counts.cumsum(0) - counts)[classes]
    return order[ranks * quota % counts[classes] < quota]
