"""Implements our operators in plain torch, so that they can be traced for any number of rows.

The reference implementations cannot serve, since they loop over blocks of rows and branch on
values. These forms also keep to the operations that ONNX Runtime has in float64.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ucl_fast.ops.generalised_entropy import PROBABILITY_FLOOR
from ucl_fast.ops.inputs import result_dtype, unit_rows
from ucl_fast.ops.scores import ARGMAX, ENERGY, MAX_LOGIT, MAX_SOFTMAX


def float64_constant(number: float) -> Tensor:
    """Returns the number as a float64 tensor, since ONNX would store a Python float as float32."""
    return torch.tensor(number, dtype=torch.float64)


def _log_softmax(z: Tensor) -> Tensor:
    shifted = z - z.amax(1, keepdim=True)
    return shifted - shifted.exp().sum(1, keepdim=True).log()


def _entropy(z: Tensor) -> Tensor:
    """Returns the entropy of each row's softmax, in nats."""
    log_p = _log_softmax(z)
    return -(log_p.exp() * log_p.clamp_min(-1e4)).sum(1)


def _scores(
    logits: Tensor, kinds: list[int], temperatures: list[float], dtype: torch.dtype, _: Any
) -> list[Tensor]:
    def score(kind: int) -> Tensor:
        if kind == MAX_LOGIT:
            return logits.amax(1)
        z = logits.double() / float64_constant(temperatures[kind])
        if kind == MAX_SOFTMAX:
            return z.softmax(1).amax(1)
        if kind == ENERGY:
            return float64_constant(temperatures[kind]) * (_log_softmax(z).amax(1) - z.amax(1))
        return _entropy(z)

    return [logits.argmax(1) if kind == ARGMAX else score(kind).to(dtype) for kind in kinds]


def _generalised_entropy(
    logits: Tensor, gamma: float, counted: int, dtype: torch.dtype, _: Any
) -> Tensor:
    p = logits.double().softmax(1).topk(counted).values
    p = p.maximum(float64_constant(PROBABILITY_FLOOR)).minimum(
        float64_constant(1 - PROBABILITY_FLOOR)
    )
    return ((p * (1 - p)).log() * float64_constant(gamma)).exp().mean(1).to(dtype)


def _task_confidence(
    logits: Tensor, norms: Tensor, task_ends: list[int], dtype: torch.dtype, _: Any
) -> Tensor:
    z = logits.double() / norms
    sizes = [end - start for start, end in zip([0, *task_ends], task_ends, strict=False)]
    task = torch.tensor([i for i, size in enumerate(sizes) for _ in range(size)], device=z.device)
    in_task = task == task[z.argmax(1, keepdim=True)]
    size, nats = in_task.double().sum(1), _entropy(z.masked_fill(~in_task, -torch.inf))
    entropy = torch.where(size < 2, 1, nats / size.clamp_min(2).log())
    return (z.softmax(1).amax(1) / (entropy + float64_constant(1e-5))).to(dtype)


def _neighbours(
    queries: Tensor, bank: Tensor | None, k: int, cosine: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    if bank is None:
        raise ValueError("neighbours with no bank makes a row's score depend on its batch")
    x, rows = queries.double(), bank.double()
    if cosine:
        squares = 2 - 2 * unit_rows(x) @ unit_rows(rows).T
    else:
        x, rows = x - rows[0], rows - rows[0]  # A shared offset would cost digits below.
        squares = (x * x).sum(1, keepdim=True) + (rows * rows).sum(1) - 2 * (x @ rows.T)
    nearest, indices = squares.topk(k, largest=False)
    dtype = result_dtype(torch.promote_types(queries.dtype, bank.dtype))
    return indices, nearest.clamp_min(0).to(dtype)


def _assign(points: Tensor, centroids: Tensor, _: Any) -> tuple[Tensor, Tensor]:
    if points.ndim != 2:
        raise ValueError("assign is exported for points (n, d), and not for a batch of problems")
    indices, squares = _neighbours(points, centroids, 1, False)
    return indices[:, 0], squares[:, 0]


# Each function takes the arguments of the registered operator of that name.
_PLAIN_FORMS: dict[str, Callable[..., Any]] = {
    "scores": _scores,
    "generalised_entropy": _generalised_entropy,
    "task_confidence": _task_confidence,
    "neighbours": _neighbours,
    "assign": _assign,
}


_ARITHMETIC = {
    *("add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "clamp", "clamp_min", "clamp_max"),
    *("lt", "le", "gt", "ge"),
}


def _keep_float64(func: Any, args: Any) -> Any:
    """Returns a float64 operation's arguments, with its numbers as tensors if float32 is lossy."""
    if getattr(func, "__name__", "").strip("_") not in _ARITHMETIC or not args:
        return args
    loses_digits = any(
        type(value) is float and ctypes.c_float(value).value != value for value in args
    )
    if not loses_digits or getattr(args[0], "dtype", None) is not torch.float64:
        return args
    return [float64_constant(v).to(args[0].device) if type(v) in (int, float) else v for v in args]


class PlainOperators(TorchFunctionMode):
    """Replaces each of our operators with its plain form, and keeps constants in float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = getattr(func, "overloadpacket", func)
        library, _, name = getattr(operator, "_qualified_op_name", "").partition("::")
        if library != "ucl_fast":
            return func(*_keep_float64(func, args), **kwargs or {})
        if name not in _PLAIN_FORMS:
            raise ValueError(f"the operator {name} has no form in plain torch")
        return _PLAIN_FORMS[name](*args, **kwargs or {})
