import math

import numpy as np
import pytest
import torch

import ucl_fast as uf


@pytest.mark.parametrize("change", [lambda s: s, lambda s: s - 100, lambda s: s * 1e6])
def test_no_hidden_transform(change):
    known, novel = change(torch.tensor([100.0, 102])), change(np.array([101.0, 103]))
    assert uf.ood_metrics(known, novel).auroc == 0.75


def test_which_side_is_positive():
    expected = {
        "auroc": 2 / 3,
        "aupr_in": 11 / 12,
        "aupr_out": 1 / 2,
        "fpr95": 1,
        "fpr95_novel": 1 / 3,
    }
    assert vars(uf.ood_metrics([1, 2, 4], [3])) == pytest.approx(expected)


def test_no_interpolated_threshold():
    assert uf.ood_metrics([1, 2, 4], [3.9]).fpr95 == 1
    assert uf.ood_metrics(range(20), [17.5, 18.5]).fpr95 == 0.5  # 19 of 20 is exactly 95%


def test_ties():
    metrics = uf.ood_metrics([0.3] * 9, [0.3])
    assert (metrics.auroc, metrics.aupr_out) == pytest.approx((0.5, 0.1))


def test_infinite_scores_rank_like_any_other():
    assert uf.ood_metrics([-math.inf, 1], [math.inf]).auroc == 1


@pytest.mark.parametrize(
    ("known", "novel", "message"),
    [
        ([1, 2], [], "novel_scores is empty"),
        ([], [1], "known_scores is empty"),
        ([1, math.nan], [1], r"known_scores\[1\] is NaN"),
        ([[1, 2]], [1], "known_scores has shape"),
    ],
)
def test_bad_scores(known, novel, message):
    with pytest.raises(ValueError, match=message):
        uf.ood_metrics(known, novel)


def test_forgetting():
    rows = [[0.9], [0.6, 0.8], [0.5, 0.7, 0.9]]
    assert [uf.forgetting(rows[:n]) for n in (1, 2, 3)] == pytest.approx([0, 0.3, 0.25])
    with pytest.raises(ValueError, match=r"accuracies\[1\] has 1 entries"):
        uf.forgetting([[0.9], [0.6]])


def test_matching_is_one_to_one():
    assert uf.matched_accuracy([7, 7, 3, 3], [0, 0, 1, 1]) == 1
    assert uf.matched_accuracy([7, 7, 3, 3, 5], [0, 0, 0, 0, 1]) == 0.6
