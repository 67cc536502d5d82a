"""Turns image tensors into pictures for a page."""

import io

import numpy as np
from PIL import Image
from torch import Tensor

from ucl_fast.data.images.pixels import to_float
from ucl_fast.workspace.reports.pages import to_data_uri

TILE_SIDE = 128


def to_rgb_image(batch: Tensor) -> Image.Image:
    """Returns a batch's first image in RGB: its first three channels, or else its first as grey."""
    pixels = (to_float(batch)[0] * 255).round().byte().cpu()
    rgb = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
    return Image.fromarray(np.ascontiguousarray(rgb.permute(1, 2, 0).numpy()))


def to_jpeg_uri(batch: Tensor) -> str:
    """Returns a batch's first image as the data URI of a JPEG."""
    jpeg = io.BytesIO()
    to_rgb_image(batch).save(jpeg, "JPEG", quality=85)
    return to_data_uri("jpeg", jpeg.getvalue())
