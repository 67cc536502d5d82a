"""Tests OpenMax."""

import numpy as np
import torch
from posthoc_cases import build, fit, problem, score, theirs
from scipy import stats

from ucl_fast import detectors as ours


def test_openmax_does_not_depend_on_the_batch_as_theirs_does():
    case = problem()
    for library, is_steady in ((ours, True), (theirs, False)):
        detector = fit(build("OpenMax", case, library), case)
        alone = torch.cat([score(detector, case, row[None]) for row in case.queries[:8]])
        assert torch.allclose(alone, score(detector, case)[:8], atol=1e-5) == is_steady


def test_openmax_finds_the_likeliest_weibull():
    case = problem()
    # Class 5 is left with no row, and class 4 with one.
    case.y[case.y == 5], case.y[case.y == 4], case.y[4] = -1, -1, 4
    detector, logits = fit(build("OpenMax", case), case), case.head(case.x)[case.y == 0].double()
    tail = (logits - logits.mean(0)).norm(dim=1).topk(25).values.numpy()
    # The logarithm of a Weibull variable has a Gumbel distribution.
    logs = np.log1p((tail - tail.min()) / 1e4) * 1e4
    place, spread = stats.gumbel_l.fit(logs)
    found = detector.log_scales[0] * 1e4, 1e4 / detector.shapes[0]
    np.testing.assert_allclose(found, (place, spread), rtol=1e-4)
    assert score(detector, case).isfinite().all()
