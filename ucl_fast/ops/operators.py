"""Registers operations with torch's dispatcher, for autograd, torch.compile and torch.export."""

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
    """Defines the operator `torch.ops.ucl_fast.<name>`.

    Args:
        name: The operator's name, which exported programs store.
        schema: Its arguments and results, in torch's schema language.
        run: Computes the results.
        shapes: Returns empty results of the right shapes and types, for tracing.
        backward: The function that saves the inputs, and the one that returns their gradients.
        waits: Whether it waits for the device, and so must stay out of torch.compile's CUDA graphs.
    """
    tags = [torch.Tag.pt2_compliant_tag]
    if waits:
        tags.append(torch.Tag.cudagraph_unsafe)
    _library.define(name + schema, tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ucl_fast::{name}", shapes, lib=_library)
    if backward:
        save, rule = backward
        torch.library.register_autograd(f"ucl_fast::{name}", rule, setup_context=save, lib=_library)


def needs_operator(tensor: Tensor) -> bool:
    """Returns whether a call must use the dispatcher, which costs more than a small kernel."""
    return is_transformed(tensor) or tensor.requires_grad


def is_transformed(tensor: Tensor) -> bool:
    """Returns whether a kernel must not read the tensor's memory directly.

    That is so under tracing, compilation, torch.func, forward-mode differentiation and dispatch
    modes, which would all miss the read, and for anything but a plain tensor.
    """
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
    """Returns whether torch.func or forward mode is active, which need the plain torch form."""
    if is_compiling():
        return False
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0
