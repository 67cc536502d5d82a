"""Brings images of any size to the one that a backbone takes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Framing:
    """Scales an image until it covers the frame, and keeps its centre.

    Args:
        crop: The share of the scaled image's shorter side that the frame takes.
        stretch: Whether arrays of another size are scaled, as files always are, or refused.
    """

    channels: int
    height: int
    width: int
    crop: float = 1.0
    interpolation: str = "bilinear"
    stretch: bool = True

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def __call__(self, images: Tensor) -> Tensor:
        """(n, c, h, w) on the CPU or a card, uint8 or floats in [0, 1], in the same type."""
        images = self._coloured(images)
        height, width = images.shape[2:]
        scale = max(self.height / height, self.width / width) / self.crop
        if scale != 1:
            # A long strip would grow huge if it were scaled whole.
            longest = [round(2 * max(self.height, self.width) / scale) + 8] * 2
            images = _centre(images, *map(min, longest, (height, width)))
            size = [int(side * scale + 1e-6) for side in images.shape[2:]]
            images = self._resized(images, size)
        return _centre(images, self.height, self.width)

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


def _centre(images: Tensor, height: int, width: int) -> Tensor:
    top, left = round((images.shape[2] - height) / 2), round((images.shape[3] - width) / 2)
    return images[:, :, top : top + height, left : left + width]
