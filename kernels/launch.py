"""What all launchers share."""

import contextlib
import functools
import math
from typing import Any

import torch
import triton

MAX_GRID = 2**31 - 1  # the first axis; the other two stop at 65,535, so we never use them
# Left to itself, ptxas spills a register or two to stay under a round number of them.
OPTIONS = {"maxnreg": 255}


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Runs `kernel` on the card of its first argument, which need not be the current card."""
    if programs > MAX_GRID:
        raise ValueError(f"the input needs {programs} programs; a launch has at most {MAX_GRID}")
    if programs:
        device = args[0].device
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel[(programs,)](*args, **constants, **OPTIONS)


@functools.cache
def capability(device: torch.device) -> int:
    """75 for sm_75, and so on. The interpreter takes the tiles of sm_90."""
    if device.type != "cuda":
        return 90
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def alignment(*sizes: int) -> int:
    """The largest power of two, up to 16, that divides all sizes.

    Kernels take sizes in units of this constant. That proves to the compiler that wide loads are
    aligned, where specialising on the sizes themselves would compile again as they change. A
    stride of 1 needs a constant too (DENSE): Triton does not specialise an annotated argument.
    """
    return math.gcd(16, *sizes)


def power_of_two(size: int, low: int, high: int) -> int:
    """The smallest power of two that holds `size`, within [low, high]."""
    return max(low, min(high, 1 << (size - 1).bit_length()))
