import math

import numpy as np
import pytest
import torch
from helpers import FLOATS, as_double, assert_exact, layouts
from scipy import special, stats

import ucl_fast as uf
from ucl_fast.ops.task_confidence import _move_norms


def reference(logits, norms, sizes):
    values = []
    for row in as_double(logits) / as_double(norms):
        s = special.softmax(row)
        task = np.split(s, np.cumsum(sizes))[np.repeat(range(len(sizes)), sizes)[s.argmax()]]
        entropy = 1 if len(task) == 1 else stats.entropy(task, base=len(task))
        values.append(s.max() / (entropy + 1e-5))
    return values


def test_worked_case(backend):
    # Divided by the norms, the softmax is (1, 1, 6, 2) / 10, and the second task's is (3, 1) / 4.
    z = backend.tensor([[0, 0, 2 * math.log(6), math.log(2)]])
    entropy = -(0.75 * math.log2(0.75) + 0.25 * math.log2(0.25))
    assert_exact(uf.task_confidence(z, [1, 1, 2, 1], [2, 2]), [0.6 / (entropy + 1e-5)])


def test_a_task_of_one_class_has_entropy_one(backend):
    z = backend.tensor([[0, 0, math.log(8)]])
    assert_exact(uf.task_confidence(z, None, [2, 1]), [0.8 / (1 + 1e-5)])


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_against_float64(backend, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, [4, 30, 900][seed % 3], rng.integers(1, 6)).tolist()
    values = rng.normal(size=(rng.integers(1, 20), sum(sizes))) * rng.choice([1, 30])
    z, norms = (
        backend.tensor(values, FLOATS[seed % 4]),
        backend.tensor(rng.uniform(0.5, 2, sum(sizes))),
    )
    for view in [z, layouts(z)[seed % 3]]:
        assert_exact(uf.task_confidence(view, norms, sizes), reference(z, norms, sizes))


@pytest.mark.parametrize("level", [0, 20, 300, 1e5])
def test_close_winners_at_any_level(backend, level):
    """Float32 alone would take the wrong task here, or lose digits of the sum."""
    rng = np.random.default_rng(0)
    norms = rng.uniform(0.5, 2, 37)
    corrected = level - rng.exponential(size=(200, 37))
    corrected[::2, [3, 30]] = level
    z = backend.tensor(corrected * norms)
    assert_exact(uf.task_confidence(z, norms, [9, 20, 8]), reference(z, norms, [9, 20, 8]))


@pytest.mark.parametrize("level", [0, -40, 3000])
def test_entropies_around_the_floor(backend, level):
    """The entropy runs from 1 to 1e-12, where a sum that held the winner would have lost it."""
    rng = np.random.default_rng(0)
    norms, corrected = rng.uniform(0.5, 2, 100), level + rng.normal(size=(64, 100))
    corrected[:, 42] += np.linspace(0, 32, 64)
    z = backend.tensor(corrected * norms)
    assert_exact(uf.task_confidence(z, norms, [10] * 10), reference(z, norms, [10] * 10))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rows_that_are_split_over_programs(backend, dtype):
    rng, sizes = np.random.default_rng(0), [5, 17_000, 1, 2994]
    norms, values = np.exp2(rng.integers(-1, 2, 20_000)), rng.normal(size=(6, 20_000))
    values[0, 2], values[1, 9000], values[2, 17_005], values[3, :16_500] = 20, 40, 20, -np.inf
    values[4, [100, 19_000]] = 10 * norms[[100, 19_000]]  # a tie between two parts, and two tasks
    z = backend.tensor(values, dtype)
    assert_exact(uf.task_confidence(z, norms, sizes), reference(z, norms, sizes))


@pytest.mark.parametrize("scale", [1e-60, 1e-20, 1e20])
def test_norms_of_any_size(backend, scale):
    z = backend.tensor([[3, 1, 3, 2], [0, 0, 0, 0], [1, 4, 2, 2]]) * max(scale, 1e-30)
    norms = np.array([3, 1, 3, 2]) * scale
    assert_exact(uf.task_confidence(z, norms, [3, 1]), reference(z, norms, [3, 1]))


@pytest.mark.parametrize("bad", [0, -1, math.inf, math.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_bad_norm_on_the_device_makes_every_row_nan(triton_device, bad, dtype):
    z = torch.tensor([[9.0, 0, 1], [0, 1, -math.inf]], dtype=dtype, device=triton_device)
    assert uf.task_confidence(z, z.new_tensor([1, 1, bad]), [2, 1]).isnan().all()


def test_norms_from_the_host_are_checked_and_uploaded_once():
    norms, device = torch.tensor([1.0, 2.0]), torch.device("meta")
    first = _move_norms(norms, device)
    assert first.device == device and _move_norms(norms.clone(), device) is first
    assert _move_norms(norms.mul_(2), device) is not first
    with pytest.raises(ValueError, match=r"weight_norms\[1\] is 0"):
        _move_norms(torch.tensor([1.0, 0.0]), device)


def test_masked_and_nan_rows(backend):
    inf, nan = math.inf, math.nan
    z = backend.tensor([[-inf, 3, -inf], [nan, 2, 5], [-inf, -inf, -inf], [inf, 0, 0]])
    assert_exact(uf.task_confidence(z, None, [2, 1]), [1e5, nan, nan, nan])


def test_gradients(backend):
    z = backend.tensor([[2, 1, 0, 1], [0, 1, 0.5, 3]], torch.float64).requires_grad_()
    norms = backend.tensor([1, 2, 0.5, 1.5], torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(lambda *given: uf.task_confidence(*given, [3, 1]), (z, norms))


@pytest.mark.parametrize(
    ("norms", "sizes", "message"),
    [
        ([1, 1, 1], [2, 2], "task_sizes is .2, 2.; expected a sum of 3"),
        ([1, 1, 1], [3, 0], "task_sizes is 0"),
        ([1, 1], [3], r"weight_norms has shape \(2,\)"),
        ([1, 0, 1], [3], r"weight_norms\[1\] is 0"),
    ],
)
def test_bad_input(norms, sizes, message):
    with pytest.raises(ValueError, match=message):
        uf.task_confidence(np.ones((2, 3)), norms, sizes)


def test_the_aligned_reading_divides_by_each_tasks_mean_norm(backend):
    z = backend.tensor(np.random.default_rng(0).normal(size=(20, 5)) * 3)
    detector = uf.detectors.AlignedConfidence(None, task_sizes=[2, 3], weight_norms=[1, 3, 2, 2, 5])
    assert_exact(-detector.predict_logits(z), reference(z, np.array([2, 2, 3, 3, 3]), [2, 3]))
    detector.weight_norms = [1, 2]
    with pytest.raises(ValueError, match=r"expected \(5,\), for the task_sizes"):
        detector.predict_logits(z)
