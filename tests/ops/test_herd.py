import math

import numpy as np
import pytest
import torch
from helpers import FLOATS, as_double, layouts, numpy_layouts

import ucl_fast as uf


def reference(features, count):
    """Herds by the definition, which recomputes every candidate's mean."""
    x = as_double(features)
    norms = np.linalg.norm(x, axis=1, keepdims=True)
    unit = x / np.where(norms > 0, norms, 1)
    picks = []
    for k in range(1, min(count, len(x)) + 1):
        gaps = np.linalg.norm(unit.mean(0) - (unit[picks].sum(0) + unit) / k, axis=1)
        gaps[picks] = np.inf
        picks.append(int(np.argmax(gaps <= gaps.min() + 1e-14)))
    return picks


def test_a_class_below_its_quota(backend):
    features = backend.tensor([[1, 0], [0.6, 0.8], [0, 1]])
    assert uf.herd(features, 20).tolist() == [1, 0, 2]
    assert uf.herd(features, 2).tolist() == [1, 0]
    assert uf.herd(features, 0).tolist() == []
    assert uf.herd(features[:1].expand(3, -1), 5).tolist() == [0, 1, 2]
    assert uf.herd(features[:0], 5).tolist() == []
    assert uf.herd(features, 1).device == features.device


def test_two_rows_always_tie(backend):
    for pair in np.random.default_rng(0).normal(size=(30, 2, 7)):
        assert uf.herd(backend.tensor(pair), 2).tolist() == [0, 1]


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_against_float64(backend, seed):
    rng = np.random.default_rng(seed)
    n, d = int(rng.integers(3, 300)), int(rng.integers(2, 130))
    values = rng.normal(size=(n, d)) + rng.choice([0, 1, 50])  # the last makes every call close
    values[rng.integers(n, size=2)] = 0
    features = backend.tensor(values, FLOATS[seed % 4])
    assert uf.herd(features, 90).tolist() == reference(features, 90)


@pytest.mark.parametrize("ids", [[30, -7, 12], [0, 2**40, -(2**62)]])
def test_by_class(backend, ids):
    rng = np.random.default_rng(0)
    features, labels = (
        backend.tensor(rng.normal(size=(200, 9))),
        rng.choice(ids, 200, p=[0.6, 0.38, 0.02]),
    )
    picks = uf.herd_by_class(features, labels, 10)
    assert list(picks) == sorted(ids)
    for label, got in picks.items():
        (rows,) = (labels == label).nonzero()
        assert got.tolist() == rows[reference(features[rows], 10)].tolist()
    assert uf.herd_by_class(features[:0], labels[:0], 10) == {}


def test_strides_and_numpy(backend):
    features = np.random.default_rng(0).normal(size=(50, 19)).astype(np.float32)
    for view in [*layouts(backend.tensor(features)), *numpy_layouts(features)]:
        got = uf.herd(view, 9)
        assert got.tolist() == reference(features, 9) and type(got) is type(view)


def test_a_row_that_is_not_finite_is_named(backend):
    features = backend.tensor([[1, 1], [2, 1], [math.nan, 1]])
    with pytest.raises(ValueError, match="features has NaN or infinity in row 2"):
        uf.herd(features, 1)
    with pytest.raises(ValueError, match="row 2"):
        uf.herd_by_class(features, [5, 1, 1], 1)


def test_bad_input():
    with pytest.raises(ValueError, match="count is -1"):
        uf.herd(torch.eye(3), -1)
    with pytest.raises(TypeError, match="labels has dtype"):
        uf.herd_by_class(torch.eye(3), torch.ones(3), 1)
    with pytest.raises(ValueError, match=r"labels has shape \(2,\); expected \(3,\)"):
        uf.herd_by_class(torch.eye(3), [0, 1], 1)


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_rows_whose_squares_leave_float64(backend, scale):
    features = backend.tensor(np.random.default_rng(0).normal(size=(20, 3)), torch.float64)
    assert uf.herd(features * scale, 5).tolist() == reference(features, 5)
