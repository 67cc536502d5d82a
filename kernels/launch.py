"""Launches kernels on the right GPU, and describes their inputs' memory layout."""

import contextlib
import functools
import math
from typing import Any

import torch
import triton

MAX_GRID = 2**31 - 1  # the first axis; the other two stop at 65,535, so we never use them
# Left to itself, ptxas spills a register or two to stay under a round number of them.
OPTIONS = {"maxnreg": 255}


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> Any:
    """Runs `kernel` on the GPU of its first argument, which need not be the current GPU."""
    if programs > MAX_GRID:
        raise ValueError(f"the input needs {programs} programs; a launch has at most {MAX_GRID}")
    if not programs:
        return None
    with on_device(args[0].device):
        return kernel[(programs,)](*args, **(OPTIONS | constants))


def on_device(device: torch.device) -> Any:
    """Returns a context in which `device` is the current GPU."""
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(device)


class Repeated:
    """Repeats one launch in a loop, inside `on_device(device)`.

    Later calls go straight to the compiled kernel, which skips Triton's inspection of every
    argument. A call's own arguments follow `args`, and must be ones that the kernel does not
    specialise on.
    """

    def __init__(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        self._kernel, self._programs = kernel, programs
        self._args, self._constants = args, constants
        self._again: Any = None
        self._values: list[Any] = []

    def __call__(self, *last: int) -> None:
        if self._again:
            self._again(*self._args, *last, *self._values)
            return
        compiled = launch(self._kernel, self._programs, *self._args, *last, **self._constants)
        if compiled is not None:  # an empty launch compiles nothing
            names = self._kernel.arg_names[len(self._args) + len(last) :]
            self._values = [self._constants[name] for name in names]
            self._again = compiled[self._programs, 1, 1]


def capability(device: torch.device) -> int:
    """Returns the GPU's compute capability: 80 for sm_80, and so on."""
    if device.type != "cuda":  # the tests' emulated GPU names its own target
        return int(triton.runtime.driver.active.get_current_target().arch)
    major, minor = _capability(device)
    return 10 * major + minor


_capability = functools.cache(torch.cuda.get_device_capability)


def alignment(item_size: int, *sizes: int) -> int:
    """Returns the most values that one load can bring: a power of two that divides all sizes.

    Kernels take sizes in units of this constant. That proves to the compiler that wide loads are
    aligned, where specialising on the sizes themselves would compile again as they change. A
    stride of 1 needs a constant too (DENSE): Triton does not specialise an annotated argument.
    """
    return math.gcd(16 // item_size, *sizes)


# The sizes that `layout` gives, in their order.
LAYOUT = ["feature_units", "batch_units", "row_units", "stride"]


def layout(rows: torch.Tensor) -> tuple[tuple[int, int, int, int], dict[str, Any]]:
    """Returns the LAYOUT of `rows` (batch, n, d), all but the last in units, and its constants."""
    batch_stride, row_stride, stride = rows.stride()
    batch_stride *= rows.shape[0] > 1
    unit = alignment(rows.itemsize, rows.shape[2], batch_stride, row_stride)
    sizes = rows.shape[2] // unit, batch_stride // unit, row_stride // unit, stride
    return sizes, {"UNIT": unit, "DENSE": stride == 1}


def power_of_two(size: int, low: int, high: int) -> int:
    """Returns the smallest power of two that is at least `size`, clamped to [low, high]."""
    return max(low, min(high, 1 << (size - 1).bit_length()))
