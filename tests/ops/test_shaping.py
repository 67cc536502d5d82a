import math

import numpy as np
import pytest
import torch
from helpers import FLOATS, as_double, assert_exact, layouts

from ucl_fast.ops.shaping import RULES, quantiles, shape_rows


def reference(rows, kept, rule, pixels=1):
    x = as_double(rows).clip(0 if rule == "ratio" else -np.inf)
    kept = np.reshape(as_double(kept), (-1, 1))
    keeps = np.argsort(-x, 1, kind="stable").argsort(1) < kept
    total = x.sum(1, keepdims=True)
    ratio = total / (x * keeps).sum(1, keepdims=True)
    if rule == "ratio":
        return ratio
    values = {"prune": x, "binarise": total / kept}.get(rule, x * np.exp(ratio))
    return (values * (keeps | (rule == "scale"))).reshape(len(x), -1, pixels).mean(2)


def test_worked_case_keeps_the_first_of_equal_values(backend):
    x, grown = backend.tensor([[2, 4, -2, 2]]), math.e
    assert_exact(shape_rows(x, 2, "prune"), [[2, 4, 0, 0]])
    assert_exact(shape_rows(x, 2, "binarise"), [[3, 3, 0, 0]])
    assert_exact(shape_rows(x, 2, "sharpen", pixels=2), [[3 * grown, 0]])
    assert_exact(shape_rows(x, 2, "scale"), [[2 * grown, 4 * grown, -2 * grown, 2 * grown]])
    assert_exact(shape_rows(x, 2, "ratio"), [[8 / 6]])
    assert_exact(quantiles(x, [0, 0.5, 0.9, 1]), [[-2, 2, 3.4, 4]])


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_against_float64(backend, seed):
    rng, pixels, rule = np.random.default_rng(seed), [1, 3, 49][seed % 3], RULES[seed % 5]
    n = rng.integers(1, 20)
    d = pixels * (rng.integers(1, 30) if pixels > 1 else [1100, 17, 1, 2048][seed % 4])
    values = rng.normal(1, 1, (n, d))
    values = [values.round(), values.clip(1.2) - 1.2, values][seed // 2 % 3]
    values[:, -1] = 9
    x = backend.tensor(values, FLOATS[seed % 4])
    kept = torch.as_tensor(rng.integers(1 + d // 8, d + 1, n)).to(x.device)
    expected = reference(x, kept, rule, pixels)
    for view in [layouts(x)[seed % 3], x]:
        assert_exact(shape_rows(view, kept, rule, pixels=pixels), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_quantiles_of_columns(backend, dtype):
    rng, fractions = np.random.default_rng(0), [0, 0.01, 0.5, 1]
    x = backend.tensor(rng.normal(size=(61, 37)).round(1), dtype)
    assert_exact(quantiles(x.T, fractions), np.quantile(as_double(x), fractions, 0).T)


@pytest.mark.parametrize("kind", ["normal", "mostly zero", "sorted", "few values", "periodic"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_long_rows_which_are_cut_down_by_a_sample(backend, kind, dtype):
    z = np.random.default_rng(0).normal(size=(1, 70_001))
    values = {
        "normal": z,
        "mostly zero": (z - 1).clip(0),
        "sorted": np.sort(z),
        "few values": z.round(),
        "periodic": np.arange(z.size)[None] % 16 + z / 100,
    }
    x, fractions = backend.tensor(values[kind], dtype), [0, 1e-4, 0.3, 0.5, 0.8413, 0.99, 1]
    assert_exact(quantiles(x, fractions), np.quantile(as_double(x), fractions, 1).T)
    assert_exact(shape_rows(x, 24_500, "binarise"), reference(x, 24_500, "binarise"))


@pytest.mark.parametrize("kept", [1, 3, 4000, 19_990, 20_000])
@pytest.mark.parametrize("rule", RULES)
def test_long_rows_under_every_rule(backend, rule, kept):
    z = np.random.default_rng(0).normal(size=20_000)
    values = np.stack([z + 1, z.clip(0), z.round() + 1, np.ones_like(z)])
    values[:, -1] = 5000
    x = backend.tensor(values)
    assert_exact(shape_rows(x, kept, rule, pixels=4), reference(x, kept, rule, 4))


def test_a_sample_that_misleads_costs_only_time(executor):
    d, size = 16_384, 4096
    draws = np.arange(size, dtype=np.uint64)
    jitter = (draws * 0x9E3779B1 ^ draws * draws * 0x85EBCA6B) % 2**32
    x = torch.rand(2, d, generator=torch.Generator().manual_seed(0))
    x[:, (jitter * 4 >> 32) + draws * 4] += torch.tensor([[1.0], [-1.0]])
    with executor.recording() as launches:
        assert_exact(shape_rows(x, 9000, "sharpen"), reference(x, 9000, "sharpen"))
    assert launches[0].loaded["values"] > 5 * x.nbytes  # so the pivots did miss


@pytest.mark.parametrize("dtype", FLOATS)
def test_quantiles_of_very_long_rows(backend, dtype):
    z = np.random.default_rng(0).normal(size=140_001)
    x = backend.tensor(np.stack([z, z.clip(0), z]), dtype)
    x[2, 70_000], fractions = math.inf, [0, 0.3, 1]
    expected = np.quantile(as_double(x[:2]), fractions, 1).T
    assert_exact(quantiles(x, fractions), [*expected, [math.nan] * 3])


def test_extreme_values_and_both_zeros(backend):
    x = backend.tensor([[-3e38, 3e38, -0.0, 0.0, 1e-30, -1e-30, -7, -5, 5]])
    assert torch.equal(quantiles(x, [step / 8 for step in range(9)]), x.sort().values)


def test_a_row_that_is_not_finite_is_spoiled_alone(backend):
    x = backend.tensor([[1, math.nan], [1, 3], [-math.inf, 0]])
    assert_exact(shape_rows(x, 1, "prune"), [[math.nan] * 2, [0, 3], [math.nan] * 2])
    assert_exact(shape_rows(x, 1, "ratio"), [[math.nan], [4 / 3], [math.nan]])
    assert_exact(quantiles(x, [0.5]), [[math.nan], [2], [math.nan]])
    long = x.repeat(1, 5000)
    assert_exact(shape_rows(long, 5000, "ratio"), [[math.nan], [4 / 3], [math.nan]])
    assert shape_rows(x[:0], 1, "scale").shape == (0, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: shape_rows(x, 0, "prune"), "kept is 0; expected 1 to 4"),
        (lambda x: shape_rows(x, torch.tensor([1, 5]), "prune"), "expected 2 counts from 1 to 4"),
        (lambda x: shape_rows(x, 1, "trim"), "rule is 'trim'"),
        (lambda x: shape_rows(x, 1, "prune", pixels=3), "pixels is 3"),
        (lambda x: quantiles(x, [90]), "not a percentage"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 4))
