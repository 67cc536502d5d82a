"""Keeps classes that were found without labels from taking the rows of labelled ones.

A discovered class may be a mixture, or the neighbour of a labelled class. Its mean would then take
that class's rows, above all later ones that differ a little. So it must beat each labelled class by
a margin, which is 0 unless the two lie close.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_COST = 0.1
"""A discovered class may take this share of a labelled class's rows."""
# Later rows may have only this share of the learned rows' cosine to their class, as photos from
# another day do.
_LATER_FIT = 0.7
# For those later rows, a discovered class gives up at most this share of its own. For the learned
# rows it gives up as much as half.
_MAX_GIVEN_UP = 0.05


def own_pull(rows: Tensor) -> Tensor:
    """Returns how much each unit row raises its cosine to the rows' mean, by being one of them."""
    if len(rows) < 2:
        return rows.new_zeros(len(rows))
    total = rows.sum(0)
    return (rows * (F.normalize(total, dim=0) - F.normalize(total - rows))).sum(1)


def fit_margins(
    labelled: Sequence[Tensor],
    labelled_means: Tensor,
    discovered: Sequence[Tensor],
    discovered_means: Tensor,
) -> Tensor:
    """Returns the margins (discovered, labelled), as differences between cosines.

    All rows and means are unit vectors in one space. A class with no rows has no margins.

    Args:
        labelled: Some rows of each labelled class.
        discovered: Some rows of each discovered class.
    """
    needed = labelled_means.new_zeros(2, len(discovered), len(labelled))
    affordable = torch.zeros_like(needed)
    for column, (rows, mean) in enumerate(zip(labelled, labelled_means, strict=True)):
        if len(rows):
            own, others = (rows @ mean - own_pull(rows))[:, None], rows @ discovered_means.T
            leads = torch.stack([others - own, others - _LATER_FIT * own.clamp_min(0)])
            needed[:, :, column] = leads.kthvalue(len(rows) - int(MAX_COST * len(rows)), 1).values
    for index, (rows, mean) in enumerate(zip(discovered, discovered_means, strict=True)):
        if len(rows):
            leads = ((rows @ mean)[:, None] - rows @ labelled_means.T).sort(0).values
            affordable[:, index] = leads[[len(rows) // 2, int(_MAX_GIVEN_UP * len(rows))]]
    # The small terms settle the row at each quantile, whatever its rounding.
    return torch.minimum(needed + 1e-4, affordable - 1e-4).amax(0).clamp_min(0)


class Protection:
    """Applies the margins between a head's discovered and labelled classes to its logits.

    Args:
        margins: What `fit_margins` returned, on the scale of the logits.
        is_discovered: A mask over the classes.
    """

    def __init__(self, margins: Tensor, is_discovered: Tensor) -> None:
        self._is_discovered = is_discovered
        self._labelled = (~is_discovered).nonzero()[:, 0]
        self._margins = margins.new_zeros(len(is_discovered), len(self._labelled))
        self._margins[is_discovered] = margins

    def rescore(self, logits: Tensor) -> Tensor:
        """Returns the logits, with the discovered classes' lowered by the winner's margin."""
        labelled = logits[:, self._labelled]
        to_beat = (labelled + self._margins[logits.argmax(1)]).amax(1, keepdim=True)
        return logits - self._is_discovered * (to_beat - labelled.amax(1, keepdim=True))
