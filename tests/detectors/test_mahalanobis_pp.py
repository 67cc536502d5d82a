"""Tests Mahalanobis++ and RMD++."""

import pytest
from posthoc_cases import assert_close, build, fit, noise, problem, score, theirs
from torch.nn import functional as F


@pytest.mark.parametrize(
    ("name", "plain"), [("MahalanobisPlusPlus", "Mahalanobis"), ("RMDPlusPlus", "RMD")]
)
def test_mahalanobis_on_unit_features(name, plain):
    case, unit = problem(), problem()
    unit.x, unit.queries = F.normalize(case.x), F.normalize(case.queries)
    case.x, case.queries = case.x * noise(240, 1).exp(), case.queries * 1e20
    expected = score(fit(build(plain, unit, theirs), unit), unit)
    assert_close(score(fit(build(name, case), case), case), expected, 1e-4)
