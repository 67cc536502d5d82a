"""Tests the Gaussian mixture."""

import pytest
import torch
from posthoc_cases import assert_as_theirs, build, fit, problem


def test_gmm_with_fewer_rows_than_features():
    case = problem(5, 40, 43)
    case.y[0] = 9  # This class has one row.
    case.queries = torch.cat([case.queries, case.x])
    assert_as_theirs("GMM", case)


def test_a_singular_covariance_is_refused():
    case = problem(n_rows=30)
    with pytest.raises(ValueError, match="class 0 is singular"):
        fit(build("GMM", case, reg=0), case)
