"""Chooses the rows that stay when the pool of unlearned rows is full."""

import numpy as np


def select_rows_to_keep(
    scores: np.ndarray, known: np.ndarray, ages: np.ndarray, size: int
) -> np.ndarray:
    """Returns a mask of the `size` rows with the lowest p-value times (1 + age).

    By the p-value alone, the pool would fill up with the odd rows of known classes, and have no
    room for the two thirds of a new class that look ordinary. With this rule, a row with half the
    p-value of another stays twice as many batches. Ties go to the higher score.

    Args:
        scores: Each row's outlier score, where higher means more novel.
        known: The scores of held-out rows of known classes, which give the p-values.
        ages: The number of batches that each row has waited.
        size: The number of rows to keep.
    """
    n_as_novel = len(known) - np.searchsorted(np.sort(known), scores)
    kept = np.zeros(len(scores), bool)
    kept[np.lexsort((-scores, (1 + n_as_novel) * (1 + ages)))[:size]] = True
    return kept
