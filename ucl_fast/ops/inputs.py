"""Checks and converts the arguments of the operations."""

import math
import numbers
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ucl_fast.ops.devices import widest_float

# An Array is a tensor or a NumPy array. Results are of the input's kind, which no union can say.
Array: TypeAlias = Any

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
# A reference implementation holds about this many values of an n x k or n x classes array at once.
BLOCK_ELEMENTS = 1 << 20


class InputWarning(UserWarning):
    """Warns that an input was ambiguous, or that reading it lost information."""


class _Writable:
    """Presents a read-only array as writable, which torch insists on. Inputs are never written."""

    def __init__(self, array: np.ndarray) -> None:
        self.owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def as_tensor(value: Array, name: str) -> Tensor:
    """Returns `value` as a dense tensor, without a copy wherever torch can express its layout.

    Reversed, unaligned and byte-swapped arrays are copied. Errors call the value `name`.
    """
    if isinstance(value, Tensor):
        if value.layout is not torch.strided:
            raise TypeError(f"{name} has layout {value.layout}; expected a dense tensor")
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; fill or drop the masked values first")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind not in "fiub" or array.itemsize > 8:
        description = (
            f"an array of {array.dtype}" if array is value else f"a {type(value).__name__}"
        )
        raise TypeError(
            f"{name} is {description}; expected a tensor or a NumPy array of real numbers"
        )
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.dtype.isnative and array.flags.aligned):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array if array.flags.writeable else np.asarray(_Writable(array)))


def like(result: Tensor, given: Array) -> Array:
    """Returns `result` as a tensor if `given` is one, and as a NumPy array otherwise."""
    return result if isinstance(given, Tensor) else result.numpy(force=True)


def as_logits(value: Array) -> Tensor:
    """Returns `value` as a floating-point tensor (n, classes), which keeps its gradient."""
    logits = as_tensor(value, "logits")
    if logits.dtype not in FLOATS:
        raise TypeError(f"logits has dtype {logits.dtype}; expected a floating-point type")
    shape = logits.shape
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"logits has shape {tuple(shape)}; expected (n, classes), classes >= 1")
    return logits


def as_rows(value: Array, name: str, *, batched: bool = False) -> Tensor:
    """Returns `value` as detached float rows (n, d), or with `batched` also (batch, n, d).

    Integers of up to 16 bits become float32, and wider ones float64 where the device has it.
    """
    rows = as_tensor(value, name)
    if rows.dtype not in FLOATS:
        if rows.is_complex():
            raise TypeError(f"{name} has dtype {rows.dtype}; expected real numbers")
        rows = rows.to(torch.float32 if rows.element_size() <= 2 else widest_float(rows))
    if rows.ndim not in ((2, 3) if batched else (2,)) or rows.shape[-1] == 0:
        expected = "(n, d) or (batch, n, d)" if batched else "(n, d)"
        raise ValueError(f"{name} has shape {tuple(rows.shape)}; expected {expected}, d >= 1")
    return rows.detach() if rows.requires_grad else rows


def as_labels(value: Array, name: str, n_rows: int) -> Tensor:
    """Returns `value` as int64, after checking that it has one integer for each of `n_rows`."""
    labels = as_tensor(value, name)
    if labels.numel() and (labels.is_floating_point() or labels.is_complex()):
        raise TypeError(f"{name} has dtype {labels.dtype}; expected integers")
    if labels.shape != (n_rows,):
        raise ValueError(f"{name} has shape {tuple(labels.shape)}; expected ({n_rows},)")
    return labels.long()


def check_count(value: object, name: str, *, least: int = 1) -> int:
    """Returns `value` as an int, after checking that it is an integer of at least `least`."""
    if type(value) is int and value >= least:  # This skips a microsecond of checks.
        return value
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if int(value) < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    return int(value)


def check_real(value: object, name: str, *, zero: bool = False) -> float:
    """Returns `value` as a float, after checking that it is finite and above 0, or 0 if `zero`."""
    if type(value) is not float:
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}; expected a number")
        value = float(value)
    if not (0 < value < math.inf or (zero and value == 0)):
        bound = "of at least 0" if zero else "above 0"
        raise ValueError(f"{name} is {value}; expected a finite number {bound}")
    return value


def check_same_device(first: Tensor, first_name: str, second: Tensor, second_name: str) -> None:
    if first.device != second.device:
        raise ValueError(
            f"{first_name} is on {first.device} and {second_name} on {second.device}; "
            "expected one device"
        )


def not_finite_error(name: str, row: int, shape: torch.Size) -> ValueError:
    """Returns the error for a row that is not finite. In a batch, `row` counts through it all."""
    place = f"row {row}"
    if len(shape) == 3:
        place = f"row {row % shape[1]} of problem {row // shape[1]}"
    return ValueError(f"{name} has NaN or infinity in {place}; expected finite values")


def check_finite(rows: Tensor, name: str) -> None:
    """Raises a ValueError that names the first row with NaN or infinity, if there is one."""
    if rows.numel() == 0:
        return
    bad = ~(rows.amax(-1).isfinite() & rows.amin(-1).isfinite())
    if bad.any():
        raise not_finite_error(name, int(bad.flatten().nonzero()[0]), rows.shape)


def result_dtype(given: torch.dtype, asked: object = None) -> torch.dtype:
    """Returns the type `asked` for, or else float64 for a `given` float64 and float32 otherwise."""
    if asked is None:
        return torch.float64 if given is torch.float64 else torch.float32
    if asked is torch.float32 or asked is torch.float64:
        return asked
    if asked in (np.float32, np.float64):
        return torch.float64 if asked == np.float64 else torch.float32
    raise ValueError(f"dtype is {asked!r}; expected torch.float32 or torch.float64")


def row_blocks(n_rows: int, width: int) -> Iterator[slice]:
    """Yields slices that cover `n_rows` rows of `width` values, about BLOCK_ELEMENTS at a time.

    There is always at least one slice, even for no rows.
    """
    step = max(1, BLOCK_ELEMENTS // max(1, width))
    return (slice(start, start + step) for start in range(0, max(n_rows, 1), step))


def unit_rows(rows: Tensor) -> Tensor:
    """Returns the rows scaled to length 1, in float32 or float64. A zero row stays zero."""
    rows = rows.to(result_dtype(rows.dtype))
    # Dividing by the largest value first keeps the squares from overflowing or vanishing.
    largest = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    rows = rows / torch.where(largest == 0, 1, largest)
    return rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True).clamp_min(1)
