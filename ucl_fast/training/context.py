"""The surroundings of training: its device, its clock, and the global state that it must keep."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ucl_fast.ops.devices import no_autocast, synchronise
from ucl_fast.training.allocator import warm_heap


def check_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"device is {device!r}, which torch cannot use: {reason}") from None
    if chosen.type == "meta":
        raise ValueError(f"device is {device!r}, which holds no values; expected one that does")
    return chosen


@contextlib.contextmanager
def training_context(seed: int, device: torch.device) -> Iterator[None]:
    """Turns gradients on, and seeds torch's global generators until the way out.

    Our own code has generators of its own; a user's backbone or augmentation may use these.
    """
    generators = global_generators(device)
    before = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        # A caller's autocast would go on using its cached casts of the first step's weights.
        with (
            torch.inference_mode(False), torch.enable_grad(), warm_heap(), no_autocast(device),
            _repeatable_cudnn(),
        ):  # fmt: skip
            yield
    finally:
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)


def global_generators(device: torch.device) -> list[Any]:
    """The CPU's, and the device's if it has one."""
    module = torch.get_device_module(device)
    if not hasattr(module, "get_rng_state"):
        return [torch.default_generator]
    own: SimpleNamespace = SimpleNamespace(
        get_state=lambda: module.get_rng_state(device),
        set_state=lambda state: module.set_rng_state(state, device),
        manual_seed=lambda seed: own.set_state(
            torch.Generator(device).manual_seed(seed).get_state()
        ),
    )
    return [torch.default_generator, own]


@contextlib.contextmanager
def _repeatable_cudnn() -> Iterator[None]:
    """Some of cuDNN's backward passes add with float atomics, and its timed search varies."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


class Clock:
    """Adds up the seconds spent in each named stage."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)

    @property
    def seconds(self) -> dict[str, float]:
        return dict(self._seconds)

    @contextlib.contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        synchronise(self._device)
        self._seconds[stage] += time.perf_counter() - start
