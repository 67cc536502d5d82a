import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import ptx
import pytest
import torch

HAS_CUDA = torch.cuda.is_available()
os.environ.pop("UCL_FAST_BACKEND", None)

from ucl_fast.ops.backends import native  # noqa: E402


def pytest_addoption(parser):
    add = parser.getgroup("the PTX executor").addoption
    add("--ptx-card", type=int, choices=ptx.CARDS, default=80, help="80 for sm_80, and so on")
    add("--ptx-order", choices=["forward", "reverse", "shuffled"], default="shuffled")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Lets `-k triton` choose every test that runs a Triton kernel."""
    for item in items:
        if {"executor", "triton_device"} & {*item.fixturenames}:
            item.extra_keyword_matches.add("triton")


@pytest.fixture(scope="session")
def installed_executor(pytestconfig):
    if reason := "Triton runs on the GPU here" if HAS_CUDA else ptx.problem():
        pytest.skip(reason)
    order = pytestconfig.getoption("--ptx-order")
    return ptx.install(pytestconfig.getoption("--ptx-card"), ptx.Settings(order, order))


@pytest.fixture
def executor(installed_executor, monkeypatch):
    """Makes Triton the default backend, with its compiled kernels running on the CPU."""
    monkeypatch.setenv("UCL_FAST_BACKEND", "triton")
    with installed_executor.with_poisoned_memory():
        yield installed_executor


@pytest.fixture
def triton_device(request, monkeypatch):
    """Makes Triton the default backend, on the GPU or else on the executor."""
    if not HAS_CUDA:
        request.getfixturevalue("executor")
        return "cpu"
    pytest.importorskip("triton")
    monkeypatch.setenv("UCL_FAST_BACKEND", "triton")
    return "cuda"


@dataclass
class Backend:
    name: str
    device: str

    @property
    def emulated(self):
        """Whether it runs on the executor, which takes smaller inputs."""
        return self.name == "triton" and not HAS_CUDA

    def tensor(self, data, dtype=torch.float32):
        return torch.as_tensor(data, dtype=dtype).to(self.device)

    def column(self, numbers, dtype=torch.float32):
        return self.tensor(numbers, dtype)[:, None]


@pytest.fixture(params=[*native.supported_isas(), "triton", "torch", *["torch-cuda"] * HAS_CUDA])
def backend(request, monkeypatch):
    """Makes each backend the default in turn, and the C++ one with each instruction set."""
    name, _, device = request.param.partition("-")
    if name == "triton":
        device = request.getfixturevalue("triton_device")
    elif name != "torch":
        native.set_isa(name)
        name = "native"
    monkeypatch.setenv("UCL_FAST_BACKEND", name)
    yield Backend(name, device or "cpu")
    native.set_isa(native.supported_isas()[0])


@pytest.fixture
def own_names():
    """Forgets the methods and detectors that a test registers."""
    from ucl_fast.detectors.core.registry import NAMED_DETECTORS
    from ucl_fast.training.methods import METHODS

    before = [(names, dict(names)) for names in (METHODS, NAMED_DETECTORS)]
    yield
    for names, entries in before:
        names.clear()
        names.update(entries)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def python(tmp_path):
    """Runs code in a new interpreter, as a user would, and returns what it printed."""

    def run(code, *, prefix=()):
        command = [*prefix, sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture(scope="session")
def shapes():
    """Six classes of 8 x 8 colour images, each a fixed pattern under noise, in shuffled order."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(40, 216, (6, 2, 2, 3)).repeat(4, 1).repeat(4, 2)
    data = {}
    for split, count in (("train", 24), ("test", 10)):
        labels = rng.permutation(np.arange(6).repeat(count))
        noise = rng.integers(-25, 26, (len(labels), 8, 8, 3))
        data[f"x_{split}"], data[f"y_{split}"] = (patterns[labels] + noise).astype(np.uint8), labels
    return data
