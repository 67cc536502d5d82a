"""ResNet-32's 3 x 3 convolutions on the CPU, by Winograd's method."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn import grad as torch_grad

from ucl_fast.ops import backends
from ucl_fast.ops.layers.activations import by_pixel, channels_last, native_serves, values_of
from ucl_fast.ops.operators import is_transformed


class Conv3x3(nn.Conv2d):
    """`nn.Conv2d`, on the C++ kernel where that serves: float32, stride 1, and one width."""

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.jit.is_scripting():
            return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        return self._eagerly(x, weight, bias)

    @torch.jit.unused
    def _eagerly(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (
            native_serves(x, weight)
            and weight.shape == (x.shape[1], x.shape[1], 3, 3)
            and self.stride == self.padding == self.dilation == (1, 1)
            and self.padding_mode == "zeros"
        ):
            y: Tensor = _Winograd.apply(channels_last(x), weight, bias)
            return y.contiguous() if x.is_contiguous() and weight.is_contiguous() else y
        return super()._conv_forward(x, weight, bias)


def _convolve(x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """`filters` is (3, 3, inputs, outputs)."""
    y = torch.empty_like(x)
    backends.native.convolve(
        by_pixel(x), values_of(filters), values_of(bias), by_pixel(y), torch.get_num_threads()
    )
    return y


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight.permute(2, 3, 1, 0), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        bias_grad = grad.sum((0, 2, 3)) if for_bias else None
        if torch.is_grad_enabled() or is_transformed(grad):  # for a second derivative, say
            return (
                torch_grad.conv2d_input(x.shape, weight, grad, padding=1),
                torch_grad.conv2d_weight(x, weight.shape, grad, padding=1),
                bias_grad,
            )
        grad, x_grad, weight_grad = channels_last(grad), None, None
        if for_x:
            x_grad = _convolve(grad, weight.flip(2, 3).permute(2, 3, 0, 1), None)
        if for_weight:
            filters = weight.new_empty(3, 3, *weight.shape[:2])
            backends.native.filter_gradient(
                by_pixel(x), by_pixel(grad), values_of(filters), torch.get_num_threads()
            )
            weight_grad = torch.empty_like(weight).copy_(filters.permute(3, 2, 0, 1))
        return x_grad, weight_grad, bias_grad
