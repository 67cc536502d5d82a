"""Tests local contrast."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from whitened_cases import whitened_case

from ucl_fast import detectors


@pytest.mark.parametrize("allows_for_size", [True, False])
def test_local_contrast_follows_its_formula(backend, allows_for_size):
    z, y, queries, units, asked, means, white = whitened_case()
    q, m, b = ((rows - means.mean(0)) @ white for rows in (asked, means, units))
    lengths, own_means = np.linalg.norm(m, axis=1), m[y]
    if allows_for_size:
        noise = np.square(b - m[y]).sum() / (40 - 4) / 10
        lengths = np.sqrt(np.maximum(lengths**2 - noise, lengths**2 / 4))
        own_means = np.stack([b[(y == y[i]) & (np.arange(40) != i)].mean(0) for i in range(40)])
    fits = (b * own_means).sum(1) / np.linalg.norm(b, axis=1) / lengths[y]
    cosines = q @ m.T / np.linalg.norm(q, axis=1, keepdims=True) / lengths
    logs = [np.log(np.linalg.norm(rows, axis=1)) for rows in (q, b)]
    level, length = (np.bincount(y, values) / 10 for values in (fits, logs[1]))
    best = (cosines - level / 4 - 0.4 * (logs[0][:, None] - length)).max(1)
    distances = cdist(asked, units, "cosine")
    near, weights = distances.argsort(1)[:, :7], np.sort(distances)[:, :7]
    around = np.average(fits[near], axis=1, weights=weights[:, -1:] - weights)
    detector = detectors.LocalContrast(None, k=7, allows_for_size=allows_for_size)
    detector.fit_features(backend.tensor(z), y)
    scores = detector.predict_features(backend.tensor(queries)).cpu()
    np.testing.assert_allclose(scores, around / 2 - best + 0.3 * distances.min(1), atol=2e-5)


def test_local_contrast_searches_some_rows_of_each_class():
    y = torch.tensor([5] * 90 + [2] * 3 + [7] * 30)
    z = torch.randn(123, 4, generator=torch.Generator().manual_seed(0))
    few, every = (detectors.LocalContrast(None, max_rows=n).fit_features(z, y) for n in (30, 123))
    assert y[torch.cdist(few.bank, every.bank).argmin(1)].tolist() == [2] * 3 + [5] * 10 + [7] * 10
    assert torch.equal(few.offsets, every.offsets) and len(every.bank) == 123
