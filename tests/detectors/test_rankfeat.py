"""Tests RankFeat."""

import pytest
import torch
from torch import nn

from ucl_fast import detectors


@pytest.mark.parametrize("size", [(12, 2, 2), (3, 4, 4)])
@pytest.mark.parametrize("second", [0.1, 0.9, 0.999])
def test_rankfeat_parts_close_singular_values(size, second):
    noise = torch.randn(size[0], size[1] * size[2], generator=torch.Generator().manual_seed(0))
    u, s, vh = torch.linalg.svd(noise.double(), full_matrices=False)
    s = second ** torch.arange(len(s)).double()
    maps, rest = ((u * values @ vh).view(1, *size) for values in (s, s * (s < 1)))
    detector = detectors.RankFeat(None, nn.Identity())
    torch.testing.assert_close(detector.shaped(maps), rest)
    for scale in (1e-25, 1e25):
        found = detector.shaped((maps * scale).float()).double() / scale
        torch.testing.assert_close(found, rest, rtol=0, atol=1e-6 / (1 - second))
    assert not detector.shaped(torch.zeros(1, *size)).any()
