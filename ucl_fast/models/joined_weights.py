"""One weight matrix that shares its memory with the blocks of a head.

Each task's classes are a parameter of their own, so that a method can freeze them, and an optimiser
then leaves them alone. The blocks lie one after another in one buffer, which is the matrix.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ucl_fast.ops.operators import is_transformed

_buffers = WeakIdKeyDictionary()  # keyed by a head's first block, so a copy gets its own


class _Weights(Tensor):
    """A tensor whose `data` is assigned by copying, so that the blocks see that too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        return Tensor.detach(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        copy_weights(self, values)

    def detach(self) -> Tensor:
        return self.data.as_subclass(_Weights)  # as nn.Parameter expects

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.data.clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.data.clone().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


class _Joined(torch.autograd.Function):
    """Gives the buffer the gradient that `torch.cat` of the blocks would have."""

    @staticmethod
    def forward(context: Any, buffer: Tensor, *blocks: Tensor) -> Tensor:
        context.sizes = [len(block) for block in blocks]
        return buffer.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(context.sizes)


def copy_weights(weights: Tensor, values: Tensor) -> None:
    """Overwrites the weights in place, or raises a ValueError if the shapes differ."""
    if values.shape != weights.shape:
        raise ValueError(
            f"the weights have shape {tuple(weights.shape)}, not {tuple(values.shape)}"
        )
    weights.data.copy_(values.data)


def joined_weights(blocks: Sequence[Tensor]) -> Tensor:
    """Returns the blocks' rows as one matrix. A traced or transformed model gets a copy."""
    if not blocks or is_transformed(blocks[0].detach()):
        return torch.cat(list(blocks))
    if len(blocks) == 1:
        return blocks[0]
    buffer = _buffers.get(blocks[0])
    if buffer is None or not _is_backed_by(buffer, blocks):
        buffer = _buffers[blocks[0]] = _move_to_one_buffer(blocks)
    has_gradient = torch.is_grad_enabled() and any(block.requires_grad for block in blocks)
    joined: Tensor = _Joined.apply(buffer, *blocks) if has_gradient else buffer
    return joined.as_subclass(_Weights)


def _is_backed_by(buffer: Tensor, blocks: Sequence[Tensor]) -> bool:
    """Returns whether the blocks still lie one after another in exactly this buffer."""
    end = buffer.data_ptr()
    for block in blocks:
        if block.data_ptr() != end or not block.is_contiguous():
            return False
        end += block.nbytes
    return end == buffer.data_ptr() + buffer.nbytes


@torch.inference_mode(False)
def _move_to_one_buffer(blocks: Sequence[Tensor]) -> Tensor:
    """Moves the blocks into a new buffer. Each has a storage of its own, as file formats expect."""
    buffer, start = torch.cat([block.detach() for block in blocks]), 0
    for block in blocks:
        storage = buffer.untyped_storage()[start : (start := start + block.nbytes)]
        block.data = buffer.new_empty(0).set_(storage, 0, block.shape, buffer.stride())
    return buffer
