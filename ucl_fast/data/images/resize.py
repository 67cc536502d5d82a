"""Brings images of any size to the one that a backbone takes."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.data.images.decoding import Decoding

MAX_SIDE = 4096
LONGEST = 64  # times the shorter side: a longer strip is cut before it is scaled


def check_value_range(given: Any) -> tuple[float, float] | None:
    if given is None:
        return None
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        raise TypeError(f"value_range is {given!r}; expected two numbers") from None
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"value_range is {given!r}; expected black, and a higher white")
    return low, high


@dataclass(frozen=True)
class Framing(Decoding):
    """Scales an image until it covers the frame, and keeps its centre.

    Args:
        crop: The share of the scaled image's shorter side that the frame takes.
        stretch: Whether arrays of another size are scaled, as files always are, or refused.
        transform: A library's own transform that does the work: "torchvision", or timm's "center",
            "squash" or "border".
        border: The colour, from 0 to 1, that "border" fills with.
        learned_from_grey: Whether the first task was grey arrays, so that (3, h, w) is three more.
    """

    channels: int
    height: int
    width: int
    crop: float = 1.0
    interpolation: str = "bilinear"
    stretch: bool = True
    transform: str | None = None
    border: tuple[float, ...] | None = None
    learned_from_grey: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def tile(self, side: int) -> "Framing":
        """Returns the framing of square previews, which are decoded as this one decodes."""
        return replace(
            self,
            height=side,
            width=side,
            crop=1.0,
            interpolation="bicubic",
            stretch=True,
            transform=None,
            is_strict=False,
        )

    def __call__(self, images: Tensor) -> Tensor:
        """(n, c, h, w) on any device, uint8 or floats in [0, 1], in the same type."""
        images = self._coloured(images)
        if self.transform:
            return self._transformed(images)
        height, width = images.shape[2:]
        scale = max(self.height / height, self.width / width) / self.crop
        if scale != 1:
            # A long strip would grow huge if it were scaled whole.
            longest = [round(2 * max(self.height, self.width) / scale) + 8] * 2
            images = _centre(images, *map(min, longest, (height, width)))
            size = [int(side * scale + 1e-6) for side in images.shape[2:]]
            images = self._resized(images, size)
        return _centre(images, self.height, self.width)

    def _transformed(self, images: Tensor) -> Tensor:
        """8-bit images go through it as PIL's, as when the weights were evaluated."""
        from torchvision.transforms.functional import to_pil_image

        if not len(images):
            return images.new_empty(0, *self.shape)
        if self.transform in ("center", "torchvision"):
            longest = LONGEST * min(images.shape[2:])
            images = _centre(images, *(min(side, longest) for side in images.shape[2:]))
        steps = _steps(self)
        if images.dtype == torch.uint8:
            return torch.stack([steps(to_pil_image(image)) for image in images.cpu()])
        if self.transform == "border":  # whose colour only PIL's images take
            return self._transformed((images * 255).round().byte()) / 255
        resized: Tensor = steps(images.float())
        return resized.clamp(0, 1)

    def _coloured(self, images: Tensor) -> Tensor:
        channels = images.shape[1]
        if channels == self.channels:
            return images
        if (channels, self.channels) == (1, 3):
            return images.expand(-1, 3, -1, -1)
        if (channels, self.channels) == (3, 1):
            luma = torch.tensor([0.299, 0.587, 0.114], device=images.device)[:, None, None]
            grey = (images * luma).sum(1, keepdim=True)
            return grey.round().byte() if images.dtype == torch.uint8 else grey.clamp(0, 1)
        raise ValueError(f"images has {channels} channels; the backbone takes {self.channels}")

    def _resized(self, images: Tensor, size: list[int]) -> Tensor:
        if images.dtype == torch.uint8:  # which only the CPU resizes, with Pillow's rounding
            return F.interpolate(images.cpu(), size, mode=self.interpolation, antialias=True)
        resized: Tensor = F.interpolate(
            images.float(), size, mode=self.interpolation, antialias=True
        )
        return resized.clamp(0, 1)


@functools.cache
def _steps(framing: Framing) -> Any:
    from torchvision.transforms import v2

    size = framing.height, framing.width
    if framing.transform == "torchvision":
        resize = v2.Resize(
            round(size[0] / framing.crop), v2.InterpolationMode(framing.interpolation)
        )
        return v2.Compose([resize, v2.CenterCrop(size), v2.PILToTensor()])
    from timm.data.transforms_factory import transforms_imagenet_eval

    return transforms_imagenet_eval(
        size, framing.crop, framing.transform, interpolation=framing.interpolation,
        mean=framing.border or (0,), normalize=False,
    )  # fmt: skip


def _centre(images: Tensor, height: int, width: int) -> Tensor:
    top, left = round((images.shape[2] - height) / 2), round((images.shape[3] - width) / 2)
    return images[:, :, top : top + height, left : left + width]
