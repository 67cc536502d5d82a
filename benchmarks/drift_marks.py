"""Counts the drift marks that changed known classes and new classes get, on CIFAR-100's images.

    python benchmarks/drift_marks.py cifar100.npz

The file holds x_train, y_train, x_test, y_test and class_names. Each group is judged as one
proposal, whether or not `discover` would have proposed it.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas
from PIL import Image
from scipy.ndimage import gaussian_filter, uniform_filter1d
from scipy.spatial.transform import Rotation

import ucl_fast as uf
from ucl_fast.learner.novelty.discovery import Group
from ucl_fast.learner.novelty.drift import mark_drift

KNOWN_SIZE = 30
GROUP_SIZE = 16
# Each entry has the known classes, with those closest to the new ones first, and the new classes.
CLASSES = {
    "tuning": (
        ["apple", "pear", "sweet_pepper", "rose", "tulip", "bottle", "can", "bus"],
        ["orange", "sunflower", "poppy", "orchid", "mushroom", "sea", "cloud", "forest"],
    ),
    "held-out": (
        ["oak_tree", "wolf", "dolphin", "lion", "trout", "mountain", "cup", "chair"],
        ["maple_tree", "fox", "shark", "tiger", "aquarium_fish", "plain", "whale", "bowl"],
    ),
}
CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "blur": lambda x: gaussian_filter(x, (0, x.shape[1] / 24, x.shape[1] / 24, 0)),
    "motion blur": lambda x: uniform_filter1d(x, x.shape[1] // 6, axis=2),
    "dim": lambda x: x * 0.2,
    "overexposed": lambda x: x * 2.5,
    "blue light": lambda x: x * [0.45, 0.8, 1.4],
    "warm light": lambda x: x * [1.3, 0.8, 0.35],
    "haze": lambda x: 0.3 * x + 0.6,
    "blur in dim light": lambda x: CHANGES["blur"](x) ** 1.5 * [0.5, 0.4, 0.3],
}


class Case(NamedTuple):
    """Holds a group of images, as floats of shape (n, h, w, 3) in [0, 1]."""

    kind: str
    name: str
    images: np.ndarray


class Photos:
    """Draws a class's images: whole, or as piles of nine centres, which leave no background."""

    def __init__(self, arrays: dict[str, np.ndarray], as_piles: bool, seed: int) -> None:
        self.arrays, self.as_piles, self.random = arrays, as_piles, np.random.default_rng(seed)

    def draw(self, name: str, count: int, split: str = "test", vivid: bool = False) -> np.ndarray:
        """Draws images of a class. With `vivid`, they come from its most colourful quarter."""
        label = self.arrays["class_names"].tolist().index(name)
        images = self.arrays[f"x_{split}"][self.arrays[f"y_{split}"] == label] / 255
        if vivid:
            tints = images.mean((1, 2)) - images.mean((1, 2, 3))[:, None]
            images = images[np.argsort(-tints @ tints.mean(0))[: len(images) // 4]]
        if not self.as_piles:
            return self.random.permutation(images)[:count]
        tiles = images[self.random.integers(len(images), size=(count, 3, 3)), 5:27, 5:27]
        return tiles.swapaxes(2, 3).reshape(count, 66, 66, 3)


def recolour_centres(images: np.ndarray) -> np.ndarray:
    """Swaps red and green in a disc in the middle, as for a new variety on the same shelf."""
    places = np.linspace(-1, 1, images.shape[1])
    inside = ((0.8 - np.hypot(places, places[:, None])) * 8).clip(0, 1)[..., None]
    return inside * images[..., [1, 0, 2]] + (1 - inside) * images


def turn_hues(images: np.ndarray, degrees: float) -> np.ndarray:
    """Turns every colour and leaves greys alone, as for a new variety that fills the frame."""
    return images @ Rotation.from_rotvec([degrees / 3**0.5] * 3, degrees=True).as_matrix().T


def make_cases(photos: Photos, known: list[str], new: list[str]) -> Iterator[Case]:
    """Yields groups of new classes, recoloured objects, and classes under each change."""
    for name in new:
        yield Case("new class", name, photos.draw(name, GROUP_SIZE))
        yield Case("new class, vivid", name, photos.draw(name, GROUP_SIZE, vivid=True))
    for name in known[:4]:
        images = recolour_centres(photos.draw(name, GROUP_SIZE, vivid=True))
        yield Case("recoloured object", name, images)
    for place, (word, change) in enumerate(CHANGES.items()):
        mixed = np.concatenate([photos.draw(name, GROUP_SIZE // len(known)) for name in known])
        yield Case("drift of all classes", word, change(mixed))
        name = known[place]
        yield Case("drift of one class", f"{name}, {word}", change(photos.draw(name, GROUP_SIZE)))
        name = new[place]
        yield Case("new class, changed", f"{name}, {word}", change(photos.draw(name, GROUP_SIZE)))
    for name in known[:4]:
        for degrees in (-40, 30):
            images = turn_hues(photos.draw(name, GROUP_SIZE, vivid=True), degrees)
            yield Case("recoloured object", f"{name}, hue {degrees:+}", images)


def write_images(folder: Path, images: np.ndarray) -> list[Path]:
    folder.mkdir()
    files = [folder / f"{row:04}.png" for row in range(len(images))]
    for file, image in zip(files, images, strict=True):
        Image.fromarray((image.clip(0, 1) * 255).round().astype(np.uint8)).save(file)
    return files


def judge(photos: Photos, classes: str, learner: uf.Learner, folder: Path) -> pandas.DataFrame:
    """Returns each case's kind, its name, and its mark or an empty string."""
    known, new = CLASSES[classes]
    images = np.concatenate([photos.draw(name, KNOWN_SIZE, "train") for name in known])
    learner.learn(write_images(folder / "known", images), np.arange(len(known)).repeat(KNOWN_SIZE))
    cases = [*make_cases(photos, known, new)]
    images = np.concatenate([case.images for case in cases])
    found = learner.discover(write_images(folder / "batch", images))
    groups = [Group(rows.tolist(), 0) for rows in found.rows.reshape(len(cases), GROUP_SIZE)]
    marks = mark_drift(learner, replace(found, groups=dict(enumerate(groups))))
    rows = [(case.kind, case.name, marks.get(place, "")) for place, case in enumerate(cases)]
    return pandas.DataFrame(rows, columns=["kind", "name", "mark"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cifar100", type=Path)
    parser.add_argument("--classes", choices=CLASSES, default="held-out")
    parser.add_argument("--backbone", default="dinov2-small")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    arrays = dict(np.load(args.cifar100))
    for as_piles in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            photos = Photos(arrays, as_piles, args.seed)
            learner = uf.Learner(backbone=args.backbone, image_size=args.image_size)
            table = judge(photos, args.classes, learner, Path(folder))
        is_marked = table["mark"] != ""
        print("Piles" if as_piles else "Whole images")
        print(is_marked.groupby(table["kind"]).agg(marked="sum", groups="size"))
        print(table[is_marked].to_string(index=False), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
