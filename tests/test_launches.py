"""What the Triton launchers ask of the card, on tensors that hold no data."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

pytest.importorskip("triton")

from helpers import all_distances

import ucl_fast as uf
from ucl_fast.kernels import assign, codes, kmeans, launch, neighbours, scores, seeding
from ucl_fast.ops.bank_parts import Lists

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="counts in the interpreter")


class Calls(TorchFunctionMode):
    """Lists torch calls, and answers "not done" to each read by the host."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ != "__get__":  # that reads a tensor's device or shape
            self.events.append(func.__name__)
        return False if func.__name__ == "__bool__" else func(*args, **(kwargs or {}))


@pytest.fixture
def events(monkeypatch):
    """Each launch, as the kernel's name and its number of programs."""
    seen = []
    monkeypatch.setattr(launch, "launch", lambda k, n, *_, **__: seen.append((k.__name__, n)))
    return seen


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, device="meta", dtype=dtype)


def lloyd(batch, n, d, n_runs, k, iterations):
    rest = meta(batch), False, meta(batch, d + 1), meta(batch, d, dtype=torch.float64)
    kmeans.lloyd(meta(batch, n, d), None, meta(batch, n_runs, k, d), iterations, *rest)


def counts(events, work):
    """Launches, all calls, and reads by the host."""
    events.clear()
    with Calls(events):
        work()
    return np.array([sum(type(e) is tuple for e in events), len(events), events.count("__bool__")])


def test_four_launches_an_iteration_and_few_reads_by_the_host(events):
    def fit(iterations):
        return counts(events, lambda: lloyd(1, 5000, 64, 10, 10, iterations))

    assert (fit(13) - fit(3)).tolist() == [40, 40, 0]
    assert fit(100)[2] == 100 // kmeans.ITERATIONS_PER_LOOK


def test_the_centre_update_spreads_over_the_gpu(events):
    lloyd(1, 5000, 384, 1, 1000, 1)
    assert dict(events)["lloyd_means_kernel"] == 63


def test_seeding_is_two_launches_a_centre(events):
    def seed(k):
        arguments = meta(1, 5000, 64), None, meta(10, k, 4, dtype=torch.float64), meta(1, 65)
        return counts(events, lambda: seeding.kmeans_plusplus(*arguments))

    assert (seed(30) - seed(10)).tolist() == [40, 40, 0] and seed(10)[2] == 0


def test_wide_rows_are_split(events):
    scores.scores(meta(8, 128_000), [1.0] * 3, False, [meta(8), *[None] * 4])
    assert events == [("scores_kernel", 128), ("merge_scores_kernel", 8)]


@pytest.mark.parametrize(("n", "programs"), [(1, 1563), (10_000, 79 * 1563)])
def test_a_search_is_three_launches_that_share_out_the_bank(events, n, programs):
    part = neighbours.TritonPart(meta(200_000, 384), meta(200_000, dtype=torch.int64), False)
    events.clear()
    part.search(meta(n, 384), meta(n, dtype=torch.int64), False, *Lists.empty(meta(n, 384), 10))
    assert events[1:] == [("bounds_kernel", programs), ("settle_kernel", n)]


def test_a_batch_goes_on_the_long_grid_axis(events):
    batch = 65_536
    lloyd(batch, 2, 1, 1, 1, 1)
    assign.assign(meta(batch, 2, 1), meta(batch, 1, 1), meta(batch, 2), meta(batch, 2))
    assert {programs for _, programs in events} == {batch}


def test_a_grid_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="at most 2147483647"):
        launch.launch(None, 2**31, meta(1))


def measured_pairs(monkeypatch, module, place):
    """Counts the pairs that the module's kernels measure from differences."""
    pairs, real = [], module.measure

    def measure(*arguments):
        pairs.append(int(arguments[place].handle.data.sum()))
        return real(*arguments)

    monkeypatch.setattr(module, "measure", measure)
    return pairs


@interpreted
@pytest.mark.parametrize(
    ("offset", "dtype"),
    [*((offset, torch.float32) for offset in (0, 30, 100)), (1e6, torch.float64), (30, torch.half)],
)
def test_few_rows_need_a_second_distance_at_any_offset(monkeypatch, offset, dtype):
    pairs, rng = measured_pairs(monkeypatch, assign, 1), np.random.default_rng(0)
    x, c = (torch.tensor(rng.normal(size=(n, 128)) + offset).to(dtype) for n in (512, 256))
    assert uf.assign(x, c, backend="triton")[0].tolist() == all_distances(x, c).argmin(1).tolist()
    assert len(x) <= sum(pairs) < 1.04 * len(x)


@interpreted
def test_a_search_measures_little_more_than_k_rows(monkeypatch):
    pairs, rng = measured_pairs(monkeypatch, neighbours, 4), np.random.default_rng(0)
    x, bank = (torch.tensor(rng.normal(size=(n, 32)) + 100) for n in (4, 2000))
    uf.neighbours(x, 10, bank, backend="triton")
    assert 40 <= sum(pairs) < 80


@interpreted
@pytest.mark.parametrize("raw", [False, True])
def test_the_codes_bound_distances_from_below_and_closely(raw):
    rng = np.random.default_rng(0)
    x, c = (torch.tensor(rng.normal(size=(1, 40, 48)) + 9).half() for _ in range(2))
    frames = codes.frames_of(c, torch.float32)
    (x_codes, x_own, _), (c_codes, c_own, _) = (
        codes.encoded(x, frames),
        codes.encoded(c, frames, raw=raw),
    )
    gain = frames[0, 48]
    products = (gain * x.float() if raw else x_codes.float())[0] @ c_codes[0].float().T
    shares = (x_own.T + c_own - 2 * products) / gain**2 / torch.tensor(all_distances(x[0], c[0]))
    assert 0.99 < shares.min() <= shares.max() < 1
