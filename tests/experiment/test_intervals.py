from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from ucl_fast.experiment.intervals import auroc_intervals, weighted_aurocs


def step(seed, n=200):
    """Known scores are N(0, 1) and novel ones N(1, 1), so the true AUROC is 0.760."""
    is_novel = torch.arange(2 * n) >= n
    scores = torch.randn(2 * n, generator=torch.Generator().manual_seed(seed)) + is_novel
    return SimpleNamespace(labels=torch.arange(2 * n) // 50, is_novel=is_novel, scores={"": scores})


def test_repeated_scores_with_ties():
    rng = np.random.default_rng(0)
    scores, is_novel, counts = rng.integers(0, 9, 60), rng.random(60) < 0.3, rng.poisson(1, (5, 60))
    expected = [roc_auc_score(is_novel, scores, sample_weight=row) for row in counts]
    scores = np.where(scores == 8, np.inf, scores)
    np.testing.assert_allclose(weighted_aurocs(scores, is_novel, counts), expected)


def test_an_interval_is_as_wide_as_fresh_test_sets_spread():
    fresh = [roc_auc_score(s.is_novel, s.scores[""]) for s in map(step, range(300))]
    low, high = auroc_intervals([step(0)])[""].steps[0]
    assert low < fresh[0] < high and high - low == pytest.approx(3.92 * np.std(fresh), rel=0.15)


def test_steps_that_share_their_images_do_not_narrow_the_average():
    same, other = (auroc_intervals([step(0), step(seed)])[""] for seed in (0, 1))
    np.testing.assert_allclose(same.average, same.steps[0])
    assert np.ptp(other.average) < 0.85 * np.ptp(same.average)
