"""Provides the whitening in NumPy, for the detectors that work in that space."""

import numpy as np


def whitened_case():
    rng = np.random.default_rng(0)
    z, y, queries = rng.normal(1, size=(40, 5)), np.arange(40) % 4, rng.normal(1, size=(6, 5))
    units, asked = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (z, queries))
    means = np.stack([units[y == c].mean(0) for c in range(4)])
    scatter = (units - means[y]).T @ (units - means[y])
    white = np.linalg.cholesky(np.linalg.inv(scatter + 0.3 * np.trace(scatter) / 5 * np.eye(5)))
    return z, y, queries, units, asked, means, white
