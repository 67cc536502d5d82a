"""Scales and crops images of any size inside the graph, as a pretrained backbone needs.

Pillow scales 8-bit images in integers: it uses weights of 22 bits, works on one axis at a time, and
rounds to 8 bits after each. Float64 holds those sums exactly, so the graph gives the same pixels as
Pillow.
"""

import functools
import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ucl_fast.data.images.resize import MAX_ASPECT_RATIO, Framing

_FIXED_POINT_ONE = float(1 << 22)
_FILTER_RADIUS = {"bilinear": 1, "bicubic": 2}  # These are in pixels of the coarser image.


def can_scale(framing: Framing) -> bool:
    """Tells whether the graph can reproduce this framing's scaling and cropping."""
    is_square = framing.height == framing.width
    transforms = ("torchvision", "center", "squash") if is_square else ("squash",)
    return (
        framing.transform in transforms
        and framing.interpolation in _FILTER_RADIUS
        and framing.crop <= 1
    )


def scaled_size(framing: Framing) -> tuple[int, int]:
    """Returns the height and width that an image is scaled to cover, before it is cropped."""
    to_integer = round if framing.transform == "torchvision" else math.floor
    return to_integer(framing.height / framing.crop), to_integer(framing.width / framing.crop)


def resize_and_crop(images: Tensor, framing: Framing) -> Tensor:
    """Brings uint8 images (n, h, w, c) to the frame's size, as whole numbers in float64."""
    sides = [torch.full((), side, dtype=torch.int64).double() for side in images.shape[1:3]]
    shorter, squash = sides[0].minimum(sides[1]), framing.transform == "squash"
    used = sides if squash else [side.minimum(MAX_ASPECT_RATIO * shorter) for side in sides]
    scaled = [
        torch.full_like(length, target) if squash else (target * length / shorter).floor()
        for length, target in zip(used, scaled_size(framing), strict=True)
    ]

    def resize_axes(axes: tuple[int, int], is_wanted: Tensor) -> Tensor:
        result = images
        for axis in axes:
            kept = framing.shape[1 + axis]
            places, weights = _filter_weights(
                used[axis], scaled[axis], kept, framing.interpolation, is_wanted
            )
            places = (places + ((sides[axis] - used[axis]) / 2).round()).long().to(images.device)
            lines = result.movedim(1 + axis, 0)
            sums = weights.to(images.device)[:, None] @ lines.flatten(1)[places].double()
            levels = (sums / _FIXED_POINT_ONE + 0.5).floor().clamp(0, 255)
            result = levels.reshape(kept, *lines.shape[1:]).movedim(0, 1 + axis)
        return result

    if not _pillow_may_start_with_the_height():
        return resize_axes((1, 0), torch.tensor(True))
    is_tall = used[0] - scaled[0] > 2 * (used[1] - scaled[1]).clamp_min(0)
    both = resize_axes((0, 1), is_tall), resize_axes((1, 0), ~is_tall)
    return torch.where(is_tall.to(images.device), *both)


@functools.cache
def _pillow_may_start_with_the_height() -> bool:
    """Tells whether the installed Pillow ever scales the height before the width.

    Its later releases do so where the height loses over twice as many pixels as the width.
    """
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 20), dtype=np.uint8))
    return image.resize((15, 20)).tobytes() != image.resize((15, 60)).resize((15, 20)).tobytes()


def _filter_weights(
    length: Tensor, scaled: Tensor, kept: int, interpolation: str, is_wanted: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the source pixels and the weights of the `kept` central pixels of a scaled line.

    A graph computes both sides of a choice, so the side that is not wanted sums only two pixels.
    """
    step = length / scaled
    width = step.clamp_min(1)
    first = ((scaled - kept) / 2).round()
    centres = ((torch.arange(kept).double() + first + 0.5) * step)[:, None]
    starts = (centres - _FILTER_RADIUS[interpolation] * width + 0.5).floor().clamp_min(0)
    ends = (centres + _FILTER_RADIUS[interpolation] * width + 0.5).floor().minimum(length)
    count = ((ends - starts).max() * is_wanted).clamp_min(2).long().item()
    torch._check(count >= 2)
    places = starts + torch.arange(count).double()
    x = ((places - centres + 0.5) / width).abs()
    if interpolation == "bilinear":
        weights = (1 - x).clamp_min(0)
    else:  # This is Keys' cubic, with a = -0.5.
        outer = (((x - 5) * x + 8) * x - 4) * -0.5 * (x < 2)
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
    weights = weights * (places < ends)
    weights = weights / weights.sum(1, keepdim=True)
    return places.minimum(length - 1), weights.sign() * (
        weights.abs() * _FIXED_POINT_ONE + 0.5
    ).floor()
