"""Averages an encoder's feature maps or tokens to one row of features for each input."""

import torch
from torch import Tensor

from ucl_fast.detectors.core.models import can_read


def pool_features(maps: Tensor, channel_axis: int | None) -> Tensor:
    """Averages over all axes but the batch's and the channels', which is axis 1 by default."""
    if maps.ndim <= 2:
        return maps
    return maps.movedim(channel_axis or 1, 1).flatten(2).mean(2)


def check_channel_axis(
    maps: Tensor, remedy: str, inputs: Tensor | None = None, *, by_values: bool = True
) -> None:
    """Raises a ValueError unless it is safe to take axis 1 of `maps` for the channels.

    Args:
        maps: An encoder's output.
        remedy: The advice that ends the error's message.
        inputs: The encoder's inputs. Their aspect ratio tells which axes of the maps are pixels.
        by_values: Also refuse maps whose mean over the last axis is the same for all rows, as it is
            after a layer norm over the channels.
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


def _may_be_last(shape: tuple[int, ...], input_shape: tuple[int, ...]) -> bool:
    """Tells whether maps of this shape could have their channels on the last axis."""
    if len(shape) == len(input_shape) == 4:
        height, width = input_shape[2:]
        # A stride rounds each side of a map by up to a pixel.
        if abs(shape[2] * width - shape[3] * height) < min(height, width):
            return False
        if shape[1] * width == shape[2] * height:
            return True
    return len(shape) == 3 or shape[1] == shape[2] or shape[-1] > 4 * max(shape[1:-1])
