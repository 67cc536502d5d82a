"""This module fits a simple change of camera or light between two image sets, and applies it.

Images are floats (n, c, h, w) in [0, 1], on the CPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_NOTICEABLE = 1.2  # Sharpness, light, contrast or colour has changed if it differs by this factor.
_BORDER = 8  # The border's width is the image's side divided by this.
_LEVELS = np.linspace(0.02, 0.98, 33)
_GAMMAS = 2 ** np.linspace(-1, 1, 9)
_TINY = 1e-3


class MatchedImages(NamedTuple):
    """This holds images that were blurred or relit to match a group of others."""

    images: Tensor
    changes: list[str]
    """Each change that was made has a phrase here. With none, the images are as they were."""


def imitate_conditions(images: Tensor, group: Tensor) -> MatchedImages:
    """Returns the images as blurred as the group, and in the light of the group's borders."""
    changes = []
    if (_sharpness(images) > _NOTICEABLE * _sharpness(group)).any():
        images, changes = _match_blur(images, group), ["blur"]
    relight = _fit_light(images, group)
    relit, grey = relight(images), images.mean(1, keepdim=True)
    lighting = _describe_lighting(grey, relight(grey))
    # Light that lacks a colour lacks it in the highlights too. Coloured objects leave those white.
    if not lighting or (_highlights(group) > _NOTICEABLE * _highlights(relit)).any():
        return MatchedImages(images, changes)
    return MatchedImages(relit, changes + lighting)


def _sharpness(images: Tensor) -> Tensor:
    """Returns the median ratio of fine to coarse detail, down and across. Light leaves it alone."""
    grey, ratios = images.mean(1), []
    for lines in (grey.mT, grey):
        length = lines.shape[2]
        # Over a shorter lag, rounding to 8 bits passes for detail.
        fine = max(1, round(length / 28))
        details = [
            (lines[..., 2 * lag :] + lines[..., : -2 * lag] - 2 * lines[..., lag:-lag])
            .flatten(1)
            .norm(dim=1)
            for lag in (fine, max(1, min(4 * fine, length // 3)))
        ]
        ratios.append(((details[0] + _TINY) / (details[1] + _TINY)).median())
    return torch.stack(ratios)


def _match_blur(images: Tensor, group: Tensor) -> Tensor:
    """Finds a Gaussian's width along each axis by bisection, so that motion is matched too."""
    target, low, high = _sharpness(group), torch.zeros(2), torch.tensor(images.shape[2:]) / 10
    grey = images.mean(1, keepdim=True)
    for _ in range(7):
        sigmas = (low + high) / 2
        is_sharper = _sharpness((_blur(grey, sigmas) * 255).round() / 255) > target
        low, high = sigmas.where(is_sharper, low), high.where(is_sharper, sigmas)
    return _blur(images, (low + high) / 2)


def _blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Blurs by two products, which cost the same however wide the Gaussian is."""

    def weights(side: int, sigma: Tensor) -> Tensor:
        places = torch.arange(side) / sigma
        return F.softmax(-((places[:, None] - places) ** 2) / 2, dim=1).to(images.dtype)

    down, across = map(weights, images.shape[2:], sigmas)
    return down @ images @ across.T


def _fit_light(images: Tensor, group: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns the curve gain * x ** gamma + offset, with a gain for each channel.

    The curve is fitted to the borders, since light changes the background too, and an object of
    another colour does not. A freer curve could paint one kind of object as another.
    """
    actual, wanted = _border_quantiles(images), _border_quantiles(group)
    is_unclipped = (wanted > 0.01) & (wanted < 0.99)
    fits = []
    for gamma in _GAMMAS.tolist():
        terms = np.dstack(
            [actual[..., None] ** gamma * np.eye(actual.shape[1]), np.ones_like(actual)]
        )
        weights = np.linalg.lstsq(terms[is_unclipped], wanted[is_unclipped], rcond=None)[0]
        error = np.square((terms @ weights).clip(0, 1) - wanted).sum()
        fits.append((error, gamma, weights.tolist()))
    _, gamma, (*gains, offset) = min(fits)
    return lambda x: (x.new_tensor(gains)[:, None, None] * x**gamma + offset).clamp(0, 1)


def _border_quantiles(images: Tensor) -> np.ndarray:
    """Returns quantiles of the border pixels: a row for each level, a column for each channel."""
    down, across = (max(1, side // _BORDER) for side in images.shape[2:])
    is_border = torch.ones(images.shape[2:], dtype=torch.bool)
    is_border[down:-down, across:-across] = False
    return np.quantile(images[:, :, is_border].numpy(), _LEVELS, axis=(0, 2))


def _highlights(images: Tensor) -> Tensor:
    """Returns, for each channel, the level that a typical image's brightest 1% reaches."""
    return torch.as_tensor(np.median(np.quantile(images.numpy(), 0.99, axis=(2, 3)), axis=0))


def _describe_lighting(grey: Tensor, relit: Tensor) -> list[str]:
    """Names what a change of light did to grey images."""
    gains = (relit.mean((0, 2, 3)) + _TINY) / (grey.mean() + _TINY)
    before, after = (x.std((2, 3), correction=0).mean() + _TINY for x in (grey, relit))
    light, contrast = gains.mean(), after / before / gains.mean()
    words = {
        "dimmer light": light < 1 / _NOTICEABLE,
        "brighter light": light > _NOTICEABLE,
        "lower contrast": contrast < 1 / _NOTICEABLE,
        "higher contrast": contrast > _NOTICEABLE,
        "a colour cast": gains.max() > _NOTICEABLE * gains.min(),
    }
    return [word for word, holds in words.items() if holds]
