"""Computes He and Zhu's task confidence."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.backends import Backend, choose_backend
from ucl_fast.ops.devices import float64_device
from ucl_fast.ops.inputs import (
    Array,
    as_logits,
    as_tensor,
    check_count,
    like,
    result_dtype,
    row_blocks,
)
from ucl_fast.ops.operators import define_operator, needs_operator, needs_reference


def task_confidence(
    logits: Array,
    weight_norms: Array | None,
    task_sizes: Sequence[int],
    *,
    dtype: Any = None,
    backend: Backend | None = None,
) -> Array:
    """Returns max softmax(z / |W|) / (H + 1e-5) for each row z. Higher means more known.

    H is the entropy of the softmax within the task that has the largest entry, to the base of that
    task's size. A task of one class has H = 1. The result has gradients by the logits and the
    norms. On a device with no float64, it is computed on the CPU.

    Args:
        logits: A floating-point array, (n, classes).
        weight_norms: |W|, the length of each class's weights in the head; None for a cosine head.
        task_sizes: The number of classes in each task, in the order of the logits.
        dtype: The result's type, float32 or float64. None gives float64 only for float64 logits.
        backend: "auto", "native", "triton" or "torch". None takes `UCL_FAST_BACKEND`, or "auto".

    Returns:
        The confidences (n,), as a tensor if `logits` is one and as a NumPy array otherwise.

    Raises:
        ValueError: A shape is wrong, `task_sizes` are not positive or do not add up to the classes,
            the backend cannot run, or a norm is not a finite number above 0. Norms that are already
            on a GPU are not waited for: there, a bad one makes every confidence NaN.
        TypeError: `logits` is not a dense floating-point array, or `task_sizes` is not a list of
            integers.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> logits = torch.tensor([[0.0, 0.0, 0.0, 0.0], [4.0, 0.0, 0.0, 0.0]])
        >>> uf.task_confidence(logits, None, [2, 2]).round(decimals=2)
        tensor([0.2500, 7.2900])
    """
    original = as_logits(logits)
    z = original.to(float64_device(original.device))  # float32 would leave only two digits right
    n_classes = z.shape[1]
    sizes = [check_count(size, "an entry of task_sizes") for size in _as_list(task_sizes)]
    if sum(sizes) != n_classes:
        raise ValueError(f"task_sizes is {sizes}; expected a sum of {n_classes}, as in logits")
    if weight_norms is None:
        norms = z.new_ones(n_classes, dtype=torch.float64)
    else:
        norms = _move_norms(as_tensor(weight_norms, "weight_norms"), z.device)
        if norms.shape != (n_classes,):
            raise ValueError(
                f"weight_norms has shape {tuple(norms.shape)}; expected ({n_classes},)"
            )
    ends = list(itertools.accumulate(sizes))
    if needs_reference():
        confidence = task_confidence_torch(z, norms, ends).to(result_dtype(z.dtype, dtype))
    else:
        is_traced = needs_operator(z) or needs_operator(norms)
        run = torch.ops.ucl_fast.task_confidence if is_traced else _run
        confidence = run(z, norms, ends, result_dtype(z.dtype, dtype), backend)
    return like(confidence if z is original else confidence.to(original.device), logits)


def _move_norms(norms: Tensor, device: torch.device) -> Tensor:
    """Returns the norms on `device` in float64. Those for a GPU are checked and uploaded once."""
    if device.type == "cpu" or not norms.is_cpu or norms.ndim != 1 or needs_operator(norms):
        return norms.to(device).double()
    return _upload_norms(norms.double().numpy().tobytes(), device)


@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)
def _upload_norms(content: bytes, device: torch.device) -> Tensor:
    """Checks and uploads the float64 norms in `content`, whose bytes are the cache's key."""
    norms = torch.from_numpy(np.frombuffer(content).copy())
    _check_norms(norms)
    return norms.to(device)


@functools.cache  # Nothing is evicted, since a captured CUDA graph may go on reading the result.
@torch.inference_mode(False)
def _task_of_each_class(task_ends: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns where each class's task begins and ends, as (classes, 2)."""
    bounds = torch.tensor([*itertools.pairwise((0, *task_ends))], dtype=torch.int32, device="cpu")
    return bounds.repeat_interleave(bounds.diff()[:, 0], 0).to(device)


def _check_norms(norms: Tensor) -> None:
    least, most = map(float, norms.aminmax()) if len(norms) else (1, 1)
    if not 0 < least <= most < torch.inf:
        index = int((~((norms > 0) & norms.isfinite())).nonzero()[0])
        raise ValueError(
            f"weight_norms[{index}] is {float(norms[index])}; expected a finite number above 0"
        )


def task_mean_norms(weight_norms: Array, task_sizes: Sequence[int]) -> Tensor:
    """Returns, for each class, the mean of the weight norms of its task, in float64."""
    norms = as_tensor(weight_norms, "weight_norms")
    sizes = [check_count(size, "an entry of task_sizes") for size in _as_list(task_sizes)]
    if norms.shape != (sum(sizes),):
        raise ValueError(
            f"weight_norms has shape {tuple(norms.shape)}; expected ({sum(sizes)},), for the "
            f"task_sizes {sizes}"
        )
    parts = norms.to(float64_device(norms.device)).double().split(sizes)
    return torch.cat([(part.sum() / len(part)).expand(len(part)) for part in parts])


def _as_list(task_sizes: Any) -> list[Any]:
    sizes = task_sizes.tolist() if hasattr(task_sizes, "tolist") else task_sizes
    if not isinstance(sizes, Sequence):
        raise TypeError(f"task_sizes is {task_sizes!r}; expected a list of integers")
    return list(sizes)


def _output(
    logits: Tensor, norms: Tensor, task_ends: list[int], dtype: torch.dtype, backend: str | None
) -> Tensor:
    """Allocates the confidences. It also gives torch.compile their shape."""
    return logits.new_empty(logits.shape[0], dtype=dtype)


def _run(
    logits: Tensor, norms: Tensor, task_ends: list[int], dtype: torch.dtype, backend: str | None
) -> Tensor:
    backend = choose_backend(backend, logits.device)
    if backend != "triton":
        _check_norms(norms)
    if backend == "torch":
        blocks = row_blocks(*logits.shape)
        values = [task_confidence_torch(logits[rows], norms, task_ends) for rows in blocks]
        return torch.cat(values).to(dtype)
    output = _output(logits, norms, task_ends, dtype, backend)
    if backend == "native":
        z, lengths, out = map(to_dlpack, (logits, norms.contiguous(), output))
        ends = np.array(task_ends, np.int64)
        backends.native.task_confidence(z, lengths, ends, out, torch.get_num_threads())
    else:
        from ucl_fast.kernels.task_confidence import task_confidence as kernel

        kernel(
            logits, norms.contiguous(), _task_of_each_class(tuple(task_ends), logits.device), output
        )
    return output


def task_confidence_torch(logits: Tensor, norms: Tensor, task_ends: list[int]) -> Tensor:
    """Computes the confidences in the type of `norms`. This is the reference."""
    z, _, in_task, task_size = _correct_logits(logits, norms, task_ends)
    log_q = z.masked_fill(~in_task, -torch.inf).log_softmax(1)
    nats = -(log_q.exp() * log_q.clamp_min(-1e4)).sum(1)
    entropy = torch.where(task_size == 1, 1, nats / task_size.clamp_min(2).log())
    return z.softmax(1).amax(1) / (entropy + 1e-5)


def _correct_logits(
    logits: Tensor, norms: Tensor, task_ends: list[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns logits / norms, each row's argmax, a mask of its task's classes, and their number."""
    z = logits.to(norms.dtype) / norms
    classes = torch.arange(z.shape[1], device=z.device)
    task = torch.bucketize(classes, torch.tensor(task_ends, device=z.device), right=True)
    winner = z.argmax(1, keepdim=True)
    in_task = task == task[winner]
    return z, winner, in_task, in_task.sum(1).to(z.dtype)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, norms, ctx.task_ends, _, _ = inputs
    ctx.save_for_backward(logits, norms, output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Returns the gradients of the logits and of the norms.

    With c the confidence and p the softmax, dc/dz = c (onehot - p - (dH/dz) / (H + 1e-5)). Below, q
    is the softmax within the task.
    """
    logits, norms, confidence = ctx.saved_tensors
    z, winner, in_task, size = _correct_logits(logits, norms, ctx.task_ends)
    q = z.masked_fill(~in_task, -torch.inf).softmax(1)
    terms = torch.special.entr(q)
    nats = terms.sum(1, keepdim=True)
    base = size.clamp_min(2).log()[:, None]  # a task of one class has no slope whatever this is
    slope = (terms - q * nats) / (nats + 1e-5 * base)
    onehot = torch.zeros_like(z).scatter(1, winner, 1.0)
    by_logit = (grad * confidence)[:, None] * (onehot - z.softmax(1) - slope) / norms
    by_norm = -(by_logit * z.masked_fill(z.isinf(), 0)).sum(0)
    return by_logit.to(logits.dtype), by_norm, None, None, None


define_operator(
    "task_confidence",
    "(Tensor logits, Tensor norms, int[] task_ends, ScalarType dtype, str? backend) -> Tensor",
    _run,
    _output,
    backward=(_save_for_backward, _backward),
    waits=True,
)
