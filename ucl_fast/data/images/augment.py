"""Augments a whole batch of images at once, on its device."""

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

# This is an eighth of the largest image's side.
_MAX_PAD = 512
_GENERATOR_NAME = re.compile(r"gen|rng|random|^g$|^_", re.IGNORECASE)


@dataclass(frozen=True)
class CropFlip:
    """An augmentation that pads with black, crops back at a random place, and mirrors at random.

    Args:
        pad: The pixels added on each side, at most 512. None is an eighth of the shorter side,
            which is 4 for CIFAR.
        flip: Whether each image is mirrored left to right with probability one half.

    Raises:
        ValueError: If `pad` is negative or over 512.
        TypeError: If `pad` is not an integer.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> augment = uf.CropFlip(pad=2, flip=False)
        >>> augment(torch.ones(8, 3, 16, 16), torch.Generator()).shape
        torch.Size([8, 3, 16, 16])
    """

    pad: int | None = None
    flip: bool = True

    def __post_init__(self) -> None:
        if self.pad is not None and check_count(self.pad, "pad", least=0) > _MAX_PAD:
            raise ValueError(f"pad is {self.pad}; expected at most {_MAX_PAD}")

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Augments each image of a batch with its own random draw.

        Args:
            images: The batch (n, c, h, w).
            generator: The source of randomness, on the same device.

        Returns:
            A new batch of the same shape.

        Raises:
            ValueError: If `pad` is over both 16 and twice the longer side, so that nearly all crops
                would be blank.
        """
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


def as_batch_augmentation(
    augment: Callable[..., Any],
) -> Callable[[Tensor, torch.Generator], Tensor]:
    """Returns a function of (batch, generator) as it is, and wraps a transform of one image."""
    if isinstance(augment, type):
        raise TypeError(f"augment is the class {augment.__name__}; expected an instance of it")
    return augment if _takes_a_generator(augment) else PerImage(augment)


def _takes_a_generator(augment: Callable[..., Any]) -> bool:
    """Returns whether a function takes (batch, generator), and not one image.

    A second parameter that has a default counts only if its name or its annotation says so.
    """
    if any(kind.__module__.startswith("torchvision.") for kind in type(augment).__mro__):
        return False  # A v2 transform takes any number of inputs, but none is a generator.
    try:
        signature = inspect.signature(
            augment.forward if isinstance(augment, nn.Module) else augment
        )
        bound = signature.bind("batch", "generator")
    except (TypeError, ValueError):
        return False
    second = signature.parameters[[*bound.arguments][-1]]
    is_named = _GENERATOR_NAME.search(second.name) or "Generator" in str(second.annotation)
    return second.default is second.empty or bool(is_named)
