import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ucl_fast as uf
from ucl_fast.ops import backends
from ucl_fast.ops.backends import choose_backend, native

FIT = "print(sorted(uf.kmeans([[0], [1], [10], [11]], 2).centroids[:, 0].tolist()))"


def test_auto_follows_the_device(monkeypatch):
    assert choose_backend(None, torch.device("cpu")) == "native"
    assert choose_backend("auto", torch.device("meta")) == "torch"
    assert choose_backend("triton", torch.device("cuda"), has_triton=False) == "native"
    monkeypatch.setenv("UCL_FAST_BACKEND", "torch")
    assert choose_backend(None, torch.device("cpu")) == "torch"
    assert choose_backend("auto", torch.device("cpu")) == "native"


def test_a_backend_that_cannot_run_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match="'native' cannot run: it runs on the CPU"):
        choose_backend("native", torch.device("cuda"))
    with pytest.raises(ValueError, match="backend is 'cuda'"):
        uf.energy(torch.ones(1, 1), backend="cuda")
    monkeypatch.setenv("UCL_FAST_BACKEND", "fast")
    with pytest.raises(ValueError, match="UCL_FAST_BACKEND is 'fast'"):
        uf.energy(torch.ones(1, 1))


def test_auto_warns_once_when_it_falls_back(monkeypatch, request):
    monkeypatch.setattr(backends, "native_problem", "no extension")
    backends._resolve.cache_clear()
    request.addfinalizer(backends._resolve.cache_clear)
    with pytest.warns(RuntimeWarning, match="no extension") as caught:
        assert [float(uf.energy(torch.ones(1, 1))) for _ in range(3)] == [-1] * 3
    assert len(caught) == 1


@pytest.mark.parametrize("compiler", ["no-such-cc", "false"])
def test_triton_without_a_working_c_compiler_falls_back(python, compiler):
    pytest.importorskip("triton")
    printed = python(f"""
import os, warnings, torch
os.environ.update(CC="{compiler}", TRITON_CACHE_DIR=os.getcwd())
torch.cuda.get_device_capability = lambda device: (9, 0)
from ucl_fast.ops.backends import choose_backend
with warnings.catch_warnings(record=True) as caught:
    print(*(choose_backend("auto", torch.device("cuda")) for _ in range(2)))
print(*(warning.message for warning in caught if "ucl_fast" in str(warning.message)), sep="\\n")
""")
    cause = "needs a C compiler" if compiler == "no-such-cc" else "could not build its launcher"
    assert printed.startswith(f"torch torch\nucl_fast falls back to plain torch: Triton {cause}")
    assert printed.count("falls back") == 1


def test_forcing_an_instruction_set():
    with pytest.raises(ValueError, match=r"'sve'.*portable"):
        native.set_isa("sve")
    assert native.active_isa() == native.supported_isas()[0]


def test_import_without_triton_before_torch(python):
    printed = python(f"""
import sys
sys.modules["triton"] = None
import ucl_fast as uf
{FIT}
print([name for name in ("sklearn", "scipy", "torchvision", "pytorch_ood") if name in sys.modules])
try:
    uf.energy([[1.0]], backend="triton")
except ValueError as error:
    print("Triton did not load" in str(error))
""")
    assert printed.split("\n") == ["[0.5, 10.5]", "[]", "True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_import_after_torch_and_fit_in_a_forked_child(python):
    printed = python(f"""
import os, signal, sys
import numpy, torch
import ucl_fast as uf
{FIT}
torch.set_num_threads(2)
points = numpy.repeat([[0.0], [1.0], [10.0], [11.0]], 5000, axis=0)
uf.kmeans(points, 2, n_init=2)
sys.stdout.flush()
if os.fork() == 0:
    signal.alarm(30)
    print(sorted(uf.kmeans(points, 2, n_init=2).centroids[:, 0].tolist()), flush=True)
    os._exit(0)
print(os.wait()[1], "triton" in sys.modules)
""")
    assert printed.split("\n") == ["[0.5, 10.5]", "[0.5, 10.5]", "0 False"]


def test_calls_from_several_python_threads():
    points = np.random.default_rng(0).normal(size=(3000, 16)).astype(np.float32)

    def work(_):
        return (
            uf.kmeans(points, 7, max_iter=5).inertia,
            uf.energy(points).sum(),
            *uf.herd(points, 3),
        )

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(8))) == {work(0)}


@pytest.mark.skipif(not shutil.which("nm") or os.uname().sysname != "Linux", reason="needs GNU nm")
def test_the_extension_links_no_libtorch():
    needed = subprocess.run(["nm", "-DCu", native.__file__], capture_output=True, text=True).stdout
    assert "PyErr_" in needed and "c10::" not in needed and "at::" not in needed


def test_the_extension_refuses_an_output_that_it_would_have_to_copy():
    points, centroids = np.ones((4, 2), np.float32), np.ones((1, 2), np.float32)
    distances = np.empty(4, np.float32)
    for labels in (np.empty(4, np.int32), np.empty(8, np.int64)[::2]):
        with pytest.raises(TypeError):
            native.assign(points, centroids, labels, distances, 1)
    with pytest.raises(TypeError):
        native.scores(
            points, [1, 1, 1], False, [np.empty(8, np.float32)[::2], *[None] * 3], None, 1
        )
    with pytest.raises(ValueError, match="wrong size"):
        native.assign(points, centroids, np.empty(3, np.int64), distances, 1)
