"""Passes ResNet-32's activations (n, c, h, w) and parameters to its C++ kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops.backends import choose_backend
from ucl_fast.ops.operators import is_transformed

_WIDTHS = (16, 32, 64)


def native_supports(x: Tensor, *parameters: Tensor) -> bool:
    """Returns whether the C++ layers can take `x`: plain CPU float32, of 16, 32 or 64 channels."""
    return (
        not is_transformed(x)
        and all(values.is_cpu and values.dtype == torch.float32 for values in (x, *parameters))
        and x.ndim == 4
        and x.shape[1] in _WIDTHS
        and x.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and choose_backend(None, x.device, has_triton=False) == "native"
    )


def has_hooks(module: nn.Module) -> bool:
    """Returns whether any hook, its own or a global one, sees the module's inputs or outputs."""
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    return any(
        getattr(module, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}")
        for kind in kinds
    )


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def activation_capsule(x: Tensor | None) -> Any:
    """Returns a channels-last activation's memory as a DLPack capsule (n, h, w, c), or None."""
    return None if x is None else to_dlpack(x.detach().permute(0, 2, 3, 1))


def contiguous_capsule(parameter: Tensor | None) -> Any:
    """Returns a tensor as a DLPack capsule, or None. It is copied only if it is not contiguous."""
    return None if parameter is None else to_dlpack(parameter.detach().contiguous())
