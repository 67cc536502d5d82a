"""Computes ResNet-32's 3 x 3 convolutions on the CPU, by Winograd's method."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn import grad as torch_grad

from ucl_fast.ops import backends
from ucl_fast.ops.layers.activations import (
    activation_capsule,
    channels_last,
    contiguous_capsule,
    native_supports,
)
from ucl_fast.ops.operators import is_transformed


class Conv3x3(nn.Conv2d):
    """Acts as `nn.Conv2d`, and uses the C++ kernel where it can.

    The kernel takes float32 on the CPU, stride 1, a zero padding of 1, and 16, 32 or 64 channels
    both in and out. Its error against float64 is under 1e-6 of the result's norm.
    """

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.jit.is_scripting():
            return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        return self._convolve_unscripted(x, weight, bias)

    @torch.jit.unused
    def _convolve_unscripted(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (
            native_supports(x, weight)
            and weight.shape == (x.shape[1], x.shape[1], 3, 3)
            and self.stride == self.padding == self.dilation == (1, 1)
            and self.padding_mode == "zeros"
        ):
            y: Tensor = _Winograd.apply(channels_last(x), weight, bias)
            return y.contiguous() if x.is_contiguous() and weight.is_contiguous() else y
        return super()._conv_forward(x, weight, bias)


def _convolve(x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """Convolves a channels-last `x` with `filters` (3, 3, inputs, outputs)."""
    y = torch.empty_like(x)
    backends.native.convolve(
        activation_capsule(x),
        contiguous_capsule(filters),
        contiguous_capsule(bias),
        activation_capsule(y),
        torch.get_num_threads(),
    )
    return y


class _Winograd(torch.autograd.Function):
    """Connects the C++ convolution and its two gradients to autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight.permute(2, 3, 1, 0), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        bias_grad = grad.sum((0, 2, 3)) if needs_bias_grad else None
        # A second derivative, or a transform, needs a backward pass that torch can see into.
        if torch.is_grad_enabled() or is_transformed(grad):
            return (
                torch_grad.conv2d_input(x.shape, weight, grad, padding=1),
                torch_grad.conv2d_weight(x, weight.shape, grad, padding=1),
                bias_grad,
            )
        grad, x_grad, weight_grad = channels_last(grad), None, None
        if needs_x_grad:
            x_grad = _convolve(grad, weight.flip(2, 3).permute(2, 3, 0, 1), None)
        if needs_weight_grad:
            filters = weight.new_empty(3, 3, *weight.shape[:2])
            backends.native.filter_gradient(
                activation_capsule(x),
                activation_capsule(grad),
                contiguous_capsule(filters),
                torch.get_num_threads(),
            )
            weight_grad = torch.empty_like(weight).copy_(filters.permute(3, 2, 0, 1))
        return x_grad, weight_grad, bias_grad
