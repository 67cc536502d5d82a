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
    has_hooks,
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
        if _kernel_takes(x, self, weight):
            y: Tensor = _Winograd.apply(channels_last(x), weight, bias)[0]
            return y.contiguous() if x.is_contiguous() and weight.is_contiguous() else y
        return super()._conv_forward(x, weight, bias)


def convolve_and_pass_on(x: Tensor, conv: nn.Conv2d) -> tuple[Tensor, Tensor]:
    """Returns conv(x), and `x` itself for a shortcut.

    The kernel then adds the shortcut's gradient to the convolution's while it writes that.
    """
    if not _can_skip_call(x, conv):
        return conv(x), x
    y, passed_on = _Winograd.apply(x, conv.weight, conv.bias)
    return y, passed_on


def convolve_and_add(x: Tensor, conv: nn.Conv2d, shortcut: Tensor | None, relu: bool) -> Tensor:
    """Returns conv(x) + shortcut, through a ReLU if `relu`. With no gradient, that is one pass."""
    fits = shortcut is None or (shortcut.shape == x.shape and native_supports(shortcut))
    if torch.is_grad_enabled() or not fits or not _can_skip_call(x, conv):
        y: Tensor = conv(x) if shortcut is None else conv(x) + shortcut
        return y.relu() if relu else y
    return _convolve(x, conv.weight.permute(2, 3, 1, 0), conv.bias, shortcut, relu)[0]


def _kernel_takes(x: Tensor, conv: nn.Conv2d, weight: Tensor) -> bool:
    return (
        native_supports(x, weight)
        and weight.shape == (x.shape[1], x.shape[1], 3, 3)
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and conv.padding_mode == "zeros"
    )


def _can_skip_call(x: Tensor, conv: nn.Conv2d) -> bool:
    """Returns whether the kernel can run in place of conv(x), with no difference that shows."""
    return (
        type(conv) is Conv3x3
        and _kernel_takes(x, conv, conv.weight)
        and not has_hooks(conv)
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def _convolve(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    shortcut: Tensor | None = None,
    relu: bool = False,
    y_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Convolves a channels-last `x` with `filters` (3, 3, inputs, outputs), and adds the others.

    With `y_grad`, the gradient of the bare convolution's output, it also returns that of `filters`.
    """
    y, filters_grad = torch.empty_like(x), None if y_grad is None else x.new_empty(filters.shape)
    backends.native.convolve(
        activation_capsule(x),
        contiguous_capsule(filters),
        contiguous_capsule(bias),
        activation_capsule(None if shortcut is None else channels_last(shortcut)),
        relu,
        activation_capsule(y),
        activation_capsule(y_grad),
        contiguous_capsule(filters_grad),
        torch.get_num_threads(),
    )
    return y, filters_grad


class _Winograd(torch.autograd.Function):
    """Connects the C++ convolution to autograd. Its second output is its input, passed on."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return _convolve(x, weight.permute(2, 3, 1, 0), bias)[0], x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, passed: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return passed, None, None
        x, weight = ctx.saved_tensors
        _, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        bias_grad = grad.sum((0, 2, 3)) if needs_bias_grad else None
        # A second derivative, or a transform, needs a backward pass that torch can see into.
        if torch.is_grad_enabled() or any(
            g is not None and is_transformed(g) for g in (grad, passed)
        ):
            x_grad = torch_grad.conv2d_input(x.shape, weight, grad, padding=1)
            return (
                x_grad if passed is None else x_grad + passed,
                torch_grad.conv2d_weight(x, weight.shape, grad, padding=1),
                bias_grad,
            )
        # The gradient of x is the convolution of `grad` with the turned filters. Its product with x
        # equals that of `grad` with y, so those filters' gradient is the weight's, turned alike.
        turned = weight.flip(2, 3).permute(2, 3, 0, 1)
        x_grad, turned_grad = _convolve(
            channels_last(grad), turned, shortcut=passed, y_grad=x if needs_weight_grad else None
        )
        if turned_grad is None:
            return x_grad, None, bias_grad
        weight_grad = torch.empty_like(weight).copy_(turned_grad.flip(0, 1).permute(2, 3, 0, 1))
        return x_grad, weight_grad, bias_grad
