"""A user's backbone whose weights are not float32."""

import copy

import numpy as np
import pytest
import torch
from helpers import same_state, small_backbone, small_learner, snapshot, task
from torch import nn

import ucl_fast as uf


@pytest.mark.parametrize("method", ["prototypes", "distill"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_it_learns_as_its_weights_do_in_float32(shapes, tmp_path, dtype, method):
    backbone = small_backbone().to(dtype)
    before = copy.deepcopy(backbone)
    learner, plain = (
        small_learner(backbone=module, method=method, epochs=2)
        for module in (backbone, copy.deepcopy(backbone).float())
    )
    for each in (learner, plain):
        each.learn(*task(shapes, [0, 1]))
        each.learn(*task(shapes, [2, 3]))
    assert same_state(snapshot(learner), snapshot(plain))
    torch.testing.assert_close(backbone.state_dict(), before.state_dict(), rtol=0, atol=0)
    learner.save(tmp_path)
    loaded, x = uf.Learner.load(tmp_path, backbone=backbone), shapes["x_test"]
    np.testing.assert_array_equal(loaded.novelty(x), plain.novelty(x))


def test_one_that_casts_its_own_input_keeps_its_precision(shapes):
    class Halving(nn.Sequential):
        def forward(self, x):
            return super().forward(x.half()).float()

    learner = small_learner(backbone=Halving(small_backbone()).half(), method="prototypes")
    learner.learn(x := shapes["x_train"], y := shapes["y_train"])
    assert (learner.predict(x) == y).mean() > 0.95
    assert {values.dtype for values in learner.encoder.parameters()} == {torch.float16}
