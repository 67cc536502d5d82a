"""Registration with torch's dispatcher, for autograd, torch.compile and torch.export."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_library = torch.library.Library("ucl_fast", "DEF")


def define_operator(
    name: str,
    schema: str,
    run: Callable[..., Any],
    shapes: Callable[..., Any],
    *,
    backward: tuple[Callable[..., None], Callable[..., Any]] | None = None,
    waits: bool = False,
) -> None:
    """Defines torch.ops.ucl_fast.<name>. `backward` is what keeps its inputs, and the rule.

    An operator that `waits` for the device is kept out of torch.compile's CUDA graphs.
    """
    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * waits]
    _library.define(name + schema, tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ucl_fast::{name}", shapes, lib=_library)
    if backward:
        keep, rule = backward
        torch.library.register_autograd(f"ucl_fast::{name}", rule, setup_context=keep, lib=_library)


def needs_operator(tensor: Tensor) -> bool:
    """Whether a call must go through the dispatcher, which costs more than a small kernel does."""
    return is_transformed(tensor) or tensor.requires_grad


def is_transformed(tensor: Tensor) -> bool:
    """Whether more than autograd follows the calls, and would miss a kernel's read of memory."""
    return (
        type(tensor) is not Tensor
        or is_compiling()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack() > 0
        or tensor.is_neg()
        or is_legacy_batchedtensor(tensor)
    )


def needs_reference() -> bool:
    """Under torch.func and in forward mode, which an operator's backward rule does not serve."""
    if is_compiling():
        return False
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0
