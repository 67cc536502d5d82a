"""Chooses the one scale on which a learner reads grey images of more than 8 bits.

All 16-bit, 32-bit and float grey files share that scale, so their absolute levels count. Unless the
user states it, it is guessed from the first task.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

ValueRange: TypeAlias = tuple[float, float]
# An image with under this many grey levels is faint. It is what is left of 8 bits when the scale is
# 4 bits too wide.
FEW_LEVELS = 16
RANGE_ADVICE = (
    "state the values of black and white with Learner(value_range=) or --value-range; a learner "
    "that exists takes them in rebuilt(value_range=) or the command rebuild"
)
# Sensors write these where they have no reading, so cutting them off loses nothing.
_NO_READING = (-32768, 0, 65535)
# This many pixels at either end of an image's values may be dead or hot.
_HOT_PIXELS = 4


class Span(NamedTuple):
    """The lowest and the highest value of an image, leaving out its dead and hot pixels."""

    low: float
    high: float
    is_float: bool

    @property
    def width(self) -> float:
        return self.high - self.low

    def levels(self, scale: ValueRange) -> float:
        """Returns the number of 8-bit grey levels that the span covers on this scale."""
        return self.width * 255 / (scale[1] - scale[0])


def default_range(is_float: bool) -> ValueRange:
    """Returns black and white where a learner has no range of its own."""
    return 0, 1 if is_float else 65535


def check_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinity, which have no grey level; fill those in")


def measure_span(values: np.ndarray) -> Span:
    """Returns an image's span. It leaves no pixel out if the others would all be equal."""
    check_finite(values)
    kept, is_float = _valid_readings(values), values.dtype.kind == "f"
    if kept.size:
        skipped = _stray_pixel_limit(kept.size, 0.0005)
        ends = [skipped, kept.size - 1 - skipped]
        low, high = np.partition(kept, ends)[ends].tolist()
        if low < high:
            return Span(low, high, is_float)
    return Span(float(values.min()), float(values.max()), is_float)


def is_cut_off(values: np.ndarray, span: Span, scale: ValueRange) -> bool:
    """Returns whether the scale would clip a real part of an image.

    It may clip hot pixels: 4, or 1% of all. It may also clip values that pass an end by up to a
    tenth of the image's own span, or 1% of the scale.
    """
    (low, high), kept = scale, _valid_readings(values)
    slack = max(0.01 * (high - low), 0.1 * min(span.width, high - low))
    outside = np.count_nonzero((kept < low - slack) | (kept > high + slack))
    return bool(outside > _stray_pixel_limit(values.size, 0.01))


def is_blanked(levels: np.ndarray, span: Span, scale: ValueRange) -> bool:
    """Returns whether an image with contrast lies past one end of the scale, hot pixels aside."""
    if not span.width or (span.low < scale[1] and span.high > scale[0]):
        return False
    end = 255 if span.low >= scale[1] else 0
    return bool(np.count_nonzero(levels != end) <= _stray_pixel_limit(levels.size, 0))


def guess_range(spans: Sequence[Span]) -> ValueRange | None:
    """Returns one scale for these images and later ones, or None if the default one serves.

    It is the fewest bits that hold the values, so 0 to 999 gives 0 to 1,023. Floats just past 0 and
    1 give 0 to 1. Values that are negative or fill little of that, as a thermal camera's do, get
    their own span and half as much again on each side: 29,300 to 29,800 gives 29,050 to 30,050.

    Raises:
        ValueError: If the images lie so far apart that one scale flattens many of them.
    """
    spans = [span for span in spans if not {span.low, span.high} <= {*_NO_READING}]
    if not spans:
        return None
    low, high = min(span.low for span in spans), max(span.high for span in spans)
    is_float, width = all(span.is_float for span in spans), high - low
    is_unit = is_float and high <= 1.1
    white = 1 if is_unit else 2 ** max(8, int(high).bit_length()) - 1
    is_filled = width >= white / (8 if is_unit else 4) or (white == 255 and not is_float)
    scale: ValueRange = (0.0, float(white))
    if low < -0.1 * width or (width > 0 and not is_filled):
        room = (width or abs(low)) / 2
        if is_float:
            scale = low - room, high + room
        else:  # A scale of under 256 whole numbers would gain no level.
            room = math.ceil(max(room, (255 - width) / 2))
            scale = float(low - room), float(high + room)
    _check_contrast(spans, scale)
    return None if scale == default_range(is_float) else scale


def least_levels(spans: Sequence[Span], guessed: ValueRange | None) -> float:
    """Returns the grey levels under which a later image is too faint to be of the same kind.

    That is a quarter of the faintest first image's, and at most `FEW_LEVELS`.
    """
    levels = (span.levels(guessed or default_range(span.is_float)) for span in spans if span.width)
    return min(FEW_LEVELS, min(levels, default=math.inf) / 4)


def _check_contrast(spans: Sequence[Span], scale: ValueRange) -> None:
    """Raises a ValueError if the scale leaves over a tenth of the images with few grey levels.

    Images that are nearly uniform pass, and so does a scale that merges few whole numbers.
    """
    flattened = sum(span.width >= 32 and span.levels(scale) < FEW_LEVELS for span in spans)
    if scale[1] - scale[0] > 32 * 255 and flattened > len(spans) / 10:
        raise ValueError(
            f"the grey images need a scale of {scale[0]:g} to {scale[1]:g}, on which {flattened} "
            f"of {len(spans)} keep under {FEW_LEVELS} grey levels; state the values of black and "
            "white with Learner(value_range=) or --value-range"
        )


def _valid_readings(values: np.ndarray) -> np.ndarray:
    """Returns the values without those that a sensor writes where it has no reading."""
    return values[~np.isin(values, _NO_READING)]


def _stray_pixel_limit(n_pixels: int, share: float) -> int:
    """Returns how many pixels may be dead or hot: `share` of all or a few, up to a sixteenth."""
    return min(max(_HOT_PIXELS, int(share * n_pixels)), n_pixels // 16)
