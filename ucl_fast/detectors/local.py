"""A detector that judges a row's fit to a class against its neighbours' fit to theirs."""

from typing import Any

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import centre_of, class_means, class_moments, whitened, whitening
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.neighbours import BankDetector
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import check_count, row_blocks, unit_rows

# The terms' weights, chosen on one class order of CIFAR-100's embeddings.
_CLASS_LEVEL, _LENGTH, _LOCAL_LEVEL, _NEAREST = 0.25, 0.4, 0.5, 0.3
_BLOCK = 4096  # rows whose cosines with all classes are held at once


def _spread(index: Tensor, most: int) -> Tensor:
    """The places of all rows; or, if they are too many, of evenly spaced ones of each class."""
    if len(index) <= most:
        return torch.arange(len(index), device=index.device)
    order, counts = index.argsort(stable=True), index.bincount()
    classes, quota = index[order], max(1, most // len(counts))
    ranks = torch.arange(len(index), device=index.device) - (counts.cumsum(0) - counts)[classes]
    return order[ranks * quota % counts[classes] < quota]


@register("local_contrast")
class LocalContrast(BankDetector):
    """How much worse a row fits its best class than the known rows around it fit theirs.

    A fit is the cosine to a class's mean, from the classes' centre and after whitening, as in
    `MeanAndNeighbour`. A row also looks novel if it is further from that centre than the class's
    rows are, or far from the nearest known row. With fewer than k known rows, all count.

    Args:
        max_rows: The most known rows that are searched, which bounds a decision's time. Of more,
            each class gives an equal number, and at least one. The classes are fitted on all.
    """

    _fitted = ("bank", "fits", "centre", "whitening", "classes", "offsets")
    fits: Tensor
    centre: Tensor
    whitening: Tensor
    classes: Tensor
    offsets: Tensor

    def __init__(
        self,
        encoder: Model | None,
        k: int = 50,
        *,
        max_rows: int = 20_000,
        channel_axis: int | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(encoder, channel_axis=channel_axis, dtype=dtype, backend=backend)
        self.k, self.max_rows = check_count(k, "k"), check_count(max_rows, "max_rows")

    def fit_rows(self, features: Tensor, labels: Tensor) -> None:
        means, scatter = class_moments(features, labels)
        self.centre, self.whitening = centre_of(means), whitening(scatter)
        index = labels.unique(return_inverse=True)[1]
        self.classes, parts = self._polar(means)[0], []
        for rows in row_blocks(*features.shape):
            direction, log_length = self._polar(unit_rows(features[rows]).float())
            fit = (direction * self.classes[index[rows]]).sum(1)
            parts.append(torch.stack([fit, _LENGTH * log_length - _CLASS_LEVEL * fit], 1))
        (fits, offsets), kept = torch.cat(parts).T, _spread(index, self.max_rows)
        self.bank, self.fits = unit_rows(features[kept]).float(), fits[kept]
        self.offsets = class_means(offsets[:, None], labels)[0][:, 0].float().to(features.device)

    def score_rows(self, features: Tensor) -> Tensor:
        units = unit_rows(features).float()
        direction, log_length = self._polar(units)
        blocks = [direction] if torch.compiler.is_compiling() else direction.split(_BLOCK)
        best = torch.cat([self.offsets.addmm(rows, self.classes.T).amax(1) for rows in blocks])
        indices, squares = self._nearest(units, min(self.k, len(self.bank)))
        # The k-th neighbour weighs nothing, so the score does not jump where it changes.
        weights = squares[:, -1:] - squares + 1e-6
        level = (weights * self.fits[indices]).sum(1) / weights.sum(1)
        return _LOCAL_LEVEL * level - best + _LENGTH * log_length + _NEAREST / 2 * squares[:, 0]

    def _polar(self, units: Tensor) -> tuple[Tensor, Tensor]:
        """The whitened rows' directions from the centre, and the logarithms of their lengths."""
        white = whitened(units - self.centre, self.whitening)
        length = torch.linalg.vector_norm(white, dim=1).clamp_min(1e-6)
        return white / length[:, None], length.log()
