"""The losses give the values that their formulas do."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ucl_fast as uf


def test_distillation_slices_before_the_softmax():
    teacher = torch.tensor([[2.0, 0]], requires_grad=True)
    student = torch.tensor([[0.0, 0, 7]], requires_grad=True)
    loss = uf.distill_loss(student, teacher)
    loss.backward()
    assert loss.item() == pytest.approx(0.110944, abs=1e-6)
    assert student.grad[0, 2] == 0 and teacher.grad is None
    target = torch.tensor([2])
    expected = 2 / 3 * loss + 1 / 3 * F.cross_entropy(student, target)
    torch.testing.assert_close(uf.distill_loss(student, teacher, target), expected)
    with pytest.raises(ValueError, match="teacher_logits"):
        uf.distill_loss(teacher, student)


def test_lucirs_weight():
    cosines, target = torch.zeros(1, 60), torch.tensor([55])
    same, across = torch.tensor([[1.0, 0]]), torch.tensor([[0, 1.0]])
    losses = [uf.lucir_loss(cosines, same, f, target, n_old=50, scale=1) for f in (same, across)]
    assert losses[0].item() == pytest.approx(np.log(60))  # a new image has no ranking term
    assert (losses[1] - losses[0]).item() == pytest.approx(11.180340)


def test_lucirs_ranking_takes_the_two_nearest_new_classes_before_the_scale():
    cosines = torch.tensor([[0.6, 0.9, 0.4, 0.0, 0.2], [0.0, 0.0, 0.9, 0.9, 0.9]])
    targets, features = torch.tensor([0, 3]), torch.ones(2, 2)
    loss = uf.lucir_loss(cosines, features, features, targets, n_old=2, scale=7)
    assert (loss - F.cross_entropy(7 * cosines, targets)).item() == pytest.approx(0.2, abs=1e-5)
