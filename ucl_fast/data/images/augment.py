"""Augmentation of a whole batch at once, on its device."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.data.images.per_image_transform import PerImage
from ucl_fast.ops.inputs import check_count

_MAX_PAD = 512  # an eighth of the largest image
_GENERATOR = re.compile(r"gen|rng|random|^g$|^_", re.IGNORECASE)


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


def for_batches(augment: Callable[..., Any]) -> Callable[[Tensor, torch.Generator], Tensor]:
    """Returns a function of (batch, generator) as it is, and makes one of any other."""
    if isinstance(augment, type):
        raise TypeError(f"augment is the class {augment.__name__}; expected an instance of it")
    return augment if _takes_a_generator(augment) else PerImage(augment)


def _takes_a_generator(augment: Callable[..., Any]) -> bool:
    """A second parameter that has a default counts only if its name or its type says so."""
    if any(kind.__module__.startswith("torchvision.") for kind in type(augment).__mro__):
        return False  # v2's transforms take any number of inputs
    try:
        signature = inspect.signature(
            augment.forward if isinstance(augment, nn.Module) else augment
        )
        bound = signature.bind("batch", "generator")
    except (TypeError, ValueError):
        return False
    second = signature.parameters[[*bound.arguments][-1]]
    is_named = _GENERATOR.search(second.name) or "Generator" in str(second.annotation)
    return second.default is second.empty or bool(is_named)
