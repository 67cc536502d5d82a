"""Which rows a full pool keeps."""

import numpy as np


def survivors(scores: np.ndarray, known: np.ndarray, ages: np.ndarray, size: int) -> np.ndarray:
    """True for the `size` rows with the lowest p-value times (1 + age).

    By the p-value alone, the pool would fill up with the odd rows of known classes, and have no
    room for the two thirds of a new class that look ordinary. So a row that is half as ordinary as
    another stays twice as many batches.

    Args:
        scores: Higher means more novel; `known` has those of held-out rows of known classes.
        ages: In batches.
    """
    at_least = len(known) - np.searchsorted(np.sort(known), scores)
    kept = np.zeros(len(scores), bool)
    kept[np.lexsort((-scores, (1 + at_least) * (1 + ages)))[:size]] = True
    return kept
