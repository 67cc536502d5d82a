"""Tests the detector on task confidence."""

import pytest
import torch
from helpers import Classifier, tensors
from torch import nn

import ucl_fast as uf
from ucl_fast.detectors import TaskConfidence


def test_task_confidence_reads_the_head_of_any_model(shapes):
    model, (x, _) = Classifier().eval(), tensors(shapes, "test")
    expected = -uf.task_confidence(model(x), model.head.weight.norm(dim=1), [4, 2])
    chain = nn.Sequential(model.encoder, model.head)
    torch.testing.assert_close(TaskConfidence(chain, head=chain[1], task_sizes=[4, 2])(x), expected)
    with pytest.raises(ValueError, match="head is None"):
        TaskConfidence(chain, task_sizes=[4, 2])(x)
