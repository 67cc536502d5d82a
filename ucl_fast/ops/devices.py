"""What differs between torch's devices. Some, such as Apple's GPUs, have no float64."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_HAS_FLOAT64 = {"cpu": True, "cuda": True}


def has_float64(device: torch.device) -> bool:
    if device.type not in _HAS_FLOAT64:
        try:
            torch.zeros(1, dtype=torch.float64, device=device)
            _HAS_FLOAT64[device.type] = True
        except (TypeError, RuntimeError):
            _HAS_FLOAT64[device.type] = False
    return _HAS_FLOAT64[device.type]


def widest_float(tensor: Tensor) -> torch.dtype:
    """What the reference implementations compute in."""
    return torch.float64 if has_float64(tensor.device) else torch.float32


def float64_device(device: torch.device) -> torch.device:
    """Where work that needs float64 is done: on the device, or else on the CPU."""
    return device if has_float64(device) else torch.device("cpu")


def in_float64(tensor: Tensor) -> Tensor:
    return tensor.to(float64_device(tensor.device)).double()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, in float32 if it is float64 and the device has none."""
    narrow = tensor.dtype == torch.float64 and not has_float64(device)
    return (tensor.float() if narrow else tensor).to(device)


def kept_on(tensor: Tensor, device: torch.device) -> Tensor:
    """For what was fitted: on `device`, or on the CPU if it would lose digits there."""
    return tensor.to(float64_device(device) if tensor.dtype == torch.float64 else device)


@contextlib.contextmanager
def no_autocast(device: torch.device) -> Iterator[None]:
    """Turns the caller's autocast off, on the device and on the CPU."""
    with _off("cpu"), _off(device.type):
        yield


def _off(kind: str) -> Any:
    # torch.compile cannot trace the question in torch 2.11.
    has_it = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    is_on = has_it and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else contextlib.nullcontext()


def synchronise(device: torch.device) -> None:
    """Waits for the device's work, if it has a queue."""
    if wait := getattr(torch.get_device_module(device), "synchronize", None):
        wait(device) if device.type == "cuda" else wait()
