"""Fuses batch norm, shortcut and ReLU: in training on the CPU, and in bfloat16 on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.ops import backends
from ucl_fast.ops.layers.activations import (
    activation_capsule,
    channels_last,
    contiguous_capsule,
    has_hooks,
    native_supports,
)
from ucl_fast.ops.operators import is_transformed


def batch_norm(x: Tensor, norm: nn.Module, shortcut: Tensor | None, relu: bool) -> Tensor:
    """Returns norm(x) + shortcut, through a ReLU if `relu`, in the layout of `x` (n, c, h, w).

    It uses a fused kernel where one applies, and calls `norm` otherwise. It may overwrite `x`.
    """
    if type(norm) is nn.BatchNorm2d and (backend := _choose_fused_backend(x, norm, shortcut)):
        y = batch_norm_fused(x, norm, shortcut, relu, backend)
        return y.contiguous() if x.is_contiguous() else y
    return batch_norm_torch(x, norm, shortcut, relu)


def batch_norm_torch(x: Tensor, norm: nn.Module, shortcut: Tensor | None, relu: bool) -> Tensor:
    """Computes the same as `batch_norm` by calling `norm`. This is the reference."""
    y: Tensor = norm(x)
    if has_hooks(norm):  # A hook may keep the output, which the next steps would overwrite.
        y = y.clone()
    if shortcut is not None:
        y += shortcut
    return y.relu_() if relu else y


def batch_norm_fused(
    x: Tensor, norm: nn.Module, shortcut: Tensor | None, relu: bool, backend: str
) -> Tensor:
    """Computes the same as `batch_norm` on the "native" or "triton" kernel, as channels-last."""
    added = None if shortcut is None else channels_last(shortcut)
    y: Tensor = _Fused.apply(channels_last(x), added, norm.weight, norm.bias, norm, relu, backend)
    return y


def _choose_fused_backend(x: Tensor, norm: nn.BatchNorm2d, shortcut: Tensor | None) -> str | None:
    """Returns the backend whose kernel can replace a call of `norm`, or None."""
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
        return "native" if norm.training and native_supports(x, norm.weight) else None
    # The kernel has no backward pass for evaluation mode, which ODIN would ask for.
    fits = norm.training or not torch.is_grad_enabled()
    return "triton" if fits and backends.choose_backend(None, x.device) == "triton" else None


def _forward_native(
    x: Tensor, shortcut: Tensor | None, norm: Any, relu: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and the batch's means and inverse deviations. It updates `norm`."""
    y, statistics = torch.empty_like(x), x.new_empty(2, x.shape[1])
    backends.native.batch_norm(
        activation_capsule(x),
        activation_capsule(shortcut),
        contiguous_capsule(norm.weight),
        contiguous_capsule(norm.bias),
        contiguous_capsule(norm.running_mean),
        contiguous_capsule(norm.running_var),
        norm.momentum,
        norm.eps,
        relu,
        activation_capsule(y),
        contiguous_capsule(statistics),
        torch.get_num_threads(),
    )
    norm.num_batches_tracked += 1
    return y, statistics


def _backward_native(
    grad: Tensor, x: Tensor, y: Tensor | None, statistics: Tensor, weight: Tensor, shortcut: bool
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Returns the gradients of x, the shortcut, the weight and the bias. No ReLU means no `y`."""
    x_grad = torch.empty_like(x)
    shortcut_grad = torch.empty_like(x) if shortcut else None
    weight_grad, bias_grad = x.new_empty(len(weight)), x.new_empty(len(weight))
    backends.native.batch_norm_gradients(
        activation_capsule(grad),
        activation_capsule(x),
        activation_capsule(y),
        contiguous_capsule(statistics),
        contiguous_capsule(weight),
        activation_capsule(x_grad),
        activation_capsule(shortcut_grad),
        contiguous_capsule(weight_grad),
        contiguous_capsule(bias_grad),
        torch.get_num_threads(),
    )
    return x_grad, shortcut_grad, weight_grad, bias_grad


def _load_passes(backend: str) -> tuple[Any, Any]:
    """Returns the backend's forward and backward functions."""
    if backend == "native":
        return _forward_native, _backward_native
    from ucl_fast.kernels.batch_norm import backward, forward

    return forward, backward


class _Fused(torch.autograd.Function):
    """Connects the fused kernels to autograd."""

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
        y, statistics = _load_passes(backend)[0](x, shortcut, norm, relu)
        ctx.save_for_backward(x, y if relu else None, statistics, weight)
        ctx.has_shortcut, ctx.backend, ctx.eps = shortcut is not None, backend, norm.eps
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, y, statistics, weight = ctx.saved_tensors
        if not torch.is_grad_enabled() and not is_transformed(grad):
            backward = _load_passes(ctx.backend)[1]
            grads = backward(channels_last(grad), x, y, statistics, weight, ctx.has_shortcut)
            return *grads, None, None, None
        # A second derivative, or a transform, needs a backward pass that torch can see into.
        grad = grad if y is None else grad * (y > 0)
        x_grad, *others = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, *statistics, True, ctx.eps, [True] * 3
        )
        return x_grad, grad if ctx.has_shortcut else None, *others, None, None, None
