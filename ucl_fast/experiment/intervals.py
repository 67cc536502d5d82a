"""Bootstrap intervals, which show how much a run's AUROC depends on its test images."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ucl_fast.experiment.run_folder import StepRecord
from ucl_fast.ops.inputs import row_blocks

RESAMPLES = 1000
ENDS = (0.025, 0.975)  # These quantiles bound a 95% interval.


class Intervals(NamedTuple):
    """One detector's 95% percentile bootstrap intervals, each as (low, high)."""

    steps: np.ndarray
    """This has one interval for each step."""
    average: np.ndarray
    """This is the interval of the mean over the steps."""


def auroc_intervals(records: Iterable[StepRecord]) -> dict[str, Intervals]:
    """Returns each detector's intervals. They leave out the effect of the seed and class order."""
    return {
        name: Intervals(np.quantile(steps, ENDS, axis=1).T, np.quantile(steps.mean(0), ENDS))
        for name, steps in resample_aurocs(records, draw_counts).items()
    }


def resample_aurocs(
    records: Iterable[StepRecord], draw: Callable[[np.ndarray], np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns each detector's AUROCs, as (steps, RESAMPLES). `draw` maps labels to rows' counts.

    Steps share test images, so a resample must draw the same ones in every step. The average's
    interval would otherwise be too narrow.
    """
    resampled: dict[str, list[np.ndarray]] = {}
    for record in records:
        counts, is_novel = draw(record.labels.numpy()), record.is_novel.numpy()
        for name, scores in record.scores.items():
            aurocs = weighted_aurocs(scores.double().numpy(), is_novel, counts)
            resampled.setdefault(name, []).append(aurocs)
    return {name: np.stack(steps) for name, steps in resampled.items()}


def draw_counts(labels: np.ndarray) -> np.ndarray:
    """Returns how often each resample draws each row within its class, as (RESAMPLES, rows)."""
    counts = np.empty((RESAMPLES, len(labels)), np.uint8)
    for label, size in zip(*np.unique(labels, return_counts=True), strict=True):
        chances = np.full(size, 1 / size)
        counts[:, labels == label] = np.random.default_rng(label).multinomial(
            size, chances, RESAMPLES
        )
    return counts


def weighted_aurocs(scores: np.ndarray, is_novel: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns an AUROC for each row of `counts`, which says how often each score is repeated."""
    known = np.flatnonzero(~is_novel)
    known = known[scores[known].argsort()]
    below, up_to = (scores[known].searchsorted(scores[is_novel], s) for s in ("left", "right"))
    aurocs = []
    for block in row_blocks(*counts.shape):
        lower = np.pad(counts[block][:, known].cumsum(1, np.int64), [(0, 0), (1, 0)])
        novel = counts[block][:, is_novel]
        # A novel score wins against each lower known one, and a tie counts as half a win.
        wins = (novel * (lower[:, below] + lower[:, up_to])).sum(1) / 2
        aurocs.append(wins / lower[:, -1] / novel.sum(1))
    return np.concatenate(aurocs)
