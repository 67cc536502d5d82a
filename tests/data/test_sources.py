"""Folders, files and Datasets as inputs."""

import os
import zipfile

import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs, small_backbone, small_learner, task
from image_folders import GREY, read, save_folders
from PIL import Image
from torch.utils.data import TensorDataset

import ucl_fast as uf
from ucl_fast.data import arrays
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.open import open_source


def test_every_kind_of_file_gives_the_same_pixels(tmp_path):
    plain, turned = Image.fromarray(GREY), Image.Exif()
    turned[0x0112] = 6
    plain.save(tmp_path / "grey.png")
    plain.convert("RGB").save(tmp_path / "Größe 猫.BMP")
    plain.convert("RGBA").save(tmp_path / "opaque.PNG")
    plain.convert("LA").save(tmp_path / "grey and alpha.png")
    plain.convert("P").save(tmp_path / "palette.gif")
    plain.convert("CMYK").save(tmp_path / "print.tiff")
    plain.save(tmp_path / "no extension", "WEBP", lossless=True)
    plain.save(tmp_path / "really a png.jpg", "PNG")
    plain.rotate(90, expand=True).save(tmp_path / "sideways.png", exif=turned)
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "16 bits.png")
    Image.fromarray(GREY / np.float32(255)).save(tmp_path / "float.tif")
    (tmp_path / "__MACOSX").mkdir()
    for stray in (".DS_Store", "Thumbs.db", "._grey.png", "__MACOSX/x.png"):
        (tmp_path / stray).write_bytes(b"\0\1")
    (tmp_path / "loop").symlink_to(tmp_path)
    images = read(tmp_path)
    assert images.shape == (11, 3, 12, 16) and (images == torch.from_numpy(GREY)).all()


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (40, 90), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert (read(tmp_path) == 255).all()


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


def test_what_is_past_a_limit_is_refused_under_a_cap_on_memory(python, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/huge.pbm").write_bytes(b"P4 60000 60000 " + bytes(100))
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.infolist()[0].file_size = arrays.MAX_UNPACKED + 2**30
    with (
        zipfile.ZipFile(tmp_path / "lying.npz", "w") as archive,
        archive.open("x.npy", "w") as file,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 100)}
        np.lib.format.write_array_header_1_0(file, header)
    printed = python("""
import resource
from ucl_fast.data.open import open_source
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
for name in ("images", "huge.npz", "lying.npz"):
    try:
        open_source(name)
    except ValueError as error:
        print(error)
""").splitlines()
    assert "huge.pbm (Image size (3600000000 pixels) exceeds limit" in printed[0]
    assert "65 GB, past the limit of 64 GB" in printed[1] and "lying.npz:x cannot be" in printed[2]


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


def test_a_frozen_backbone_sees_each_image_once(shapes):
    backbone, seen = small_backbone(), []
    backbone.register_forward_hook(lambda _, x, out: seen.append(len(out)))
    learner = small_learner(backbone=backbone, method="prototypes", holdout=0.25)
    learner.learn(*task(shapes, [0, 1, 2, 3]))
    assert learner.observe(task(shapes, [4, 5])[0]).new_classes == [4, 5] and sum(seen) == 144
    assert uf.matched_accuracy(learner.predict(shapes["x_test"]), shapes["y_test"]) > 0.95
    torch.testing.assert_close(
        learner.encoder.backbone.module.state_dict(), backbone.state_dict(), check_device=False
    )


def test_datasets(shapes):
    class Items(torch.utils.data.Dataset):
        def __init__(self, convert):
            self.convert = convert

        def __len__(self):
            return 7

        def __getitem__(self, index):
            return self.convert(shapes["x_train"][index]), index % 2

    expected = read(shapes["x_train"][:7], Framing(3, 8, 8))
    for convert in (Image.fromarray, np.asarray, lambda x: torch.tensor(x).permute(2, 0, 1)):
        assert torch.equal(read(Items(convert), Framing(3, 8, 8)), expected)
    assert open_source(Items(np.asarray)).labels().tolist() == [0, 1, 0, 1, 0, 1, 0]
    x, y = map(torch.from_numpy, blobs([7, 9], 10))
    learner = blob_learner()
    assert learner.learn(TensorDataset(x, y)).classes == [7, 9]
    assert learner.predict(TensorDataset(x)).tolist() == y.tolist()


def test_numpy_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (x, y), learner = blobs([0, 1], 10), uf.Learner(backbone=None)
    np.savez("both.npz", x_train=x, y_train=y, x_test=x[::-1], class_names=["cat", "dog"])
    np.savez_compressed("one.npz", x)
    np.save("rows.npy", np.asfortranarray(x, dtype=">f8"))
    np.save("objects.npy", np.array([{}]))
    learner.learn("both.npz")
    assert learner.names == {0: "cat", 1: "dog"}
    for name, expected in [("one.npz", y), ("rows.npy", y), ("both.npz:x_test", y[::-1])]:
        assert learner.predict(name).tolist() == expected.tolist()
    (tmp_path / "cut.npy").write_bytes((tmp_path / "rows.npy").read_bytes()[:200])
    (tmp_path / "a.png").touch()
    for name, message in [
        ("both.npz", "holds x_train, y_train, x_test, class_names; say which"),
        ("objects.npy", "objects.npy cannot be read"),
        ("cut.npy", "cut.npy cannot be read"),
        ("a.png", "an image, and this learner has no backbone"),
        ("gone", "gone does not exist"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            learner.predict(name)


def test_a_second_input_that_counts_its_named_classes_from_0(tmp_path):
    learner = uf.Learner(backbone=None)
    for classes, names in (([0, 1], ["cat", "dog"]), ([2, 3], ["owl", "fox"])):
        x, y = blobs(classes, 5)
        np.savez(tmp_path / "task.npz", x=x, y=y % 2, class_names=names)
        learner.learn(tmp_path / "task.npz")
    assert [learner.names[c] for c in learner.predict(x)[::5]] == ["owl", "fox"]
