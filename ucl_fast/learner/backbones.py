"""These functions turn the `backbone` setting into a network and the framing of its input."""

import copy
import warnings
from dataclasses import replace

import torch
from torch import Tensor, nn

from ucl_fast.data.base import Source
from ucl_fast.data.images import deep_grey
from ucl_fast.data.images.resize import Framing
from ucl_fast.detectors.core.models import evaluating
from ucl_fast.learner.settings import Settings
from ucl_fast.models import pretrained
from ucl_fast.models.network import ContiguousInput, Encoder, Network
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import InputWarning

_RESNET32_SIDE = 32


def choose_framing(settings: Settings, source: Source) -> Framing | None:
    """Returns the framing for a backbone with no preprocessing of its own, or else None.

    Arrays keep their size unless `image_size` is set.
    """
    if settings.backbone is None or settings.is_pretrained:
        return None
    channels, height, width = source.image_shape()
    side = settings.image_size
    if side is None and source.files is not None and settings.backbone == "resnet32":
        side = _RESNET32_SIDE
    stretch = side is not None or source.files is not None
    return Framing(channels, side or height, side or width, stretch=stretch)


def with_value_range(
    framing: Framing, stated: deep_grey.ValueRange | None, source: Source
) -> Framing:
    """Returns the framing with its grey scale fixed: as `stated`, or guessed from the source."""
    framing = replace(framing, adapts_ground=True, learned_from_grey=source.image_shape()[0] == 1)
    if stated is not None:
        return replace(framing, value_range=stated)
    spans = source.deep_spans()
    if guessed := deep_grey.guess_range(spans):
        warnings.warn(
            f"to fit the grey images of more than 8 bits, this learner reads {guessed[0]:g} as "
            f"black and {guessed[1]:g} as white, and will refuse images that do not fit; state "
            "another scale with value_range, or --value-range",
            InputWarning,
            stacklevel=2,
        )
    least = deep_grey.least_levels(spans, guessed)
    return replace(framing, value_range=guessed, is_range_guessed=True, least_levels=least)


def make_network(
    settings: Settings, framing: Framing | None, seed: int, *, download: bool
) -> tuple[Network, Framing | None]:
    """Returns a network with no classes, and its framing.

    A pretrained backbone brings its own framing and normalisation. For any other, the caller sets
    the encoder's mean and standard deviation.
    """
    given, method = settings.backbone, settings.method
    backbone: nn.Module
    mean, std, revision = torch.zeros(()), torch.ones(()), None
    if given is None:
        backbone = nn.Identity()
    elif settings.is_pretrained:
        loaded = pretrained.build(str(given), settings.image_size, download=download)
        backbone, framing = ContiguousInput(loaded.module), loaded.framing
        mean, std, revision = _by_channel(loaded.mean), _by_channel(loaded.std), loaded.revision
    elif isinstance(given, nn.Module):
        assert framing is not None
        backbone = ContiguousInput(_ensure_float32_input(copy.deepcopy(given), framing))
    else:
        assert framing is not None
        mirrored = getattr(settings.augment, "flip", False)
        backbone = method.make_resnet(framing.channels, seed, mirrored)
        backbone.to(memory_format=torch.channels_last)
    return Network(Encoder(backbone, mean, std, revision), method.make_head()), framing


def _ensure_float32_input(module: nn.Module, framing: Framing) -> nn.Module:
    """Returns the module, cast to float32 unless it accepts float32 input as it is.

    Casting the input instead would have SGD lose small steps, and let float16 features overflow.
    """
    tensors = [*module.parameters(), *module.buffers()]
    if all(tensor.dtype == torch.float32 for tensor in tensors if tensor.is_floating_point()):
        return module
    device = tensors[0].device
    try:
        with torch.no_grad(), no_autocast(device), evaluating(module):
            module(torch.zeros(1, *framing.shape, dtype=torch.float32, device=device))
    except (RuntimeError, ValueError):
        return module.float()
    return module


def _by_channel(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
