"""Checks and conversions that the operations share."""

import math
import numbers
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ucl_fast.ops.devices import widest_float

# A tensor or a NumPy array. Results follow the input, which a union cannot say.
Array: TypeAlias = Any

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
BLOCK_ELEMENTS = 1 << 20  # the most that a reference holds of an n x k or n x classes array


class InputWarning(UserWarning):
    """An input was read in one of several possible ways, or lost something in the reading."""


class _Writable:
    """Shows a read-only array as writable, which torch insists on. We never write to an input."""

    def __init__(self, array: np.ndarray) -> None:
        self.owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def as_tensor(value: Array, name: str) -> Tensor:
    """`value` as a dense tensor, on the same memory wherever torch can express its layout."""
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
        came = f"an array of {array.dtype}" if array is value else f"a {type(value).__name__}"
        raise TypeError(f"{name} is {came}; expected a tensor or a NumPy array of real numbers")
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.dtype.isnative and array.flags.aligned):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array if array.flags.writeable else np.asarray(_Writable(array)))


def like(result: Tensor, given: Array) -> Array:
    """`result` as a tensor if `given` was one, and as a NumPy array otherwise."""
    return result if isinstance(given, Tensor) else result.numpy(force=True)


def as_logits(value: Array) -> Tensor:
    logits = as_tensor(value, "logits")
    if logits.dtype not in FLOATS:
        raise TypeError(f"logits has dtype {logits.dtype}; expected a floating-point type")
    shape = logits.shape
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"logits has shape {tuple(shape)}; expected (n, classes), classes >= 1")
    return logits


def as_rows(value: Array, name: str, *, batched: bool = False) -> Tensor:
    """Feature rows, (n, d) or with `batched` also (batch, n, d). Integers become floats."""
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
    """One integer for each of `n_rows` rows, as int64."""
    labels = as_tensor(value, name)
    if labels.numel() and (labels.is_floating_point() or labels.is_complex()):
        raise TypeError(f"{name} has dtype {labels.dtype}; expected integers")
    if labels.shape != (n_rows,):
        raise ValueError(f"{name} has shape {tuple(labels.shape)}; expected ({n_rows},)")
    return labels.long()


def check_count(value: object, name: str, *, least: int = 1) -> int:
    if type(value) is int and value >= least:  # the check below takes a microsecond
        return value
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if int(value) < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
    return int(value)


def check_real(value: object, name: str, *, zero: bool = False) -> float:
    """A finite number above zero, or with `zero` also zero."""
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


def not_finite(name: str, row: int, shape: torch.Size) -> ValueError:
    """The error for a bad row, which is counted through the batch if there is one."""
    place = f"row {row}"
    if len(shape) == 3:
        place = f"row {row % shape[1]} of problem {row // shape[1]}"
    return ValueError(f"{name} has NaN or infinity in {place}; expected finite values")


def check_finite(rows: Tensor, name: str) -> None:
    if rows.numel() == 0:
        return
    bad = ~(rows.amax(-1).isfinite() & rows.amin(-1).isfinite())
    if bad.any():
        raise not_finite(name, int(bad.flatten().nonzero()[0]), rows.shape)


def result_dtype(given: torch.dtype, asked: object = None) -> torch.dtype:
    if asked is None:
        return torch.float64 if given is torch.float64 else torch.float32
    if asked is torch.float32 or asked is torch.float64:
        return asked
    if asked in (np.float32, np.float64):
        return torch.float64 if asked == np.float64 else torch.float32
    raise ValueError(f"dtype is {asked!r}; expected torch.float32 or torch.float64")


def row_blocks(n_rows: int, width: int) -> Iterator[slice]:
    """Slices that cover the rows, at least one, each with about BLOCK_ELEMENTS of `width`."""
    step = max(1, BLOCK_ELEMENTS // max(1, width))
    return (slice(start, start + step) for start in range(0, max(n_rows, 1), step))


def unit_rows(rows: Tensor) -> Tensor:
    """Rows scaled to length 1, in float32 or float64. A zero row stays zero."""
    rows = rows.to(result_dtype(rows.dtype))
    largest = rows.abs().amax(-1, keepdim=True)  # so that no square overflows or vanishes
    rows = rows / torch.where(largest == 0, 1, largest)
    return rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True).clamp_min(1)
