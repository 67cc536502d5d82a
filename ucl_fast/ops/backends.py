"""Chooses which implementation of an operation runs: Triton, C++ or plain torch."""

import contextlib
import functools
import importlib
import os
import shutil
import warnings
from typing import Any, Literal, TypeAlias

import torch

Backend: TypeAlias = Literal["auto", "triton", "native", "torch"]
BACKENDS = ("auto", "triton", "native", "torch")

try:
    import ucl_fast._native as native

    native_problem = ""
except ImportError as error:
    native_problem = f"the C++ extension did not load ({error}); install the package with pip"

__all__ = ["BACKENDS", "Backend", "choose_backend", "native", "native_problem"]


def choose_backend(backend: str | None, device: torch.device, *, has_triton: bool = True) -> str:
    """Returns the backend that runs on `device`: "triton", "native" or "torch".

    None stands for `UCL_FAST_BACKEND`, or "auto" if that is not set. "auto" takes Triton on CUDA,
    C++ on the CPU and torch elsewhere, and warns once if it must fall back to torch. Any other
    backend that cannot run raises ValueError.

    An operation with no Triton kernel passes `has_triton=False`. It copies its input to the CPU for
    the C++ kernel, so that one runs for any device.
    """
    source = "backend"
    if backend is None:
        source, backend = "UCL_FAST_BACKEND", os.environ.get("UCL_FAST_BACKEND") or "auto"
    if backend not in BACKENDS:
        raise ValueError(f"{source} is {backend!r}; expected one of {', '.join(BACKENDS)}")
    return _resolve(backend, device, has_triton)


@functools.cache  # The cache also makes a fallback warn only once.
def _resolve(backend: str, device: torch.device, has_triton: bool) -> str:
    chosen = backend
    if backend == "auto":
        chosen = {"cpu": "native", "cuda": "triton"}.get(device.type, "torch")
    if chosen == "torch":
        return chosen
    if not has_triton:
        chosen, problem = "native", native_problem
    elif chosen == "triton":
        problem = _triton_problem(device)
    elif device.type != "cpu":
        problem = f"it runs on the CPU, and the input is on {device}"
    else:
        problem = native_problem
    if not problem:
        return chosen
    if backend != "auto":
        raise ValueError(f"backend {backend!r} cannot run: {problem}")
    warnings.warn(f"ucl_fast falls back to plain torch: {problem}", RuntimeWarning, stacklevel=4)
    return "torch"


def _triton_problem(device: torch.device) -> str:
    """Returns why Triton cannot run on `device`, or "" if it can."""
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton did not load ({error})"
    if device.type != "cuda":
        with contextlib.suppress(RuntimeError):  # raised if there is no GPU, and so no driver
            if triton.runtime.driver.active.get_active_torch_device() == device:
                return ""  # The tests install a driver that emulates a GPU on the CPU.
        return f"Triton needs a CUDA tensor, and the input is on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (7, 5):
        return "the Triton kernels need an NVIDIA GPU of compute capability 7.5 or later"
    return _compiler_problem(triton)


def _compiler_problem(triton: Any) -> str:
    """Returns why Triton cannot compile its launchers, which are C, or "" if it can."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if triton.knobs.build.impl is None and not any(map(shutil.which, names)):
        return f"Triton needs a C compiler, and there is no {' or '.join(names)} on the PATH"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # A missing Python.h and a missing libcuda.so differ in type.
        return f"Triton could not build its launcher ({error})"
    return ""
