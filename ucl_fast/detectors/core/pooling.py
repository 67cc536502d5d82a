"""From an encoder's feature maps or tokens to one row of features."""

import torch
from torch import Tensor

from ucl_fast.detectors.core.models import can_read


def pooled(maps: Tensor, channel_axis: int | None) -> Tensor:
    """The mean over all axes but the first and the channels', which is the second by default."""
    if maps.ndim <= 2:
        return maps
    return maps.movedim(channel_axis or 1, 1).flatten(2).mean(2)


def doubt_the_channel_axis(
    maps: Tensor, remedy: str, inputs: Tensor | None = None, *, by_values: bool = True
) -> None:
    """Raises a ValueError unless the channels can be taken to be the second axis.

    Args:
        inputs: What the maps were made of. Their sides tell which axes are the pixels.
        by_values: Also look for the mark of a layer norm over the last axis.
    """
    if maps.ndim <= 2 or torch.compiler.is_compiling() or not maps.is_floating_point():
        return
    shape = tuple(maps.shape)
    if shape[-1] == 1 or (len(shape) > 3 and shape[-1] == shape[-2]):
        return
    message = f"the features have shape {shape}, and their channels may be the last axis; {remedy}"
    if _may_be_last(shape, () if inputs is None else tuple(inputs.shape)):
        raise ValueError(message)
    if by_values and len(maps) > 1 and can_read(maps):
        values = maps.detach().float()
        if values.mean(-1).std(0).max() < 0.01 * values.std(0).mean():
            raise ValueError(f"{message}. Averaged over that axis, all rows are the same")


def _may_be_last(shape: tuple[int, ...], of_inputs: tuple[int, ...]) -> bool:
    if len(shape) == len(of_inputs) == 4:
        height, width = of_inputs[2:]
        # A stride rounds each side of a map by up to a pixel.
        if abs(shape[2] * width - shape[3] * height) < min(height, width):
            return False
        if shape[1] * width == shape[2] * height:
            return True
    return len(shape) == 3 or shape[1] == shape[2] or shape[-1] > 4 * max(shape[1:-1])
