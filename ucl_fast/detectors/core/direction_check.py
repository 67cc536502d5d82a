"""Checks, without novel rows, that a detector does not rank known rows as the most novel."""

from collections.abc import Callable

import torch
from torch import Tensor

_SAMPLE_ROWS = 128
_MIN_AUROC = 0.25  # Below this, a detector counts as ranking backwards.


def sample_evenly(rows: Tensor, most: int = _SAMPLE_ROWS) -> Tensor:
    """Returns all rows, or `most` evenly spaced ones."""
    count = min(len(rows), most)
    return rows[torch.arange(count, device=rows.device) * len(rows) // max(count, 1)]


def auroc(known: Tensor, novel: Tensor) -> float:
    """Returns the share of pairs in which the novel score is higher. A tie counts half."""
    higher, lower = novel[:, None] > known, novel[:, None] < known
    return (float(higher.float().mean()) - float(lower.float().mean()) + 1) / 2


def refuse_backwards(name: str, score: Callable[[Tensor], Tensor], known: Tensor) -> None:
    """Raises a ValueError if `score` finds the `known` rows (n, d) more novel than noise.

    The noise is known rows with their features shuffled, so it has their length and their range.
    """
    rows = known[torch.arange(_SAMPLE_ROWS, device=known.device) % len(known)]
    draws = torch.rand(rows.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    noise = rows.gather(1, draws.argsort(1).to(rows.device))
    if (area := auroc(score(known), score(noise))) < _MIN_AUROC:
        raise ValueError(
            f"{name} ranks backwards on this head: known rows look more novel than noise does "
            f"(AUROC {area:.2f}); use another detector, such as local_contrast, or let "
            "rank_detectors find one"
        )
