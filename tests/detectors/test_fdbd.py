"""Tests fDBD."""

from posthoc_cases import build, fit, problem, score, theirs


def test_equal_weights_give_finite_scores_unlike_in_pytorch_ood():
    case = problem()
    case.head.weight[1], case.head.bias[1] = case.head.weight[0], case.head.bias[0]
    assert score(fit(build("fDBD", case), case), case).isfinite().all()
    assert score(fit(build("fDBD", case, theirs), case), case).isnan().any()
