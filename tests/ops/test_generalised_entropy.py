import math

import numpy as np
import pytest
import torch
from helpers import FLOATS, as_double, assert_exact, layouts
from scipy import special

from ucl_fast.ops.generalised_entropy import generalised_entropy


def reference(logits, gamma=0.1, top=None):
    p = -np.sort(-special.softmax(as_double(logits), axis=1).clip(1e-7, 1 - 1e-7))[:, :top]
    return ((p * (1 - p)) ** gamma).mean(1)


def test_worked_case(backend):
    z = backend.tensor([[math.log(3), 0, math.log(4)]])
    assert_exact(generalised_entropy(z, gamma=1), [(15 + 7 + 16) / 64 / 3])
    assert_exact(generalised_entropy(z, gamma=1, top=2), [(15 + 16) / 64 / 2])


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_against_float64(backend, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 20), int(np.exp(rng.uniform(0, 7.5)))
    z = backend.tensor(rng.normal(size=shape) * rng.choice([1, 8]), FLOATS[seed % 4])
    gamma, top = float(rng.choice([0.01, 0.1, 2, 10])), [None, 1, 10][seed % 3]
    for view in (z, layouts(z)[seed % 3]):
        assert_exact(generalised_entropy(view, gamma=gamma, top=top), reference(z, gamma, top))


@pytest.mark.parametrize("top", [None, 10, 9000])
def test_rows_that_are_split_over_programs(backend, top):
    values = np.random.default_rng(0).normal(size=(4, 20_000)) * 3
    values[0, 19_999], values[1, [5, 9000]], values[2, :17_000], values[3, 8500] = (
        35,
        20,
        -np.inf,
        np.nan,
    )
    z = backend.tensor(values)
    assert_exact(generalised_entropy(z, top=top), reference(z, top=top))


def test_a_confident_winners_term_does_not_cancel(backend):
    z = backend.tensor([[14, 0], [15.5, 0], [40, 0], [3, -math.inf]])
    assert_exact(generalised_entropy(z), reference(z))


def test_nan_spoils_its_own_row_alone(backend):
    z = backend.tensor([[1, math.nan], [-math.inf, -math.inf], [0, 0]])
    assert_exact(generalised_entropy(z, gamma=1), [math.nan, math.nan, 0.25])


@pytest.mark.parametrize("top", [None, 2])
def test_gradients(backend, top):
    z = backend.tensor([[1, 0.5, -30, 2]], torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(lambda logits: generalised_entropy(logits, top=top), z)
