"""Hides the differences between torch's devices. Some, such as Apple's GPUs, have no float64."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_HAS_FLOAT64 = {"cpu": True, "cuda": True}


def has_float64(device: torch.device) -> bool:
    """Returns whether the device can hold float64. An unknown kind of device is tried once."""
    if device.type not in _HAS_FLOAT64:
        try:
            torch.zeros(1, dtype=torch.float64, device=device)
            _HAS_FLOAT64[device.type] = True
        except (TypeError, RuntimeError):
            _HAS_FLOAT64[device.type] = False
    return _HAS_FLOAT64[device.type]


def widest_float(tensor: Tensor) -> torch.dtype:
    """Returns float64 if the tensor's device has it, and float32 otherwise."""
    return torch.float64 if has_float64(tensor.device) else torch.float32


def float64_device(device: torch.device) -> torch.device:
    """Returns `device` if it has float64, and the CPU otherwise."""
    return device if has_float64(device) else torch.device("cpu")


def to_float64(tensor: Tensor) -> Tensor:
    """Returns `tensor` in float64, on the CPU if its own device has no float64."""
    return tensor.to(float64_device(tensor.device)).double()


def move_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns `tensor` on `device`, rounded to float32 if it is float64 and the device has none."""
    narrow = tensor.dtype == torch.float64 and not has_float64(device)
    return (tensor.float() if narrow else tensor).to(device)


def move_losslessly(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns `tensor` on `device`, or on the CPU if it is float64 and the device has none.

    Fitted statistics move this way, so that they never lose digits.
    """
    return tensor.to(float64_device(device) if tensor.dtype == torch.float64 else device)


@contextlib.contextmanager
def no_autocast(device: torch.device) -> Iterator[None]:
    """Turns the caller's autocast off, on the device and on the CPU."""
    with _disable_autocast("cpu"), _disable_autocast(device.type):
        yield


def _disable_autocast(kind: str) -> Any:
    """Returns a context that disables autocast for this kind of device, if it is on."""
    # torch.compile cannot trace `is_autocast_available` in torch 2.11.
    has_autocast = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    is_on = has_autocast and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else contextlib.nullcontext()


def synchronise(device: torch.device) -> None:
    """Waits for the device's work, if it has a queue."""
    if wait := getattr(torch.get_device_module(device), "synchronize", None):
        wait(device) if device.type == "cuda" else wait()
