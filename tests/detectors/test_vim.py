"""Tests ViM."""

import pytest
import torch
from posthoc_cases import assert_close, build, fit, problem, score
from torch.nn import functional as F

from ucl_fast.ops.inputs import InputWarning


@pytest.mark.parametrize(("width", "d"), [(16, 4), (16, 12), (520, 100), (520, 300)])
def test_vim_against_float64(width, d):
    case = problem(6, width, 1200)
    w, b, x, queries = (t.double() for t in (*case.head.parameters(), case.x, case.queries))
    origin = -torch.linalg.pinv(w) @ b
    others = torch.linalg.svd(x - origin, full_matrices=False).Vh[d:].T
    alpha = F.linear(x, w, b).amax(1).mean() / ((x - origin) @ others).norm(dim=1).mean()
    exact = alpha * ((queries - origin) @ others).norm(dim=1) - F.linear(queries, w, b).logsumexp(1)
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 2e-4)):
        assert_close(score(fit(build("ViM", case, d=d, dtype=dtype), case), case), exact, tolerance)


def test_a_dimension_above_the_width_is_halved():
    case = problem(n_rows=30)
    with pytest.warns(InputWarning, match="takes d = 8"):
        halved = fit(build("ViM", case, d=17), case)
    assert torch.equal(score(halved, case), score(fit(build("ViM", case, d=8), case), case))
