"""`CropFlip` works alone, as a user's own training loop would use it."""

import torch
from torch.nn import functional as F

import ucl_fast as uf


def test_crop_flip_gives_every_shift_and_mirror_and_nothing_else():
    image = torch.arange(1.0, 25).view(2, 3, 4)
    padded = F.pad(image, (1, 1, 1, 1))
    crops = [padded[:, top : top + 3, left : left + 4] for top in range(3) for left in range(3)]

    def distinct(images):
        return {tuple(one.flatten().tolist()) for one in images}

    batch, generator = image.expand(500, -1, -1, -1), torch.Generator().manual_seed(0)
    assert distinct(uf.CropFlip(1, flip=False)(batch, generator)) == distinct(crops)
    assert distinct(uf.CropFlip(1)(batch, generator)) == distinct(
        crops + [c.flip(2) for c in crops]
    )
