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

from ucl_fast.diagnostics.cases import Case, cases
from ucl_fast.ops import backends
from ucl_fast.ops.devices import synchronise

_SECONDS = 0.15  # of timed calls, for each side


class Outcome(NamedTuple):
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


def devices() -> list[torch.device]:
    """The CPU and every accelerator."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if kind else 0
    return [torch.device("cpu"), *(torch.device(kind.type, i) for i in range(count) if kind)]


def machine() -> list[str]:
    """What a bug report needs to say."""
    packages = ("ucl-fast", "torch", "triton", "numpy")
    found = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    native = backends.native_problem or backends.native.active_isa()
    return [
        ", ".join(f"{name} {found.get(name, 'not installed')}" for name in packages),
        f"Python {platform.python_version()}, {platform.platform()}",
        f"cpu: {native}, {torch.get_num_threads()} threads",
        *(
            f"{device}: {torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"
            for device in devices()
            if device.type == "cuda"
        ),
    ]


def check(device: torch.device) -> Iterator[Outcome]:
    """A kernel that raises is reported, and the others go on."""
    backend = backends.choose_backend(None, device)
    for case in cases(device):
        if case.on_gpu or device.type == "cpu":
            outcome = Outcome(case.name, str(device), backend, case.limit)
            try:
                yield outcome._replace(**_measure(case, device))
            except Exception as error:
                yield outcome._replace(failure=f"{type(error).__name__}: {error}")


def _measure(case: Case, device: torch.device) -> dict[str, Any]:
    given, wide = [x.to(device) for x in case.inputs], _widened(case.inputs)
    errors = case.errors(_widened(case.ours(*given)), case.plain(*wide), *wide)
    return {
        "error": float(errors.max()),
        "seconds": _time(lambda: case.ours(*given), device),
        "plain_seconds": _time(lambda: case.plain(*given), device),
    }


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return tuple(map(_widened, value))
    return value.cpu().double() if value.is_floating_point() else value.cpu()


def _time(call: Callable[[], object], device: torch.device) -> float:
    """The median, without the first call."""
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < _SECONDS:
        start = time.perf_counter()
        call()
        synchronise(device)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
