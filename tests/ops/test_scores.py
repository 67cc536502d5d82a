import math

import numpy as np
import pytest
import torch
from helpers import FLOATS, as_double, assert_exact, layouts, numpy_layouts
from scipy import special

import ucl_fast as uf

INF, NAN = math.inf, math.nan


def reference(logits, temperature=1.0):
    z = as_double(logits)
    p = special.softmax(z / temperature, axis=1)
    return {
        "max_softmax": p.max(1),
        "energy": -temperature * special.logsumexp(z / temperature, axis=1),
        "entropy": special.entr(p).sum(1),
        "max_logit": z.max(1),
        "argmax": z.argmax(1),
    }


def check(logits, temperature=1.0):
    got = uf.score_logits(logits, temperature=temperature)
    for name, expected in reference(logits, temperature).items():
        assert_exact(got[name], expected)
    return got


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rows_that_are_split_over_programs(backend, dtype):
    z = np.random.default_rng(0).normal(size=(5, 20_001)) * 3
    z[0, [9000, 20_000]], z[1, :17_000], z[2, [8500, 19_000]], z[3] = 20, -np.inf, np.nan, -np.inf
    z, temperature = backend.tensor(z, dtype), {"energy": 2.0, "entropy": 0.5}
    expected = uf.score_logits(z.cpu().double(), temperature=temperature, backend="torch")
    for name, values in uf.score_logits(z, temperature=temperature).items():
        assert_exact(values, expected[name])


def test_temperature(backend):
    z = backend.tensor([[3, -3], [2, 2]])
    assert_exact(uf.energy(z), [-3.002476, -2.693147])
    assert_exact(uf.energy(z, temperature=10), [-7.374880, -8.931472])


def test_padding_lanes_do_not_count(backend):
    got = check(backend.tensor([[-5, -6, -7]]))
    assert_exact(got["max_logit"], [-5])
    assert_exact(got["max_softmax"], [0.665241])


def test_float64_tells_saturated_rows_apart(backend):
    got = uf.max_softmax(backend.tensor([[20, 0], [30, 0]]), dtype=torch.float64)
    np.testing.assert_allclose(1 - as_double(got), [math.exp(-20), math.exp(-30)], rtol=1e-2)


def test_float64_keeps_the_signal_at_a_high_temperature(backend):
    z = backend.tensor(np.random.default_rng(0).normal(size=(300, 20)))
    got = uf.energy(z, temperature=1000, dtype=torch.float64)
    np.testing.assert_allclose(as_double(got), reference(z, 1000)["energy"], rtol=1e-13)


@pytest.mark.parametrize("width", [3, 9001])
def test_masked_logits(backend, width):
    z = backend.tensor(np.full((3, width), -INF))
    z[0, 0] = z[1, -1] = 3
    got = uf.score_logits(z)
    assert_exact(got["energy"], [-3, -3, INF])
    assert_exact(got["max_softmax"], [1, 1, NAN])
    assert_exact(got["entropy"], [0, 0, NAN])
    assert got["argmax"].tolist() == [0, width - 1, 0]


@pytest.mark.parametrize("names", [None, ["max_logit"], ["argmax"], ["energy"]])
@pytest.mark.parametrize(("width", "place"), [(3, 0), (3, 2), (100, 41), (5000, 4999)])
def test_nan_spoils_its_own_row_alone(backend, names, width, place):
    z = backend.tensor(np.random.default_rng(0).normal(size=(3, width)))
    expected = reference(z)
    z[1, place] = NAN
    for name, got in uf.score_logits(z, names or list(expected)).items():
        expected[name][1] = place if name == "argmax" else NAN
        assert_exact(got, expected[name])


def test_an_infinite_logit_scores_as_in_torch(backend):
    got = uf.score_logits(backend.tensor([[1, INF, 2]]))
    assert_exact(torch.cat([value.double() for value in got.values()]), [NAN, -INF, NAN, INF, 1])


def test_argmax_takes_the_first_of_equals(backend):
    z = backend.tensor(np.zeros((2, 9000)))
    z[1, [77, 78, 8000]] = 1
    assert uf.score_logits(z, ["argmax"])["argmax"].tolist() == [0, 77]


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_against_float64(backend, seed):
    rng = np.random.default_rng(seed)
    rows, classes = int(rng.integers(1, 70)), int(np.exp(rng.uniform(0, 8)))
    values = rng.normal(size=(rows, classes)) * rng.choice([0.1, 3, 40]) + rng.choice([0, -500])
    got = check(backend.tensor(values, FLOATS[seed % 4]), float(rng.choice([0.05, 1, 1, 3, 1000])))
    assert got["energy"].dtype == (torch.float64 if seed % 4 == 3 else torch.float32)
    assert got["argmax"].dtype == torch.int64
    assert ((got["max_softmax"] > 0) & (got["max_softmax"] <= 1)).all()


@pytest.mark.parametrize("classes", [1, 250_000])
def test_the_ends_of_the_class_range(backend, classes):
    values = np.random.default_rng(0).normal(size=(2, classes))
    values[1], values[1, 0] = -17, 0  # each small term is below the rounding of the large one
    check(backend.tensor(values))


def test_energy_near_zero_at_a_high_temperature(backend):
    cancelling = np.random.default_rng(0).normal(size=(20, 100)) - 1000 * math.log(100)
    check(backend.tensor(cancelling), 1000)
    check(backend.tensor([[0, -10_000]]), 1000)


@pytest.mark.parametrize("classes", [10, 100, 3000, 20_000])
def test_tritons_energy_at_a_high_temperature_is_as_if_rounded_once(triton_device, classes):
    z = torch.tensor(np.random.default_rng(0).normal(size=(8, classes)) * 5)
    z = z.to(triton_device, torch.float32)
    z[0, 1:4] = -INF
    error = as_double(uf.energy(z, temperature=1000)) - reference(z, 1000)["energy"]
    assert np.abs(error[1:]).max() <= 0.55 * np.spacing(np.float32(1000 * math.log(classes)))
    check(z, 1000)


@pytest.mark.parametrize("classes", [100, 20_000])
@pytest.mark.parametrize("temperature", [5, 1000])
def test_an_energy_of_zero_at_any_spread(backend, classes, temperature):
    spreads = temperature * np.array([1e-3, 0.03, 0.3, 1, 30])[:, None]
    z = np.random.default_rng(0).normal(size=(5, classes)) * spreads
    check(backend.tensor(z + reference(z, temperature)["energy"][:, None]), temperature)


@pytest.mark.parametrize("temperature", [1e-45, 1e35])
def test_temperatures_beyond_float32(backend, temperature):
    check(backend.tensor([[0, -1e-44, -1e35]]), temperature)


def test_a_temperature_for_each_score(backend):
    z = backend.tensor(np.random.default_rng(0).normal(size=(9, 37)) * 3)
    for temperatures in ({"energy": 2.0, "entropy": 0.5}, {"max_softmax": 3.0, "entropy": 3.0}):
        for name, got in uf.score_logits(z, temperature=temperatures).items():
            assert_exact(got, reference(z, temperatures.get(name, 1.0))[name])


@pytest.mark.parametrize("dtype", FLOATS)
def test_strides(backend, dtype):
    z = backend.tensor(np.random.default_rng(0).normal(size=(19, 21)), dtype)
    for view in [*layouts(z), z[:1].expand(5, -1), z[:, :1].expand(-1, 7)]:
        check(view)


def test_every_float16_value_is_read_rightly(backend):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    z = values[::1, None].to(backend.device)
    got = uf.score_logits(z, ["max_logit"])["max_logit"]
    torch.testing.assert_close(got, z[:, 0].float(), rtol=0, atol=0, equal_nan=True)


def test_numpy_in_gives_numpy_out_and_is_not_changed():
    z = np.random.default_rng(0).normal(size=(19, 21)).astype(np.float32)
    for view in numpy_layouts(z):
        for name, got in uf.score_logits(view).items():
            assert type(got) is np.ndarray
            assert_exact(got, reference(z)[name])
        np.testing.assert_array_equal(view, z)


def test_no_rows(backend):
    assert uf.energy(backend.tensor(np.zeros((0, 5)))).shape == (0,)


def test_the_same_bits_on_any_number_of_threads(set_threads):
    z = torch.randn(3001, 101, generator=torch.Generator().manual_seed(0))
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(torch.stack([v.double() for v in uf.score_logits(z).values()]))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("name", ["max_softmax", "energy", "entropy", "max_logit"])
def test_gradients(backend, name):
    z = backend.tensor(np.random.default_rng(0).normal(size=(2, 4)), torch.float64).requires_grad_()

    def score(logits):
        return uf.score_logits(logits, [name, "argmax"], temperature=2.0)[name]

    assert torch.autograd.gradcheck(score, z)
    assert torch.autograd.gradgradcheck(score, z, fast_mode=True)


def test_masked_logits_get_no_gradient(backend):
    z = backend.tensor([[1, -INF, 2]]).requires_grad_()
    sum(uf.score_logits(z, ["max_softmax", "energy", "entropy"]).values()).backward()
    assert z.grad.isfinite().all() and z.grad[0, 1] == 0


@pytest.mark.slow
def test_offsets_past_two_to_the_31(backend):
    if backend.emulated:
        pytest.skip("too large for the executor")
    z = torch.zeros(2**21 + 1, 1024, dtype=torch.float16, device=backend.device)
    z[-1, 5] = 20
    got = uf.energy(z)
    assert_exact(got[-1:], [-20])
    assert_exact(got[:-1], np.full(2**21, -6.931472))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda z: uf.energy(z[0]), ValueError, r"logits has shape \(3,\)"),
        (lambda z: uf.energy(z[:, :0]), ValueError, "classes >= 1"),
        (lambda z: uf.energy(z.long()), TypeError, "logits has dtype torch.int64"),
        (lambda z: uf.energy("logits"), TypeError, "logits is a str"),
        (lambda z: uf.energy(z.to_sparse()), TypeError, "dense"),
        (lambda z: uf.energy([[1.0], [1.0, 2.0]]), ValueError, "rectangular"),
        (lambda z: uf.energy(z, temperature=0), ValueError, "temperature is 0"),
        (lambda z: uf.energy(z, temperature=NAN), ValueError, "temperature is nan"),
        (lambda z: uf.energy(z, temperature="1"), TypeError, "temperature is '1'"),
        (lambda z: uf.energy(z, dtype=torch.half), ValueError, "dtype is torch.float16"),
        (lambda z: uf.score_logits(z, ["msp"]), ValueError, "msp.*max_softmax"),
        (lambda z: uf.score_logits(z, "energy"), TypeError, "expected a list"),
        (lambda z: uf.score_logits(z, temperature={"argmax": 2}), ValueError, "key 'argmax'"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3))
