"""From an encoder's feature maps or tokens to one row of features."""

import warnings

import torch
from torch import Tensor

from ucl_fast.ops.inputs import InputWarning


def pooled(maps: Tensor, channel_axis: int | None) -> Tensor:
    """The mean over all axes but the first and the channels', which is the second by default."""
    if maps.ndim <= 2:
        return maps
    return maps.movedim(channel_axis or 1, 1).flatten(2).mean(2)


def doubt_the_channel_axis(maps: Tensor, remedy: str) -> None:
    """Speaks up if the channels, taken to be the second axis, look like the last one."""
    if maps.ndim <= 2 or torch.compiler.is_compiling() or not maps.is_floating_point():
        return
    shape = tuple(maps.shape)
    is_square = len(shape) > 3 and shape[-1] == shape[-2]
    if is_square or shape[-1] == 1 or (maps.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    message = f"the features have shape {shape}, and their channels may be the last axis; {remedy}"
    values = maps.detach().float()
    if len(maps) > 1 and values.mean(-1).std(0).max() < 0.01 * values.std(0).mean():
        raise ValueError(f"{message}. Averaged over that axis, all rows are the same")
    if len(shape) == 3 or shape[1] == shape[2] or shape[-1] > 4 * max(shape[1:-1]):
        warnings.warn(f"{message}. They are taken to be the second", InputWarning, stacklevel=3)
