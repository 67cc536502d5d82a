"""Tests the relative logit."""

import numpy as np
import pytest

from ucl_fast import detectors


def test_relative_logit_by_hand():
    logits = np.array([[8.0, 0, 0], [4, 1, 0], [0, 3, 0], [np.nan, 0, 0]])
    # The levels are 6 and 3, and 5 for the class with no row.
    detector = detectors.RelativeLogit(None).fit_logits(logits, [0, 0, 1, -1])
    assert detector.predict_logits(np.array([[4.0, 3, 0], [0, 0, 9]])).tolist() == [-1.5, -6.5]
    with pytest.raises(ValueError, match="has 2 classes; expected 3"):
        detector.predict_logits(logits[:, :2])
