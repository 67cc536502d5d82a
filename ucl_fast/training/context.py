"""The surroundings of training: its device, its clock, and the global state that it must keep."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ucl_fast.ops.devices import no_autocast, synchronise
from ucl_fast.training.allocator import warm_heap

_holding = threading.Lock()
# For each global setting: a token for each thread that has changed it, and the value that it found.
_holders: dict[object, list[tuple[object, Any]]] = {}


def check_device(device: str | torch.device | None) -> torch.device:
    """Returns the device to use, by default CUDA if there is a GPU and else the CPU.

    Raises:
        ValueError: Torch cannot hold values on this device.
    """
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
    with contextlib.ExitStack() as stack:
        for name, generator in zip(("cpu", device), generators, strict=False):
            stack.enter_context(_restored(name, generator.get_state, generator.set_state))
            generator.manual_seed(seed)
        # A caller's autocast would go on using its cached casts of the first step's weights.
        for context in (torch.inference_mode(False), torch.enable_grad(), no_autocast(device)):
            stack.enter_context(context)
        stack.enter_context(warm_heap())
        # Some of cuDNN's backward passes add with float atomics, and its timed search varies.
        stack.enter_context(_restored("cudnn", _cudnn_flags, _set_cudnn_flags))
        _set_cudnn_flags((True, False))
        yield


@contextlib.contextmanager
def _restored(name: object, get: Callable[[], Any], put: Callable[[Any], Any]) -> Iterator[None]:
    """Restores a global setting on the way out.

    Where threads overlap, the last one to leave restores the value that the first one found.
    """
    token = object()
    try:
        with _holding:
            _holders.setdefault(name, []).append((token, get()))
        yield
    finally:
        with _holding:
            held = _holders.get(name, [])
            for place in [place for place, (other, _) in enumerate(held) if other is token]:
                _, value = held.pop(place)
                if place == len(held):
                    put(value)
                else:
                    held[place] = held[place][0], value


def global_generators(device: torch.device) -> list[Any]:
    """Returns torch's global generator for the CPU, and the device's if it has one."""
    module = torch.get_device_module(device)
    if not hasattr(module, "get_rng_state"):
        return [torch.default_generator]
    on_device: SimpleNamespace = SimpleNamespace(
        get_state=lambda: module.get_rng_state(device),
        set_state=lambda state: module.set_rng_state(state, device),
        manual_seed=lambda seed: on_device.set_state(
            torch.Generator(device).manual_seed(seed).get_state()
        ),
    )
    return [torch.default_generator, on_device]


def _cudnn_flags() -> tuple[bool, bool]:
    return torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark


def _set_cudnn_flags(flags: tuple[bool, bool]) -> None:
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = flags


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
