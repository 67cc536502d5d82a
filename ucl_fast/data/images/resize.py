"""Scales and crops images of any size to the one that a backbone takes."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.data.images.decoding import Decoding

MAX_SIDE = 4096
# An image longer than this many times its shorter side is cropped before it is scaled.
MAX_ASPECT_RATIO = 64


def check_value_range(value: Any) -> tuple[float, float] | None:
    """Returns the values of black and white as two rising finite floats, or None for None."""
    if value is None:
        return None
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        raise TypeError(f"value_range is {value!r}; expected two numbers") from None
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"value_range is {value!r}; expected black, and a higher white")
    return low, high


@dataclass(frozen=True)
class Framing(Decoding):
    """The preprocessing that brings images to a backbone's input size, called the frame.

    Calling it scales each image until it covers the frame, and crops the centre. As a `Decoding`,
    it also says how files become pixels. A saved learner stores the fields by name.

    Attributes:
        channels: The frame's channels. Grey and RGB are converted to each other.
        height: The frame's height in pixels.
        width: The frame's width in pixels.
        crop: The share of the scaled image's shorter side that the frame takes.
        interpolation: The mode of resampling, such as "bilinear" or "bicubic".
        stretch: Whether arrays of another size are scaled, as files always are, or refused.
        transform: The library transform that does the work instead, if any: "torchvision", or
            timm's "center", "squash" or "border".
        border: The colour, from 0 to 1, that "border" fills with.
        learned_from_grey: Whether the first task was grey arrays. If so, an array (3, h, w) is read
            as three grey images, and not refused as ambiguous.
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

    def for_previews(self, side: int) -> "Framing":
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
        """Returns images (n, c, h, w), uint8 or floats in [0, 1], at the frame's size."""
        images = self.match_channels(images)
        if self.transform:
            return self._apply_library_transform(images)
        height, width = images.shape[2:]
        scale = max(self.height / height, self.width / width) / self.crop
        if scale != 1:
            # A long strip would grow huge if it were scaled whole.
            longest = [round(2 * max(self.height, self.width) / scale) + 8] * 2
            images = _crop_centre(images, *map(min, longest, (height, width)))
            size = [int(side * scale + 1e-6) for side in images.shape[2:]]
            images = self._resize(images, size)
        return _crop_centre(images, self.height, self.width)

    def _apply_library_transform(self, images: Tensor) -> Tensor:
        """Frames images by the library's own transform.

        8-bit images go through it as PIL images, as they did when the weights were evaluated.
        """
        from torchvision.transforms.functional import to_pil_image

        if not len(images):
            return images.new_empty(0, *self.shape)
        if self.transform in ("center", "torchvision"):
            longest = MAX_ASPECT_RATIO * min(images.shape[2:])
            images = _crop_centre(images, *(min(side, longest) for side in images.shape[2:]))
        steps = _library_transform(self)
        if images.dtype == torch.uint8:
            return torch.stack([steps(to_pil_image(image)) for image in images.cpu()])
        if self.transform == "border":  # The border's colour works only on PIL images.
            return self._apply_library_transform((images * 255).round().byte()) / 255
        resized: Tensor = steps(images.float())
        return resized.clamp(0, 1)

    def match_channels(self, images: Tensor) -> Tensor:
        """Converts grey to RGB, or RGB to grey, to match the frame's channels."""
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

    def _resize(self, images: Tensor, size: list[int]) -> Tensor:
        if images.dtype == torch.uint8:  # Only the CPU resizes uint8, and it rounds as Pillow does.
            return F.interpolate(images.cpu(), size, mode=self.interpolation, antialias=True)
        resized: Tensor = F.interpolate(
            images.float(), size, mode=self.interpolation, antialias=True
        )
        return resized.clamp(0, 1)


@functools.cache
def _library_transform(framing: Framing) -> Any:
    """Builds torchvision's or timm's evaluation transform, without its normalisation."""
    from torchvision.transforms import v2

    size = framing.height, framing.width
    if framing.transform == "torchvision":
        resize = v2.Resize(
            round(size[0] / framing.crop), v2.InterpolationMode(framing.interpolation)
        )
        return v2.Compose([resize, v2.CenterCrop(size), v2.PILToTensor()])
    from timm.data.transforms_factory import transforms_imagenet_eval

    return transforms_imagenet_eval(
        size,
        framing.crop,
        framing.transform,
        interpolation=framing.interpolation,
        mean=framing.border or (0,),
        normalize=False,
    )


def _crop_centre(images: Tensor, height: int, width: int) -> Tensor:
    top, left = round((images.shape[2] - height) / 2), round((images.shape[3] - width) / 2)
    return images[:, :, top : top + height, left : left + width]
