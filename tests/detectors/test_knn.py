"""Tests the k-nearest-neighbour detector."""

import numpy as np
from helpers import assert_exact
from scipy.spatial.distance import cdist

from ucl_fast.detectors import KNN


def test_cosine_distances_with_a_zero_row(backend):
    rng = np.random.default_rng(0)
    bank, queries, labels = rng.normal(size=(30, 5)), rng.normal(size=(4, 5)), np.arange(30) % 3 * 7
    with_zero = backend.tensor(np.vstack([queries, np.zeros(5)]))
    knn = KNN(None, k=2, metric="cosine").fit_features(backend.tensor(bank), labels)
    assert_exact(
        knn.predict_features(with_zero), [*np.sort(cdist(queries, bank, "cosine"))[:, 1], 1]
    )
