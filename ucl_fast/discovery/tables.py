"""Helpers for the sparse tables that count the links between rows and groups."""

from __future__ import annotations

import numpy as np
import scipy


def one_hot(labels: np.ndarray) -> scipy.sparse.csr_array:
    """Returns the sparse matrix (rows, groups) that has a 1 at each row's label."""
    n = len(labels)
    return scipy.sparse.csr_array((np.ones(n, np.float32), labels, np.arange(n + 1)))


def link_matrix(graph: np.ndarray) -> scipy.sparse.csr_array:
    """Returns the sparse matrix (rows, rows) that has a 1 from each row to each neighbour."""
    n, count = graph.shape
    ones, starts = np.ones(n * count, np.float32), np.arange(n + 1) * count
    return scipy.sparse.csr_array((ones, graph.flatten(), starts), (n, n))


def argmax_by_row(table: scipy.sparse.csr_array, scores: np.ndarray) -> np.ndarray:
    """Returns, for each row of a sparse table, the index in `scores` of its highest score.

    `scores` has a value for each stored entry. Ties go to the first, and an empty row gets -1.
    """
    lengths, best = np.diff(table.indptr), np.full(table.shape[0], -1)
    if len(scores):
        starts = table.indptr[:-1][lengths > 0]
        is_top = scores == np.maximum.reduceat(scores, starts).repeat(lengths[lengths > 0])
        places = np.where(is_top, np.arange(len(scores)), len(scores))
        best[lengths > 0] = np.minimum.reduceat(places, starts)
    return best
