import contextlib

import pytest
import torch
from helpers import assert_exact
from torch import nn
from torch.nn import functional as F

from ucl_fast.detectors import ODIN


def line(backend, slopes, offsets):
    model = nn.Linear(1, 2, device=backend.device)
    model.load_state_dict({"weight": backend.column(slopes), "bias": backend.tensor(offsets)})
    return model


@pytest.mark.parametrize("criterion", [None, F.cross_entropy])
@pytest.mark.parametrize(
    ("options", "expected"),
    [({"eps": 0.1}, 0.890903), ({"eps": 0.1, "norm_std": [0.5]}, 0.900250), ({"eps": 0}, 0.880797)],
)
def test_sign_and_scale(backend, criterion, options, expected):
    model, x = line(backend, [1, 2], [0, -3]), backend.column([1, 9, -4]).requires_grad_()
    detector = ODIN(model, criterion, temperature=1, **options)
    assert_exact(-detector(x[:1]), [expected])
    assert_exact(-detector(x)[:1], [expected])
    assert x.grad is None and model.weight.grad is None and not detector(x).requires_grad


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_gradients_turned_off(backend, mode):
    detector = ODIN(line(backend, [2, 0], [0, 0]), eps=0.25, temperature=1)
    with mode():
        assert_exact(-detector(backend.column([1])), [0.924142])


def test_a_confident_row_still_steps_the_right_way(backend):
    # The float32 softmax is (1, 2e-9), so the cross-entropy's gradient keeps only the rival's term.
    model = line(backend, [2, 1], [19, 0])
    score = ODIN(model, eps=0.5, temperature=1, dtype=torch.float64)(backend.column([1]))
    assert float(torch.logit(-score)) == pytest.approx(20.5, abs=1e-4)


def test_bad_input():
    with pytest.raises(TypeError, match="floating-point"):
        ODIN(nn.Linear(1, 2))(torch.ones(1, 1, dtype=torch.uint8))
    with pytest.raises(ValueError, match="norm_std"):
        ODIN(nn.Linear(3, 2), norm_std=[1, 1])(torch.ones(1, 3))
    with pytest.raises(ValueError, match="no gradient"):
        ODIN(lambda x: x.detach())(torch.ones(1, 3))


def test_a_pixel_that_is_in_doubt_decides_the_step(backend):
    # Both pixels read one input. The first is sure and would have it rise; the second is not.
    def model(x):
        return torch.stack([torch.cat([9 * x + 20, 2 - x], 1), x.new_zeros(len(x), 2)], 1)[
            ..., None
        ]

    scores = ODIN(model, eps=0.5, temperature=1)(backend.column([1]))
    assert_exact(-scores, torch.tensor([[[24.5], [1.5]]]).sigmoid())
