"""Tests the nearest class mean."""

import numpy as np
from helpers import assert_exact
from scipy.spatial.distance import cdist

from ucl_fast.detectors import NearestMean


def test_cosine_distances_with_a_zero_row(backend):
    rng = np.random.default_rng(0)
    bank, queries, labels = rng.normal(size=(30, 5)), rng.normal(size=(4, 5)), np.arange(30) % 3 * 7
    with_zero = backend.tensor(np.vstack([queries, np.zeros(5)]))
    means = np.stack([bank[labels == label].mean(0) for label in (0, 7, 14)])
    nearest = NearestMean(None).fit_features(backend.tensor(bank), labels)
    assert_exact(nearest.predict_features(with_zero), [*cdist(queries, means, "cosine").min(1), 1])
