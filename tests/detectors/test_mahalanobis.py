"""Tests the Mahalanobis detector."""

from helpers import assert_exact

from ucl_fast.detectors import Mahalanobis


def test_singular_covariance(backend):
    detector = Mahalanobis(None)
    detector.fit_features(backend.tensor([[0, 0], [2, 0], [10, 0], [12, 0]]), [0, 0, 1, 1])
    assert_exact(
        detector.predict_features(backend.tensor([[1, 0], [3, 0], [6, 0]])), [0, 0.5, 25 / 8]
    )
