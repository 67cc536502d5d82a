"""Computes the generalised entropy of a softmax, which is the score of the GEN detector."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.backends import Backend, choose_backend
from ucl_fast.ops.devices import float64_device
from ucl_fast.ops.inputs import (
    Array,
    as_logits,
    check_count,
    check_real,
    like,
    result_dtype,
    row_blocks,
)
from ucl_fast.ops.operators import define_operator, needs_operator, needs_reference

PROBABILITY_FLOOR = 1e-7


def generalised_entropy(
    logits: Array,
    *,
    gamma: float = 0.1,
    top: int | None = None,
    dtype: Any = None,
    backend: Backend | None = None,
) -> Array:
    """Returns the mean of (p (1 - p))^gamma over each row's `top` largest probabilities, or all.

    p is kept within [1e-7, 1 - 1e-7], as in pytorch-ood. With a small gamma that floor is a large
    part of the score.
    """
    original, gamma = as_logits(logits), check_real(gamma, "gamma")
    # The reference's 1 - p would cancel in float32.
    z = original.to(float64_device(original.device))
    counted = z.shape[1] if top is None else min(check_count(top, "M"), z.shape[1])
    if needs_reference():
        scores = generalised_entropy_torch(z, gamma, counted).to(result_dtype(z.dtype, dtype))
    else:
        run = torch.ops.ucl_fast.generalised_entropy if needs_operator(z) else _run
        scores = run(z, gamma, counted, result_dtype(z.dtype, dtype), backend)
    return like(scores if z is original else scores.to(original.device), logits)


def _output(logits: Tensor, gamma: float, counted: int, dtype: torch.dtype, backend: Any) -> Tensor:
    """Allocates the scores. It also gives torch.compile their shape."""
    return logits.new_empty(logits.shape[0], dtype=dtype)


def _run(
    logits: Tensor, gamma: float, counted: int, dtype: torch.dtype, backend: str | None
) -> Tensor:
    backend = choose_backend(backend, logits.device)
    output = _output(logits, gamma, counted, dtype, backend)
    if backend == "torch":
        for rows in row_blocks(*logits.shape):
            output[rows] = generalised_entropy_torch(logits[rows], gamma, counted)
        return output
    counts_all = counted == logits.shape[1]
    for rows in [slice(None)] if counts_all else row_blocks(len(logits), counted):
        z, out = logits[rows], output[rows]
        largest = z if counts_all else z.topk(counted).values
        if backend == "native":
            backends.native.generalised_entropy(
                to_dlpack(z), to_dlpack(largest), gamma, to_dlpack(out), torch.get_num_threads()
            )
        else:
            from ucl_fast.kernels.generalised_entropy import generalised_entropy as kernel

            kernel(z, largest, gamma, out)
    return output


def generalised_entropy_torch(logits: Tensor, gamma: float, counted: int) -> Tensor:
    """Computes the score over the `counted` largest probabilities in float64, as the reference."""
    p = (
        logits.double()
        .softmax(1)
        .topk(counted)
        .values.clamp(PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
    )
    return ((p * (1 - p)) ** gamma).mean(1)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, ctx.gamma, ctx.counted, _, _ = inputs
    ctx.save_for_backward(logits)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Returns the gradient of the logits.

    With g = p times each term's slope in p, the derivative is (g - p sum(g)) / counted.
    """
    (logits,) = ctx.saved_tensors
    p = logits.double().softmax(1)
    top_p, top_classes = p.topk(ctx.counted)
    q = top_p.clamp(PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
    slopes = ctx.gamma * (q * (1 - q)) ** ctx.gamma * (1 - 2 * q) / (1 - q) * (q == top_p)
    g = torch.zeros_like(p).scatter(1, top_classes, slopes)
    by_logit = grad[:, None] * (g - p * g.sum(1, keepdim=True)) / ctx.counted
    return by_logit.to(logits.dtype), None, None, None, None


define_operator(
    "generalised_entropy",
    "(Tensor logits, float gamma, SymInt counted, ScalarType dtype, str? backend) -> Tensor",
    _run,
    _output,
    backward=(_save_for_backward, _backward),
)
