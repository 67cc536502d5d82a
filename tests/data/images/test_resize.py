"""Images of any size are scaled and cropped as torchvision does it."""

import pytest
import torch
from image_folders import GREY, read
from PIL import Image

from ucl_fast.data.images.resize import Framing


@pytest.mark.parametrize("size", [(640, 480), (5, 7), (1, 1), (30_000, 2), (17, 13)])
def test_an_image_of_any_size_is_scaled_and_cropped_about_its_centre(tmp_path, size):
    image = Image.new("RGB", size, (200, 100, 50))
    image.save(tmp_path / "a.jpg", quality=100)
    pixels = read(tmp_path, Framing(3, 16, 16, 0.875, "bicubic")).int()
    assert pixels.shape == (1, 3, 16, 16)
    assert (pixels - torch.tensor([200, 100, 50])[:, None, None]).abs().max() <= 2


def test_framing_is_torchvisions():
    from torchvision.transforms import v2

    images = torch.from_numpy(GREY).repeat(2, 3, 5, 5)
    theirs = v2.CenterCrop(28)(v2.Resize(32, v2.InterpolationMode.BICUBIC)(images))
    assert (Framing(3, 28, 28, 28 / 32, "bicubic")(images).int() - theirs).abs().max() <= 1
