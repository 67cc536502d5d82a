"""A user's own augmentation: of one image, or of a batch with a generator."""

import random

import numpy as np
import pytest
import torch
from helpers import blob_learner, same_state, small_backbone, small_learner, snapshot, task
from PIL import Image, ImageOps
from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

import ucl_fast as uf
from ucl_fast.data.images.augment import as_batch_augmentation

IMAGE = torch.randint(256, (3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255


def augmented(augment, n=32):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return as_batch_augmentation(augment)(
            IMAGE.repeat(n, 1, 1, 1), torch.Generator().manual_seed(0)
        )


def by_python(image, p=0.5):
    return ImageOps.mirror(image) if random.random() < p else image


def by_numpy(image, mask=None):
    return np.fliplr(np.asarray(image)) if np.random.rand() < 0.5 else image  # noqa: NPY002


FLIPS = {
    "v1": v1.Compose([v1.RandomHorizontalFlip()]),
    "v2": v2.Compose([v2.RandomHorizontalFlip()]),
    "single": v2.RandomHorizontalFlip(),
    "sequential": nn.Sequential(v1.RandomHorizontalFlip()),
    "for PIL": v1.Compose([v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.5, 0.2)]),
    "for bytes": v1.Compose([v1.RandomPosterize(8), v1.RandomHorizontalFlip(), torch.clone]),
    "to image": v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.Normalize([0.5], [0.2])]),
    "python": by_python,
    "numpy": by_numpy,
}


@pytest.mark.parametrize("name", FLIPS)
def test_each_image_has_its_own_draw(name):
    made = augmented(FLIPS[name])
    kept, mirrored = ((made == image).flatten(1).all(1) for image in (IMAGE, IMAGE.flip(2)))
    assert (kept | mirrored).all() and 4 < mirrored.sum() < 28


@pytest.mark.parametrize(
    "augment",
    [
        v1.RandAugment(),
        v2.TrivialAugmentWide(),
        v2.RandomResizedCrop(20),
        v1.Compose([v1.RandomCrop(6), v1.Grayscale()]),
        v1.RandomRotation(40, fill=255),
    ],
)
def test_the_result_is_a_batch_like_the_given_one(augment):
    made = augmented(augment)
    assert made.shape == (32, 3, 8, 8) and made.min() >= 0 and 0.5 < made.max() <= 1
    assert len(made.unique(dim=0)) > 4


@pytest.mark.parametrize("name", ["v2", "python", "numpy"])
def test_training_repeats_and_leaves_the_callers_random_state(shapes, name):
    def states():
        numpys = np.random.get_state()  # noqa: NPY002
        return random.getstate(), numpys[1].tolist(), numpys[2], torch.get_rng_state().tolist()

    def trained(augment):
        random.random(), np.random.rand(), torch.rand(1)  # noqa: NPY002
        learner, before = small_learner(augment=augment, epochs=2), states()
        learner.learn(*task(shapes, [0, 1]))
        assert states() == before
        return snapshot(learner)

    first = trained(FLIPS[name])
    assert same_state(first, trained(FLIPS[name]))
    assert not same_state(first, trained(lambda image: image))


def test_a_function_of_a_batch_and_a_generator_stays_as_it_is():
    class Shift(nn.Module):
        def forward(self, batch, generator):
            return batch

    def annotated(batch, source: torch.Generator | None = None):
        return batch

    own = [lambda x, source: x, lambda x, generator=None: x, lambda *both: both[0]]
    for augment in (*own, annotated, Shift(), uf.CropFlip(), as_batch_augmentation(by_python)):
        assert as_batch_augmentation(augment) is augment


def test_what_cannot_augment_is_refused_with_the_cause():
    with pytest.raises(ValueError, match="leave out its normalisation"):
        augmented(lambda image: (image - 0.5) / 0.25)
    with pytest.raises(ValueError, match=r"fails on one image.*IndexError.*\(batch, generator\)"):
        augmented(lambda batch: batch.flip(3))
    with pytest.raises(TypeError, match="the class RandomHorizontalFlip; expected an instance"):
        uf.Learner(augment=v2.RandomHorizontalFlip)


def test_embeddings_are_augmented_a_row_at_a_time():
    shapes = set()
    blob_learner(method="distill", epochs=1, augment=lambda x: shapes.add(x.shape) or 9 * x)
    assert shapes == {(32,)}


def test_loading_and_rebuilding_keep_a_transform(shapes, tmp_path):
    x, y = task(shapes, [0, 1])
    paths = [tmp_path / f"{index}.png" for index in range(len(x))]
    for image, path in zip(x, paths, strict=True):
        Image.fromarray(image).save(path)
    learner = small_learner(augment=FLIPS["v1"], epochs=1)
    learner.learn(paths, y)
    learner.save(tmp_path / "model")
    with pytest.raises(ValueError, match="augment of your own, Compose"):
        uf.Learner.load(tmp_path / "model", backbone=small_backbone())
    loaded = uf.Learner.load(tmp_path / "model", backbone=small_backbone(), augment=FLIPS["v1"])
    assert loaded.rebuilt(epochs=2).config["augment"] == "Compose"
    for each in (learner, loaded):
        each.learn(*task(shapes, [2, 3]))
    assert same_state(snapshot(learner), snapshot(loaded))


def test_a_run_knows_its_transform_again_in_another_process(shapes, tmp_path, python):
    np.savez(tmp_path / "data.npz", **shapes)
    code = """
import torch, ucl_fast as uf
from torchvision import transforms as v1
from torchvision.transforms import v2
for p in (0.5, 0.5, 0.4):
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 8))
    steps = [v1.RandomResizedCrop(8), v2.RandomHorizontalFlip(p), v2.RandAugment()]
    learner = uf.Learner(backbone=backbone, epochs=1, augment=v2.Compose(steps))
    try:
        uf.run(learner, "data.npz", step_size=3, out="run", detectors=["energy"])
        print("ran")
    except (ValueError, FileExistsError) as error:
        print("refused" * ("another" in str(error)))
"""
    assert python(code).split() == python(code).split() == ["ran", "ran", "refused"]
