"""Runs every kernel on this machine against float64, and times it beside plain torch."""

import importlib.metadata
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ucl_fast.diagnostics.cases import Case, make_cases
from ucl_fast.ops import backends
from ucl_fast.ops.devices import synchronise

_SECONDS = 0.15  # The kernel and plain torch are each timed for at least this long.


class Outcome(NamedTuple):
    """Holds one kernel's result on one device: its error against the limit, and its times.

    If the kernel raised, `failure` is the exception's text, and the error and times are NaN.
    """

    kernel: str
    device: str
    backend: str
    limit: float
    error: float = math.nan
    seconds: float = math.nan
    plain_seconds: float = math.nan
    failure: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def list_devices() -> list[torch.device]:
    """Returns the CPU and every accelerator."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if kind else 0
    return [torch.device("cpu"), *(torch.device(kind.type, i) for i in range(count) if kind)]


def describe_machine() -> list[str]:
    """Returns lines on the packages and the hardware, for a bug report."""
    packages = ("ucl-fast", "torch", "triton", "numpy")
    versions = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    native = backends.native_problem or backends.native.active_isa()
    return [
        ", ".join(f"{name} {versions.get(name, 'not installed')}" for name in packages),
        f"Python {platform.python_version()}, {platform.platform()}",
        f"cpu: {native}, {torch.get_num_threads()} threads",
        *(
            f"{device}: {torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
            for device in list_devices()
            if device.type == "cuda"
        ),
    ]


def check_kernels(device: torch.device) -> Iterator[Outcome]:
    """Yields the outcome of each kernel on `device`. One that raises does not stop the others."""
    backend = backends.choose_backend(None, device)
    for case in make_cases(device):
        if case.on_gpu or device.type == "cpu":
            outcome = Outcome(
                kernel=case.name, device=str(device), backend=backend, limit=case.limit
            )
            try:
                yield outcome._replace(**_measure(case, device))
            except Exception as error:
                yield outcome._replace(failure=f"{type(error).__name__}: {error}")


def _measure(case: Case, device: torch.device) -> dict[str, Any]:
    """Returns the case's largest error and both its times, as fields of an `Outcome`."""
    inputs = [x.to(device) for x in case.inputs]
    exact_inputs = _to_cpu_float64(case.inputs)
    errors = case.errors(
        _to_cpu_float64(case.ours(*inputs)), case.plain(*exact_inputs), *exact_inputs
    )
    return {
        "error": float(errors.max()),
        "seconds": _time_call(lambda: case.ours(*inputs), device),
        "plain_seconds": _time_call(lambda: case.plain(*inputs), device),
    }


def _to_cpu_float64(value: Any) -> Any:
    """Returns a tensor, or a tuple of them, on the CPU and with floats in float64."""
    if not isinstance(value, Tensor):
        return tuple(map(_to_cpu_float64, value))
    return value.cpu().double() if value.is_floating_point() else value.cpu()


def _time_call(call: Callable[[], object], device: torch.device) -> float:
    """Returns the median seconds of a call, leaving out the first, which may compile."""
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < _SECONDS:
        start = time.perf_counter()
        call()
        synchronise(device)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
