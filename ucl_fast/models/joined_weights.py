"""One matrix over the blocks of a head, which shares their memory.

Each task's classes are a parameter of their own, so that a method can freeze them, and an optimiser
then leaves them alone. The blocks lie one after another in one buffer, which is the matrix.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ucl_fast.ops.operators import is_transformed


class _Weights(Tensor):
    """A tensor whose `data` is assigned by copying, so that the blocks see that too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError(
                f"the weights have shape {tuple(self.shape)}; got {tuple(values.shape)}"
            )
        self.detach().copy_(values.detach())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


class _Joined(torch.autograd.Function):
    """Gives the buffer's rows the gradient that `torch.cat` of the blocks would have."""

    @staticmethod
    def forward(context: Any, *blocks: Tensor) -> Tensor:
        context.sizes = [len(block) for block in blocks]
        return _buffer_of(blocks).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.split(context.sizes)


def joined_weights(blocks: Sequence[Tensor]) -> Tensor:
    """Returns the blocks' rows as one matrix. A traced or transformed model gets a copy."""
    if not blocks or is_transformed(blocks[0].detach()):
        return torch.cat(list(blocks))
    if len(blocks) == 1:
        return blocks[0]
    if not _are_adjacent(blocks):
        with torch.inference_mode(False):
            buffer = torch.cat([block.detach() for block in blocks])
            for block, rows in zip(blocks, buffer.split([*map(len, blocks)]), strict=True):
                block.data = rows
    has_gradient = torch.is_grad_enabled() and any(block.requires_grad for block in blocks)
    joined: Tensor = _Joined.apply(*blocks) if has_gradient else _buffer_of(blocks)
    return joined.as_subclass(_Weights)


def _are_adjacent(blocks: Sequence[Tensor]) -> bool:
    first = blocks[0]
    end = first.data_ptr()
    for block in blocks:
        if block.data_ptr() != end or not block.is_contiguous():
            return False
        end += block.nbytes
    return end <= first.untyped_storage().data_ptr() + first.untyped_storage().nbytes()


def _buffer_of(blocks: Sequence[Tensor]) -> Tensor:
    shape = sum(map(len, blocks)), *blocks[0].shape[1:]
    return blocks[0].detach().as_strided(shape, blocks[0].stride())
