"""A folder gives its images and their classes, and names what it cannot read."""

import os

import numpy as np
import pytest
from helpers import blob_learner, small_learner, task
from image_folders import GREY, read, save_folders
from PIL import Image

import ucl_fast as uf

pytestmark = pytest.mark.filterwarnings("error::ucl_fast.InputWarning")


def test_unreadable_images_are_named(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "good.png")
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:90])
    with pytest.warns(uf.SkippedFilesWarning, match="not images: notes.txt"):
        folder = uf.ImageFolder(tmp_path)
    with pytest.raises(ValueError, match=r"cut\.png \(.*truncated"):
        read(folder)
    (tmp_path / "notes.txt").rename(tmp_path / "phone.HEIC")
    (tmp_path / "empty.jpg").touch()
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(ValueError, match=r"empty\.jpg.*phone\.HEIC.*pipe\.png"):
        uf.ImageFolder(tmp_path)
    with pytest.warns(uf.SkippedFilesWarning, match=r"cut\.png.*empty\.jpg.*phone\.HEIC"):
        assert [*map(str, uf.ImageFolder(tmp_path, skip_unreadable=True).files)] == ["good.png"]


def test_a_folders_subfolders_are_its_classes(shapes, tmp_path):
    save_folders(tmp_path, *task(shapes, [0, 1, 2]), ["b", "cafe\u0301", "a/deeper"])
    learner = small_learner()
    learner.learn(str(tmp_path))
    images, truth = task(shapes, [0, 1, 2], "test")
    assert learner.names == {0: "a", 1: "b", 2: "caf\u00e9"}
    assert learner.predict(images).tolist() == ((truth + 1) % 3).tolist()
    (tmp_path / "none").mkdir()
    with pytest.raises(ValueError, match="class folders with no images: none"):
        small_learner().learn(tmp_path)
    with pytest.raises(ValueError, match=r"none holds no images"):
        learner.predict(tmp_path / "none")
    with pytest.raises(ValueError, match="outside any class's folder"):
        small_learner().learn(tmp_path / "b")
    with pytest.raises(ValueError, match="this learner has no backbone"):
        blob_learner().predict(tmp_path)


def tree(root, *folders):
    save_folders(root, [GREY] * len(folders), range(len(folders)), folders)
    return root


@pytest.mark.parametrize("splits", [("train", "val"), ("Training", "seg_test"), ("train",)])
def test_splits_are_not_classes(tmp_path, splits):
    tree(tmp_path, *(f"{split}/{name}" for split in splits for name in ("cat", "dog")))
    with pytest.raises(ValueError, match=r"may not be classes.*--class-level"):
        small_learner().learn(tmp_path)
    assert uf.ImageFolder(tmp_path, class_level=2).labels() == ["cat", "dog"] * len(splits)
    assert set(uf.ImageFolder(tmp_path, class_level=1).labels()) == set(splits)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (("a/cat", "a/dog", "b/cat", "b/dog"), "recur"),
        (("a/Cat", "b/cat", "b/dog"), "recur"),
        (("a/images/cat", "a/images/dog", "b/images/cat"), "recur"),
        (("all/cat", "all/dog"), "only one"),
        (("all/cat",), "only one"),
        (("all/images/cat", "all/images/dog"), "only one"),
        (("train/cat", "extra/dog"), "splits"),
    ],
)
def test_other_folders_that_may_not_be_classes_are_refused(tmp_path, folders, cause):
    with pytest.raises(ValueError, match=f"may not be classes.*{cause}.*class_level"):
        small_learner().learn(tree(tmp_path, *folders))
    stated = uf.ImageFolder(tmp_path, class_level=1).labels()
    assert stated == sorted(folder.partition("/")[0] for folder in folders)


@pytest.mark.parametrize(
    "folders",
    [
        ("car", "train"),
        ("cat",),
        ("cat", "cat/more"),
        ("cat/images", "dog/images"),
        ("cat/persian", "cat/tabby", "dog/pug"),
    ],
)
def test_folders_that_can_only_be_classes(tmp_path, folders):
    labels = uf.ImageFolder(tree(tmp_path, *folders)).labels()
    assert labels == [folder.partition("/")[0] for folder in folders]


@pytest.mark.parametrize("name", ["scan.dcm", "brain.nii.gz", "IMG_1.CR3", "sky.fits"])
def test_an_image_in_a_format_that_we_cannot_read_is_no_stray_file(tmp_path, name):
    (tree(tmp_path, "a") / "a" / name).write_bytes(bytes(200))
    with pytest.raises(ValueError, match=f"{name}.*format we do not read.*skip_unreadable"):
        uf.ImageFolder(tmp_path)


def test_one_image_is_read_by_its_index(tmp_path):
    folder = uf.ImageFolder(tree(tmp_path, "cat"))
    np.testing.assert_array_equal(folder.read(0), GREY)
    np.testing.assert_array_equal(folder[0], GREY)
