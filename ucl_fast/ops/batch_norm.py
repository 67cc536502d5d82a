"""Batch norm, shortcut and ReLU as one step, for ResNet-32 in mixed precision on a card."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ucl_fast.ops.backends import choose_backend
from ucl_fast.ops.operators import needs_twin


def batch_norm(x: Tensor, norm: nn.Module, shortcut: Tensor | None, relu: bool) -> Tensor:
    """relu(norm(x) + shortcut), for `x` (n, c, h, w). It may overwrite `x`."""
    if x.is_cuda and x.dtype == torch.bfloat16 and _kernel_serves(x, norm):
        return batch_norm_triton(x, norm, shortcut, relu)
    return batch_norm_torch(x, norm, shortcut, relu)


def batch_norm_torch(x: Tensor, norm: nn.Module, shortcut: Tensor | None, relu: bool) -> Tensor:
    y: Tensor = norm(x)
    if shortcut is not None:
        y += shortcut
    return y.relu_() if relu else y


def batch_norm_triton(x: Tensor, norm: nn.Module, shortcut: Tensor | None, relu: bool) -> Tensor:
    shortcut = None if shortcut is None else _rows(shortcut)
    y: Tensor = _Fused.apply(_rows(x), shortcut, norm.weight, norm.bias, norm, relu)
    return y


def _kernel_serves(x: Tensor, norm: nn.Module) -> bool:
    """The kernel has no backward pass for evaluation mode, which ODIN would ask for."""
    return (
        not torch.compiler.is_compiling()
        and not needs_twin()
        and type(norm) is nn.BatchNorm2d
        and norm.momentum is not None
        and norm.track_running_stats
        and norm.weight.dtype == torch.float32
        and (norm.training or not torch.is_grad_enabled())
        and x.numel() > x.shape[1]
        and choose_backend(None, x.device) == "triton"
    )


def _rows(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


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
    ) -> Tensor:
        from ucl_fast.kernels.batch_norm import forward

        y, statistics = forward(x, shortcut, norm, relu)
        ctx.save_for_backward(x, y if relu else None, statistics, weight)
        ctx.has_shortcut = shortcut is not None
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from ucl_fast.kernels.batch_norm import backward

        x, y, statistics, weight = ctx.saved_tensors
        return *backward(_rows(grad), x, y, statistics, weight, ctx.has_shortcut), None, None
