"""What the Triton launchers ask of the card, on tensors that hold no data."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

pytest.importorskip("triton")

from ucl_fast.kernels import launch
from ucl_fast.kernels.assign import assign
from ucl_fast.kernels.kmeans import ITERATIONS_PER_LOOK, lloyd


class Calls(TorchFunctionMode):
    """Lists torch calls, and answers "not done" to each read by the host."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.events.append(func.__name__)
        return False if func.__name__ == "__bool__" else func(*args, **(kwargs or {}))


class Recorder:
    def __init__(self, name, events):
        self.name, self.events = name, events

    def __getitem__(self, grid):
        return lambda *args, **constants: self.events.append((self.name, grid))


@pytest.fixture
def events(monkeypatch):
    seen = []
    for module, name in [
        ("kmeans", "lloyd_assign_kernel"),
        ("kmeans", "lloyd_update_kernel"),
        ("nearest", "norms_kernel"),
        ("assign", "assign_kernel"),
    ]:
        monkeypatch.setattr(f"ucl_fast.kernels.{module}.{name}", Recorder(name, seen))
    return seen


def meta(*shape):
    return torch.empty(shape, device="meta")


def test_two_launches_an_iteration_and_few_reads_by_the_host(events):
    def fit(iterations):
        events.clear()
        arguments = meta(1, 5000, 64), None, meta(1, 10, 10, 64), iterations, meta(1), False
        with Calls(events):
            lloyd(*arguments)
        work = [event for event in events if event != "__get__"]  # that reads a tensor's device
        return sum(isinstance(e, tuple) for e in work), len(work), work.count("__bool__")

    (launches, calls, reads), (more_launches, more_calls, _) = fit(3), fit(13)
    assert more_launches - launches == more_calls - calls == 2 * 10 and reads == 0
    assert fit(100)[2] == 100 // ITERATIONS_PER_LOOK


def test_a_batch_goes_on_the_long_grid_axis(events):
    batch = 65_536
    lloyd(meta(batch, 2, 1), None, meta(batch, 1, 1, 1), 1, meta(batch), False)
    assign(meta(batch, 2, 1), meta(batch, 1, 1), meta(batch, 2), meta(batch, 2))
    assert {grid for name, grid in events if name != "norms_kernel"} == {(batch,)}


def test_a_grid_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="at most 2147483647"):
        launch.launch(None, 2**31, meta(1))
