"""Tests the pNML regret."""

import numpy as np
import pytest
import torch
from posthoc_cases import assert_close, build, fit, problem, score
from torch.nn import functional as F


@pytest.mark.parametrize("width", [16, 520])
def test_pnml_against_float64(width):
    case = problem(6, width, 400)
    x, queries = F.normalize(case.x.double()), F.normalize(case.queries.double())
    inverse = torch.linalg.pinv(x.T @ x, rtol=width * torch.finfo(torch.float32).eps)
    spread = (queries @ inverse * queries).sum(1, keepdim=True)
    p = F.linear(queries, case.head.weight.double(), case.head.bias.double()).softmax(1)
    exact = (p / (p + (1 - p) * p ** (spread / (1 + spread)))).sum(1).log() / np.log(6)
    assert_close(score(fit(build("PNML", case), case), case), exact)
