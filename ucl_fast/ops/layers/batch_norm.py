"""Batch norm, shortcut and ReLU as one step: in training on the CPU, and in bfloat16 on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.ops import backends
from ucl_fast.ops.layers.activations import (
    by_pixel,
    channels_last,
    has_hooks,
    native_serves,
    values_of,
)
from ucl_fast.ops.operators import is_transformed


def batch_norm(x: Tensor, norm: nn.Module, shortcut: Tensor | None, relu: bool) -> Tensor:
    """relu(norm(x) + shortcut), for `x` (n, c, h, w), in its layout. It may overwrite `x`."""
    if type(norm) is nn.BatchNorm2d and (backend := _serving(x, norm, shortcut)):
        y = batch_norm_fused(x, norm, shortcut, relu, backend)
        return y.contiguous() if x.is_contiguous() else y
    return batch_norm_torch(x, norm, shortcut, relu)


def batch_norm_torch(x: Tensor, norm: nn.Module, shortcut: Tensor | None, relu: bool) -> Tensor:
    y: Tensor = norm(x)
    if has_hooks(norm):  # which may hold on to the output
        y = y.clone()
    if shortcut is not None:
        y += shortcut
    return y.relu_() if relu else y


def batch_norm_fused(
    x: Tensor, norm: nn.Module, shortcut: Tensor | None, relu: bool, backend: str
) -> Tensor:
    added = None if shortcut is None else channels_last(shortcut)
    y: Tensor = _Fused.apply(channels_last(x), added, norm.weight, norm.bias, norm, relu, backend)
    return y


def _serving(x: Tensor, norm: nn.BatchNorm2d, shortcut: Tensor | None) -> str | None:
    """The backend whose kernel can stand in for the module, which is then not called."""
    if (
        is_transformed(x)
        or has_hooks(norm)
        or norm.momentum is None
        or not (norm.affine and norm.track_running_stats)
        or norm.weight.dtype != torch.float32
        or x.numel() <= x.shape[1]
        or (shortcut is not None and shortcut.shape != x.shape)
    ):
        return None
    if x.dtype != torch.bfloat16:
        return "native" if norm.training and native_serves(x, norm.weight) else None
    # The kernel has no backward pass for evaluation mode, which ODIN would ask for.
    fits = norm.training or not torch.is_grad_enabled()
    return "triton" if fits and backends.choose_backend(None, x.device) == "triton" else None


def _forward_native(
    x: Tensor, shortcut: Tensor | None, norm: Any, relu: bool
) -> tuple[Tensor, Tensor | None]:
    y, statistics = torch.empty_like(x), x.new_empty(2, x.shape[1])
    backends.native.batch_norm(
        by_pixel(x), by_pixel(shortcut), values_of(norm.weight), values_of(norm.bias),
        values_of(norm.running_mean), values_of(norm.running_var), norm.momentum, norm.eps, relu,
        by_pixel(y), values_of(statistics), torch.get_num_threads(),
    )  # fmt: skip
    norm.num_batches_tracked += 1
    return y, statistics


def _backward_native(
    grad: Tensor, x: Tensor, y: Tensor | None, statistics: Tensor, weight: Tensor, shortcut: bool
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    x_grad, shortcut_grad = torch.empty_like(x), torch.empty_like(x) if shortcut else None
    weight_grad, bias_grad = x.new_empty(len(weight)), x.new_empty(len(weight))
    backends.native.batch_norm_gradients(
        by_pixel(grad), by_pixel(x), by_pixel(y), values_of(statistics), values_of(weight),
        by_pixel(x_grad), by_pixel(shortcut_grad), values_of(weight_grad), values_of(bias_grad),
        torch.get_num_threads(),
    )  # fmt: skip
    return x_grad, shortcut_grad, weight_grad, bias_grad


def _passes(backend: str) -> tuple[Any, Any]:
    if backend == "native":
        return _forward_native, _backward_native
    from ucl_fast.kernels.batch_norm import backward, forward

    return forward, backward


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shortcut: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        norm: nn.BatchNorm2d,
        relu: bool,
        backend: str,
    ) -> Tensor:
        y: Tensor
        y, statistics = _passes(backend)[0](x, shortcut, norm, relu)
        ctx.save_for_backward(x, y if relu else None, statistics, weight)
        ctx.has_shortcut, ctx.backend, ctx.eps = shortcut is not None, backend, norm.eps
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, statistics, weight = ctx.saved_tensors
        if not torch.is_grad_enabled() and not is_transformed(grad):
            backward = _passes(ctx.backend)[1]
            grads = backward(channels_last(grad), x, y, statistics, weight, ctx.has_shortcut)
            return *grads, None, None, None
        grad = grad if y is None else grad * (y > 0)  # for a second derivative, say
        x_grad, *others = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, *statistics, True, ctx.eps, [True] * 3
        )
        return x_grad, grad if ctx.has_shortcut else None, *others, None, None, None
