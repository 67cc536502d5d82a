"""Describes a learner's novelty threshold, and how far it can be trusted."""

from typing import NamedTuple

import scipy

from ucl_fast.detectors.core.calibration import threshold_rank
from ucl_fast.learner.novelty.scoring import Scorer


class Threshold(NamedTuple):
    """`Learner.threshold` returns this account of the line between known and novel."""

    value: float
    """An image is novel if its score is above this."""
    source: str
    """It was set by "cross-validation", on "held-out images", or on "fresh images"."""
    n_images: int
    """It rests on the scores of this many known images."""
    false_alarms: tuple[float, float]
    """Of later images like those, the share that is flagged lies in this range 9 times in 10."""


def describe_threshold(scorer: Scorer, accept: float) -> Threshold:
    """Returns the scorer's threshold for this share of known images."""
    state, guard = scorer.state, scorer.calibrated(accept)
    source = "cross-validation" if state.is_cross_validated else "held-out images"
    n_images = len(guard.known_scores)
    return Threshold(
        value=float(guard.threshold),
        source="fresh images" if len(state.fresh) else source,
        n_images=n_images,
        false_alarms=expected_false_alarms(n_images, accept),
    )


def expected_false_alarms(n_scores: int, accept: float) -> tuple[float, float]:
    """Returns the central 90% range of the false alarms, for a threshold from this many scores.

    The share of a distribution that lies above the r-th lowest of n draws is Beta(n + 1 - r, r).
    """
    rank = min(n_scores, threshold_rank(n_scores, accept))
    low, high = scipy.special.betaincinv(n_scores + 1 - rank, rank, [0.05, 0.95]).tolist()
    return low, high
