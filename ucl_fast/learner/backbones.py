"""From the `backbone` setting to a network, and to the size of image that it takes."""

import copy
import warnings
from dataclasses import replace

import torch
from torch import Tensor, nn

from ucl_fast.data.decoding import ValueRange
from ucl_fast.data.framing import Framing
from ucl_fast.data.source import Source
from ucl_fast.learner.settings import Settings
from ucl_fast.models import pretrained
from ucl_fast.models.network import ContiguousInput, Encoder, Network
from ucl_fast.ops.inputs import InputWarning

_RESNET32_SIDE = 32


def first_framing(settings: Settings, source: Source) -> Framing | None:
    """For a backbone with no preprocessing of its own. Arrays keep their size unless told."""
    if settings.backbone is None or settings.is_pretrained:
        return None
    channels, height, width = source.image_shape()
    side = settings.image_size
    if side is None and source.files is not None and settings.backbone == "resnet32":
        side = _RESNET32_SIDE
    stretch = side is not None or source.files is not None
    return Framing(channels, side or height, side or width, stretch=stretch)


def with_value_range(framing: Framing, stated: ValueRange | None, source: Source) -> Framing:
    """Fixes one scale for all of a learner's deep grey images: the fewest bits that hold these."""
    if stated is None and (top := source.deepest()) is not None and 0 < top < 1 << 15:
        stated = 0.0, 2.0 ** max(8, int(top).bit_length()) - 1
        warnings.warn(
            f"the 16-bit images reach {top:g}, so this learner reads 0 as black and {stated[1]:g} "
            "as white; state another scale with value_range, or --value-range",
            InputWarning,
            stacklevel=2,
        )
    return replace(framing, value_range=stated)


def make_network(
    settings: Settings, framing: Framing | None, seed: int, *, download: bool
) -> tuple[Network, Framing | None]:
    """A network with no classes. Only a pretrained one knows how to normalise its input."""
    given, method = settings.backbone, settings.method
    backbone: nn.Module
    mean, std, revision = torch.zeros(()), torch.ones(()), None
    if given is None:
        backbone = nn.Identity()
    elif settings.is_pretrained:
        found = pretrained.build(str(given), settings.image_size, download=download)
        backbone, framing = ContiguousInput(found.module), found.framing
        mean, std, revision = _by_channel(found.mean), _by_channel(found.std), found.revision
    elif isinstance(given, nn.Module):
        backbone = ContiguousInput(copy.deepcopy(given))
    else:
        assert framing is not None
        mirrored = getattr(settings.augment, "flip", False)
        backbone = method.make_resnet(framing.channels, seed, mirrored)
        backbone.to(memory_format=torch.channels_last)
    return Network(Encoder(backbone, mean, std, revision), method.make_head()), framing


def _by_channel(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
