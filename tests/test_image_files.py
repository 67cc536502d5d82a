"""Image files and their folders, as people have them."""

import struct

import numpy as np
import pytest
import torch
from helpers import small_learner
from PIL import Image, TiffImagePlugin
from test_sources import FRAME, GREY, read, save_folders

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.data.framing import Framing

pytestmark = pytest.mark.filterwarnings("error::ucl_fast.InputWarning")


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


def test_other_folders_that_may_not_be_classes(tmp_path):
    for place, names in enumerate([("a/cat", "a/dog", "b/cat", "b/dog"), ("all/cat", "all/dog")]):
        with pytest.warns(uf.InputWarning, match="taken as classes"):
            uf.ImageFolder(tree(tmp_path / str(place), *names)).labels()
    assert uf.ImageFolder(tree(tmp_path / "ok", "car", "train")).labels() == ["car", "train"]


def save_deep(root, top, offset=0):
    for name, values in (("a", GREY), ("b", GREY // 2)):
        (root / name).mkdir(parents=True)
        deep = offset + (values / 255 * top).round().astype(np.uint16)
        Image.fromarray(deep).save(root / name / "0.png")
    return root


@pytest.mark.parametrize("top", [255, 1023, 4095])
def test_deep_grey_keeps_its_contrast_on_one_scale(tmp_path, top):
    learner = uf.Learner(epochs=1, augment=False)
    with pytest.warns(uf.InputWarning, match=f"reads 0 as black and {top} as white"):
        learner.learn(save_deep(tmp_path / "first", top))
    learner.save(tmp_path / "model")
    kept = uf.Learner.load(tmp_path / "model")._state.framing
    later = read(tmp_path / "first/b", Framing(1, 12, 16, value_range=kept.value_range))
    assert torch.equal(later[0, 0], torch.from_numpy(GREY // 2))
    with pytest.warns(uf.InputWarning, match=f"outside 0 to {top}.*a/0.png"):
        learner.predict(save_deep(tmp_path / "brighter", 2 * top))


def test_a_stated_range_and_the_class_level_on_the_command_line(tmp_path):
    images = save_deep(tmp_path / "data/train", 255, offset=30_000).parent
    with pytest.warns(uf.InputWarning, match="few grey levels.*--value-range"):
        read(images / "train/a")
    options = [
        "--backbone",
        "resnet32",
        "--epochs",
        "1",
        "--class-level",
        "2",
        "--value-range",
        "30000",
        "30255",
    ]
    assert main(["learn", str(tmp_path / "model"), str(images), *options]) == 0
    learner = uf.Learner.load(tmp_path / "model")
    assert learner.names == {0: "a", 1: "b"} and learner.config["value_range"] == [30_000, 30_255]
    assert len(learner.memory.images.unique()) > 100


def test_a_tiff_with_white_as_zero(tmp_path):
    Image.fromarray((255 - GREY).astype(np.uint16) * 257).save(path := tmp_path / "a.tif")
    tag = struct.pack("<HHI", 262, 3, 1)
    assert tag + b"\1\0" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(tag + b"\1\0", tag + b"\0\0"))
    assert (read(path) == torch.from_numpy(GREY)).all()


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_pages_that_are_left_out_are_named(tmp_path, suffix):
    first, second = Image.fromarray(GREY), Image.fromarray(255 - GREY)
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.warns(uf.InputWarning, match=f"several pages.*a.{suffix}"):
        assert (read(tmp_path) == torch.from_numpy(GREY)).all()


def test_pixels_that_the_reading_destroys_are_named(tmp_path):
    white, edge = np.full_like(GREY, 255), np.zeros((12, 160), np.uint8)
    edge[:, :16] = GREY
    Image.fromarray(np.dstack([white, GREY])).save(tmp_path / "a white logo.png")
    Image.fromarray(np.dstack([GREY, white * 0])).save(tmp_path / "b no alpha.png")
    Image.fromarray(edge).save(tmp_path / "c at the edge.png")
    Image.fromarray(GREY * np.float32(1e-9)).save(tmp_path / "d faint.tif")
    Image.fromarray(white).save(tmp_path / "e blank.png")
    with pytest.warns(uf.InputWarning) as caught:
        read(tmp_path)
    (message,) = (str(w.message) for w in caught if "blank once" in str(w.message))
    assert message.endswith(": a white logo.png, b no alpha.png, c at the edge.png, d faint.tif")


def test_heic_is_read_or_its_package_is_named(tmp_path, python):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (64, 48), (200, 100, 50))).save(tmp_path / "IMG_0001.HEIC")
    code = """
import ucl_fast as uf
try:
    print(uf.ImageFolder(".")[0].size)
except ValueError as error:
    print(error)
"""
    assert python(code) == "(64, 48)"
    assert "pip install pillow-heif" in python(
        "import sys; sys.modules['pillow_heif'] = None" + code
    )


@pytest.mark.parametrize(
    ("tag", "kind", "value"), [(282, 2, "72"), (282, 2, "7"), (282, 2, "72/1"), (315, 3, 7)]
)
def test_a_jpeg_with_a_tag_of_the_wrong_type(tmp_path, tag, kind, value):
    def save(name, extra):
        tags = TiffImagePlugin.ImageFileDirectory_v2()
        for number, (code, content) in {274: (3, 6), 296: (3, 2), **extra}.items():
            tags.tagtype[number], tags._tags_v2[number] = code, content
        exif = b"Exif\0\0II*\0\x08\0\0\0" + tags.tobytes(8)
        Image.fromarray(GREY).rotate(90, expand=True).save(tmp_path / name, exif=exif)
        return read(tmp_path / name, FRAME)

    odd = save("odd.jpg", {tag: (kind, value)})
    assert torch.equal(odd, save("sound.jpg", {}))
    assert (odd.int() - torch.from_numpy(GREY)).abs().float().mean() < 20
