"""Makes a learner with a discovery to share, and one review that every export must give back."""

import shutil
from pathlib import Path

import numpy as np
import pillow_heif
from helpers import task
from PIL import Image

import ucl_fast as uf

NAMES = {0: "sea $5", 1: '$<b>"é, a/b', 2: "007"}
"""Class 3 has no name."""
SUFFIXES = (".tif", ".ppm", ".png", ".bmp")


def make_week(shapes, root):
    """Proposes the classes 4 and 5, from the folders a and b. The batch's formats are mixed."""
    pillow_heif.register_heif_opener()
    for label in range(4):
        _save(root / f"known/{label}", task(shapes, [label])[0], [".png"])
        _save(root / f"batch/old {label}", task(shapes, [label], "test")[0][:2], [".heic", ".jpg"])
    for folder, label in (("a", 4), ("b", 5)):
        _save(root / "batch" / folder, task(shapes, [label])[0], SUFFIXES)
    workspace = uf.Workspace(root / "model")
    files = sorted(root.glob("known/*/*"))
    labels = [int(file.parent.name) for file in files]
    settings = {"backbone": "resnet32", "method": "refine", "image_size": 8, "epochs": 6}
    workspace.learn([*map(str, files)], labels, holdout=0.25, **settings)
    with workspace.editing() as learner:
        for label, name in NAMES.items():
            learner.rename(label, name)
    found = workspace.discover(root / "batch")[1]
    assert found.new_classes == [4, 5]
    members = {c: [str(root / "batch" / found.files[n]) for n in found.members[c]] for c in (4, 5)}
    return root, members


def _save(folder, images, suffixes):
    folder.mkdir(parents=True)
    for n, image in enumerate(images):
        Image.fromarray(np.asarray(image)).save(folder / f"#{n} é.x{suffixes[n % len(suffixes)]}")


def enter_copy(week, folder, monkeypatch):
    """Copies the learner. Its paths start from its folder, so the images are linked beside it."""
    shutil.copytree(week[0] / "model", folder / "model")
    for name in ("known", "batch"):
        (folder / name).symlink_to(week[0] / name)
    monkeypatch.chdir(folder)
    return {c: [short(file) for file in files] for c, files in week[1].items()}


def short(file):
    return "/".join(Path(file).parts[-2:])


def held():
    """Returns each file's class, or else whether it is junk or in the pool."""
    learner = uf.Learner.load("model")
    return {
        short(r.file): learner.names.get(r.label, r.label) if r.label >= 0 else r.status
        for r in learner.records().itertuples()
        if r.file
    }


def review(members):
    """Returns titles for some of the first proposal's images, and what each must then be."""
    steps = [
        ("junk", "junk"),
        ("novel", "pool"),
        ("proposed 5", 5),
        ("sea $5", "sea $5"),
        (NAMES[1], NAMES[1]),
        ("007", "007"),
        ("class 3", 3),
        ("2024", "2024"),
    ]
    pairs = [*zip(members[4], steps, strict=False)]
    expected = dict.fromkeys(members[4], "castle") | dict.fromkeys(members[5], 5)
    return {file: s[0] for file, s in pairs}, expected | {file: s[1] for file, s in pairs}


def check_review(expected):
    now = held()
    assert {file: now[file] for file in expected} == expected
    learner = uf.Learner.load("model")
    assert learner.names == NAMES | {4: "castle", 6: "2024"}
    assert sorted(learner.classes) == [*range(7)]
