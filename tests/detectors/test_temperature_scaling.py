"""Tests temperature scaling."""

import pytest
from posthoc_cases import problem, theirs
from scipy import optimize
from torch.nn import functional as F

from ucl_fast import detectors as ours


@pytest.mark.parametrize("size", [0.3, 4])
def test_the_best_temperature(size):
    case = problem()
    logits = case.head(case.queries) * size
    best = optimize.minimize_scalar(
        lambda t: float(F.cross_entropy(logits.double() / t, case.y)), bounds=(0.01, 100)
    ).x
    short, peer, converged = (
        detector.fit_logits(logits, case.y).t.item()
        for detector in (
            ours.TemperatureScaling(None),
            theirs.TemperatureScaling(None),
            ours.TemperatureScaling(None, converge=True),
        )
    )
    assert converged == pytest.approx(best, rel=1e-4) and short == pytest.approx(peer, rel=2e-3)
    assert peer != pytest.approx(best, rel=0.1)
    with pytest.raises(ValueError, match="still falls"):
        ours.TemperatureScaling(None, converge=True).fit_logits(-logits, case.y)
