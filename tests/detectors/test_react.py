"""Tests ReAct."""

import torch
from torch import nn

from ucl_fast import detectors


def test_react_with_a_threshold_needs_no_fit_and_scores_each_pixel():
    detector = detectors.ReAct(None, nn.Identity(), threshold=1.0)
    scores = detector.predict_feature_maps(torch.tensor([[[[0.0, 5.0]]]]))
    assert scores.tolist() == [[[0, -1]]]
