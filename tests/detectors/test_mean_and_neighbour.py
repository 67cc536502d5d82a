"""Tests MeanAndNeighbour."""

import numpy as np
from scipy.spatial.distance import cdist
from whitened_cases import whitened_case

from ucl_fast import detectors


def test_mean_and_neighbour_follows_its_formula(backend):
    z, y, queries, units, asked, means, white = whitened_case()
    seen = [(rows - means.mean(0)) @ white for rows in (asked, means, units)]
    to_class, to_rows = (np.sort(cdist(seen[0], rows, "cosine")) for rows in seen[1:])
    detector = detectors.MeanAndNeighbour(None, k=3).fit_features(backend.tensor(z), y)
    scores = detector.predict_features(backend.tensor(queries)).cpu()
    factor = np.linalg.norm(asked - means.mean(0), axis=1) ** 0.5
    expected = (to_class[:, 0] + to_rows[:, :3].mean(1)) * factor
    np.testing.assert_allclose(scores, expected, atol=1e-5)
