from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import nn

import ucl_fast as uf
from ucl_fast.learner.novelty.conditions import imitate_conditions
from ucl_fast.learner.novelty.discovery import Group
from ucl_fast.learner.novelty.drift import closes_gap, mark_drift

CHANGES = {
    "blur": lambda x: gaussian_filter(x, (0, 2, 2, 0)),
    "motion blur": lambda x: gaussian_filter(x, (0, 0, 2, 0)),
    "dimmer light": lambda x: x * 0.3,
    "brighter light": lambda x: x * 1.5,
    "lower contrast": lambda x: x * 0.4 + 0.3,
    "a colour cast": lambda x: x * [0.6, 1, 1.3],
}


def pictures(classes, count, seed=0, change=lambda x: x):
    """Each class is a fixed pattern of 2 x 2 blocks, under noise."""
    patterns = np.random.default_rng(0).uniform(0.2, 0.75, (8, 12, 12, 3)).repeat(2, 1).repeat(2, 2)
    labels = np.repeat(classes, count)
    noise = np.random.default_rng(seed).normal(0, 0.06, (len(labels), 24, 24, 3))
    return (change(patterns[labels] + noise).clip(0, 1) * 255).astype(np.uint8), labels


def as_floats(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def as_files(folder, images):
    folder.mkdir()
    files = [folder / f"{row:03}.png" for row in range(len(images))]
    for file, image in zip(files, images, strict=True):
        Image.fromarray(image).save(file)
    return files


@pytest.fixture
def learner(tmp_path):
    learner = uf.Learner(backbone=nn.Sequential(nn.AvgPool2d(2), nn.Flatten()), method="prototypes")
    x, y = pictures(range(4), 50)
    learner.learn(as_files(tmp_path / "known", x), y)
    return learner


def marks_of_one_group(learner, folder, images):
    found = learner.discover(as_files(folder, images))
    return mark_drift(learner, replace(found, groups={9: Group(found.rows.tolist(), 0)}))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named_and_imitated(name):
    usual = as_floats(pictures(range(4), 8)[0])
    group, wanted = (as_floats(pictures(range(4), 8, s, CHANGES[name])[0]) for s in (1, 0))
    changed, words = imitate_conditions(usual, group)
    assert words == [name.removeprefix("motion ")]
    assert (changed - wanted).abs().mean() < 0.25 * (usual - wanted).abs().mean()


@pytest.mark.parametrize("level", [0, 1])
def test_blank_images_are_imitated(level):
    usual = as_floats(pictures(range(4), 4)[0])
    changed, words = imitate_conditions(usual, torch.full_like(usual, level))
    assert changed.isfinite().all() and ["brighter light", "dimmer light"][level] not in words


def test_grey_images_that_are_not_square_are_imitated():
    usual = as_floats(pictures(range(4), 4)[0])[:, :1, :16]
    changed, words = imitate_conditions(usual, usual * 0.3)
    assert words == ["dimmer light"] and torch.allclose(changed, usual * 0.3, atol=0.01)


def test_a_colour_that_spares_the_background_is_no_cast():
    cast = as_floats(pictures([1], 16, 0, CHANGES["a colour cast"])[0])
    usual = as_floats(pictures([1], 16)[0])
    objects = usual.clone()
    objects[..., 3:-3, 3:-3] = cast[..., 3:-3, 3:-3]
    assert imitate_conditions(usual, objects).changes == []


def test_a_colour_that_spares_the_highlights_is_no_cast():
    usual, objects = (as_floats(pictures([1], 16, seed)[0]) for seed in (0, 1))
    usual[..., 10:14, 10:14] = objects[..., 10:14, 10:14] = 1
    objects[:, 2] *= 0.4
    assert "a colour cast" in imitate_conditions(usual, objects).changes
    objects[..., 10:14, 10:14] = 1
    assert imitate_conditions(usual, objects).changes == []


@pytest.mark.parametrize(
    ("shift", "class_gap", "noise", "is_drift"),
    [
        pytest.param(0.6, 0.0, 0.5, True, id="the change is all of the gap"),
        pytest.param(0.6, 0.1, 0.02, True, id="images that hardly vary, imitated nearly"),
        pytest.param(0.0, 0.3, 0.5, False, id="a close class, which the change does not reach"),
        pytest.param(0.6, 0.5, 0.9, False, id="the change is little more than half of the gap"),
        pytest.param(1.0, 0.4, 0.3, False, id="a tight new class under a strong change"),
    ],
)
def test_only_a_change_that_leaves_little_closes_the_gap(shift, class_gap, noise, is_drift):
    common, change, other = torch.eye(3, 512)
    spread = torch.randn(2, 64, 512, generator=torch.Generator().manual_seed(0)) * noise / 512**0.5
    before, members = common + spread
    members = members + shift * change + class_gap * other
    assert closes_gap(members, before, before + shift * change) == is_drift


def test_noise_alone_closes_no_gap():
    rows = 1 + torch.randn(300, 3, 16, 64, generator=torch.Generator().manual_seed(0))
    assert sum(closes_gap(*three) for three in rows) <= 3


def test_drift_of_several_classes_is_marked(learner, tmp_path):
    x, _ = pictures(range(4), 5, 1, CHANGES["a colour cast"])
    marks = marks_of_one_group(learner, tmp_path / "batch", x)
    assert marks == {9: "Known images look like these under a colour cast."}


@pytest.mark.parametrize("name", ["blur", "a colour cast"])
def test_a_close_new_class_is_not_marked_for_its_conditions(learner, tmp_path, name):
    blend = 0.6 * pictures([1], 30, 1)[0] + 0.4 * pictures([6], 30, 2)[0]
    x = CHANGES[name](blend).clip(0, 255).astype(np.uint8)
    assert marks_of_one_group(learner, tmp_path / "batch", x) == {}


def test_too_few_images_get_no_mark(learner, tmp_path):
    x, _ = pictures([1], 8, 1, CHANGES["a colour cast"])
    assert marks_of_one_group(learner, tmp_path / "eight", x)
    assert marks_of_one_group(learner, tmp_path / "seven", x[:7]) == {}


def test_a_few_missing_exemplars_do_not_hide_drift(learner, tmp_path):
    for file in sorted((tmp_path / "known").iterdir())[::4]:
        file.unlink()
    x, _ = pictures(range(4), 5, 1, CHANGES["a colour cast"])
    with pytest.warns(UserWarning, match="unreadable files"):
        assert marks_of_one_group(learner, tmp_path / "batch", x)


@pytest.mark.parametrize("name", ["blur", "a colour cast"])
def test_a_changed_known_class_is_marked_and_a_new_one_is_not(learner, tmp_path, name):
    x = np.vstack([pictures([1], 40, 1, CHANGES[name])[0], pictures([6], 30, 2)[0]])
    found, calls = learner.discover(as_files(tmp_path / "batch", x)), []
    assert len(found.new_classes) == 2
    marks = mark_drift(learner, found, lambda *call: calls.append(call))
    assert [*marks] == [found.labels[0]] and name in marks[found.labels[0]] and calls[-1] == (2, 2)


def test_a_new_class_in_unusual_colours_is_not_marked(learner, tmp_path):
    x, _ = pictures([6], 30, 2, CHANGES["a colour cast"])
    found, passes = learner.discover(as_files(tmp_path / "batch", x)), []
    learner.encoder.register_forward_hook(lambda _, given, out: passes.append(len(out)))
    assert found.new_classes and mark_drift(learner, found) == {} and passes == [16]


def test_ordinary_proposals_spare_the_backbone(learner, tmp_path):
    found = learner.discover(as_files(tmp_path / "batch", pictures([6], 30, 2)[0]))
    learner.encoder.register_forward_hook(lambda *_: pytest.fail("the backbone ran"))
    assert found.new_classes and mark_drift(learner, found) == {}


def test_files_that_are_gone_are_named(learner, tmp_path):
    x, _ = pictures([1], 40, 1, CHANGES["blur"])
    found = learner.discover(as_files(tmp_path / "batch", x))
    (tmp_path / "known").rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match=r"leave drift unmarked: .*known.\d+\.png"):
        assert mark_drift(learner, found) == {}


def test_a_learner_that_trains_uses_its_stored_pixels():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        backbone = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(432, 64))
    learner = uf.Learner(backbone=backbone, epochs=1, lr=1e-3, augment=False, detector="knn")
    learner.learn(*pictures(range(4), 50))
    x = np.vstack([pictures([1], 40, 1, CHANGES["a colour cast"])[0], pictures([6], 30, 2)[0]])
    found = learner.discover(x)
    assert len(found.new_classes) == 2 and [*mark_drift(learner, found)] == [found.labels[0]]


def test_rows_with_no_pixels_get_no_marks(learner):
    found = learner.discover(pictures([1], 40, 1, CHANGES["blur"])[0])
    assert found.new_classes and mark_drift(learner, found) == {}
    learner = blob_learner()
    found = learner.discover(blobs([9], 40)[0])
    assert found.new_classes and mark_drift(learner, found) == {}
