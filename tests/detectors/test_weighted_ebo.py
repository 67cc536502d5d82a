"""Tests the weighted energy."""

import torch
from posthoc_cases import assert_close, noise, theirs

from ucl_fast import detectors as ours


def test_weighted_energy_for_each_pixel_with_gradients():
    def results(library):
        logits, weights = noise(2, 5, 3, 4).requires_grad_(), noise(5).requires_grad_()
        scores = library.WeightedEBO.score(logits, weights)
        return scores, *torch.autograd.grad(scores.sum(), (logits, weights))

    for got, expected in zip(results(ours), results(theirs), strict=True):
        assert_close(got, expected)


def test_a_large_logit_does_not_overflow_as_in_pytorch_ood():
    logits, weights = torch.tensor([[100.0, 0]]), torch.ones(2)
    assert ours.WeightedEBO.score(logits, weights) == -100
    assert theirs.WeightedEBO.score(logits, weights).isinf()
