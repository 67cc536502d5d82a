"""Checks arrays of images and embeddings, and converts them to the forms that a learner holds."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.ops.inputs import Array, as_tensor, not_finite_error

_EXPECTED = "uint8 (n, h, w, c) or (n, h, w), or float (n, c, h, w) in [0, 1]"
MAX_CHANNELS = 4
# A filter may leave floats this far past 0 and 1. They are then clipped.
OVERSHOOT = 0.02
_ROUNDING = 1e-5


def as_images(value: Array, name: str = "images", rows: slice = slice(None)) -> Tensor:
    """Returns these rows of the images as (n, c, h, w), in their own type: uint8 or a float.

    Raises:
        ValueError: If the array is not in a default layout, or floats lie well outside [0, 1].
    """
    tensor = as_tensor(value, name).detach()
    images = None
    if tensor.dtype == torch.uint8 and tensor.ndim in (3, 4):
        images = tensor[:, None] if tensor.ndim == 3 else tensor.permute(0, 3, 1, 2)
    elif tensor.is_floating_point() and tensor.ndim == 4:
        images = tensor
    if images is None or images.shape[1] > MAX_CHANNELS or 0 in images.shape[1:]:
        raise ValueError(
            f"{name} is {str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}; "
            f"expected {_EXPECTED}, with 1 to {MAX_CHANNELS} channels. For one image, give "
            "x[None]; for another layout or range, ImageArray(x, channels=, value_range=)"
        )
    images = images[rows]
    if images.is_floating_point() and len(images):
        low, high = images.amin((1, 2, 3)), images.amax((1, 2, 3))
        outside = ~((low >= -OVERSHOOT) & (high <= 1 + OVERSHOOT))
        if outside.any():
            index = int(outside.nonzero()[0])
            raise ValueError(
                f"{name}[{(rows.start or 0) + index}] has values from {low[index]:g} to "
                f"{high[index]:g}; expected floats in [0, 1], not yet normalised"
            )
        # Rounding alone is left as it is, since the ids of stored rows hash those very values.
        if (overshoots := (low < -_ROUNDING) | (high > 1 + _ROUNDING)).any():
            return torch.where(overshoots[:, None, None, None], images.clamp(0, 1), images)
    return images


def as_embeddings(value: Array, name: str, rows: slice = slice(None)) -> Tensor:
    """Returns these rows of the embeddings (n, d) in float32.

    Raises:
        ValueError: If the shape is wrong, or a row is not finite or does not fit float32.
    """
    tensor = as_tensor(value, name).detach()
    if tensor.ndim != 2 or tensor.shape[1] == 0 or tensor.is_complex():
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; a learner with no backbone expects real "
            "embeddings (n, d)"
        )
    embeddings = tensor[rows].float()
    if tensor.dtype == torch.float64 and len(embeddings):
        sizes = tensor[rows].abs().amax(1)
        out_of_range = sizes.isfinite() & (sizes > 0) & ((sizes < 1e-35) | (sizes > 3e38))
        if out_of_range.any():
            raise ValueError(
                f"{name} has a row of values around {float(sizes[out_of_range][0]):.0e}, which "
                "float32 cannot hold; scale the embeddings"
            )
    if (bad := ~embeddings.isfinite().all(1)).any():
        raise not_finite_error(name, (rows.start or 0) + int(bad.nonzero()[0]), tensor.shape)
    return embeddings


def to_float(images: Tensor) -> Tensor:
    """Returns a copy of a batch (n, c, h, w) as float32 in [0, 1], channels last in memory."""
    batch = torch.empty_like(images, dtype=torch.float32, memory_format=torch.channels_last)
    batch.copy_(images)
    return batch.div_(255) if images.dtype == torch.uint8 else batch


def thumbnails(images: Tensor) -> Tensor:
    """Returns each image as one row of pixels, averaged down to at most 16 x 16, on the CPU."""
    size = min(16, images.shape[2]), min(16, images.shape[3])
    small = (F.adaptive_avg_pool2d(to_float(part.cpu()), size) for part in images.split(256))
    return torch.cat([part.flatten(1) for part in small])


def channel_statistics(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each channel's mean and standard deviation, (c, 1, 1). A deviation of 0 becomes 1."""
    sums = []
    for batch in batches:
        values = to_float(batch).cpu().double().transpose(0, 1).flatten(1)
        count = torch.full_like(values[:, 0], values.shape[1])
        sums.append(torch.stack([values.sum(1), values.square().sum(1), count]))
    total, squares, count = torch.stack(sums).sum(0)[:, :, None, None]
    mean = total / count
    deviation = (squares / count - mean.square()).clamp_min(0).sqrt()
    return mean.float(), torch.where(deviation > 1e-6, deviation, 1).float()
