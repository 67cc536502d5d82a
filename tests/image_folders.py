"""Folders of small images, and a learner that reads them quickly."""

import numpy as np
import torch
from helpers import small_backbone, task
from PIL import Image

import ucl_fast as uf
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.open import open_source

GREY = np.random.default_rng(0).integers(0, 256, (12, 16), dtype=np.uint8)
FRAME = Framing(3, 12, 16)


def read(source, framing=FRAME):
    return torch.cat(list(open_source(source).batches(framing, 3)))


def save_folders(root, images, labels, names):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index:03}.png")


def save_shapes(root, shapes, names, split="train"):
    for label, name in names.items():
        (root / name).mkdir(parents=True)
        for row, image in enumerate(task(shapes, [label], split)[0]):
            Image.fromarray(image).save(root / name / f"{label}-{row}.png")
    return root


def frozen():
    return uf.Learner(backbone=small_backbone(), method="prototypes", holdout=0.3)
