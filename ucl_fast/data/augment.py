"""Augmentation of a whole batch at once, on its device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.ops.inputs import check_count

_MAX_PAD = 512  # an eighth of the largest image


@dataclass(frozen=True)
class CropFlip:
    """Pads with black, crops back at a random place, and mirrors half of the images.

    Args:
        pad: Pixels on each side. None is an eighth of the shorter side: 4 for CIFAR.
    """

    pad: int | None = None
    flip: bool = True

    def __post_init__(self) -> None:
        if self.pad is not None and check_count(self.pad, "pad", least=0) > _MAX_PAD:
            raise ValueError(f"pad is {self.pad}; expected at most {_MAX_PAD}")

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Augments `images` (n, c, h, w), with `generator` on the same device."""
        n, _, height, width = images.shape
        pad = min(height, width) // 8 if self.pad is None else self.pad
        if pad > (most := max(16, 2 * max(height, width))):
            raise ValueError(
                f"pad is {pad}; expected at most {most}, or nearly all crops are blank"
            )
        device = images.device
        top, left = torch.randint(2 * pad + 1, (2, n, 1), generator=generator, device=device)
        rows = top + torch.arange(height, device=device)
        columns = left + torch.arange(width, device=device)
        if self.flip:
            mirrored = torch.rand(n, 1, generator=generator, device=device) < 0.5
            columns = torch.where(mirrored, columns.flip(1), columns)
        padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, pad, pad, pad, pad))
        image = torch.arange(n, device=device)[:, None, None]
        return padded[image, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
