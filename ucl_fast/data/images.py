"""Images as users give them, and as the learner holds them."""

import torch
from torch import Tensor

from ucl_fast.ops.inputs import Array, as_tensor, row_blocks

_EXPECTED = "uint8 (n, h, w, c) or (n, h, w), or float (n, c, h, w) in [0, 1]"
_MAX_CHANNELS = 4


def as_images(value: Array, name: str = "images") -> Tensor:
    """A view of the images as (n, c, h, w), in their own type: uint8 or a float."""
    given = as_tensor(value, name).detach()
    images = None
    if given.dtype == torch.uint8 and given.ndim in (3, 4):
        images = given[:, None] if given.ndim == 3 else given.permute(0, 3, 1, 2)
    elif given.is_floating_point() and given.ndim == 4:
        images = given
    if images is None or images.shape[1] > _MAX_CHANNELS or 0 in images.shape[1:]:
        raise ValueError(
            f"{name} is {str(given.dtype).removeprefix('torch.')} of shape {tuple(given.shape)}; "
            f"expected {_EXPECTED}, with 1 to {_MAX_CHANNELS} channels"
        )
    if images.is_floating_point() and len(images):
        low, high = images.amin((1, 2, 3)), images.amax((1, 2, 3))
        outside = ~((low >= -1e-5) & (high <= 1 + 1e-5))  # resizing rounds a little past the ends
        if outside.any():
            index = int(outside.nonzero()[0])
            raise ValueError(
                f"{name}[{index}] has values from {low[index]:g} to {high[index]:g}; expected "
                "floats in [0, 1], not yet normalised"
            )
    return images


def to_float(images: Tensor) -> Tensor:
    """A batch (n, c, h, w) as float32 in [0, 1], channels last in memory, always a copy."""
    batch = torch.empty_like(images, dtype=torch.float32, memory_format=torch.channels_last)
    batch.copy_(images)
    return batch.div_(255) if images.dtype == torch.uint8 else batch


def channel_statistics(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation. A constant channel gets a deviation of 1."""
    sums = torch.zeros(2, images.shape[1], dtype=torch.float64)
    for rows in row_blocks(len(images), images[0].numel()):
        block = to_float(images[rows]).cpu().double()
        sums += torch.stack([block.sum((0, 2, 3)), block.square().sum((0, 2, 3))])
    mean, mean_square = sums / images[:, 0].numel()
    deviation = (mean_square - mean.square()).clamp_min(0).sqrt()
    return mean.float(), torch.where(deviation > 1e-6, deviation, 1).float()
