"""Tests the recovery of a linear layer from its inputs and outputs."""

import pytest
import torch
from helpers import blobs
from torch import nn

from ucl_fast.detectors.core.linear import recover_head

X, Y = (torch.from_numpy(a) for a in blobs(range(4), 40))


def test_a_linear_layer_is_recovered_and_another_is_refused():
    # The features are far from zero, and the last one never varies.
    features = torch.cat([X + 100, torch.zeros(160, 1)], 1)
    weight = torch.cat([X[:3], torch.zeros(3, 1)], 1)
    head = recover_head(features, features @ weight.T + 2)
    torch.testing.assert_close(head.weight, weight, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="not a linear function"):
        recover_head(X, nn.functional.normalize(X) @ X[:3].T)
    with pytest.raises(ValueError, match="33 rows are too few"):
        recover_head(X[:33], X[:33, :3].square())
