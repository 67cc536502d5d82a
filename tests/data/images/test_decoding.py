"""Image files of every kind give the pixels that they show, or are refused."""

import json
import struct
import zlib

import numpy as np
import pytest
import torch
from image_folders import FRAME, GREY, read
from PIL import Image, ImageDraw, TiffImagePlugin

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.data.images.resize import Framing
from ucl_fast.learner.persistence.versions import read_framing

pytestmark = pytest.mark.filterwarnings("error::ucl_fast.InputWarning")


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
    with pytest.raises(ValueError, match=f"a/0.png.*guessed scale of 0 to {top} cuts off"):
        learner.predict(save_deep(tmp_path / "brighter", 2 * top))


def test_a_stated_range_and_the_class_level_on_the_command_line(tmp_path):
    images = save_deep(tmp_path / "data/train", 255, offset=30_000).parent
    with pytest.raises(ValueError, match=r"few grey levels.*--value-range"):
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


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_pages_that_differ_are_refused(tmp_path, suffix):
    first, second = Image.fromarray(GREY), Image.fromarray(255 - GREY)
    path = tmp_path / f"a.{suffix}"
    first.save(path, save_all=True, append_images=[second], lossless=True)
    with pytest.raises(ValueError, match=f"a.{suffix}.*pages or frames that differ.*of its own"):
        read(tmp_path)
    with Image.open(path) as image:
        with pytest.raises(ValueError, match=r"copy\(\)"):
            read(image)
        assert (read(image.copy()) == torch.from_numpy(GREY)).all()
        image.seek(1)
        assert (read(image) == torch.from_numpy(255 - GREY)).all()
    first.save(tmp_path / "b.png")
    with pytest.warns(uf.SkippedFilesWarning, match=f"a.{suffix}"):
        assert len(uf.ImageFolder(tmp_path, skip_unreadable=True)) == 1


def test_previews_and_repeats_are_no_other_pages(tmp_path):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "twice.tif", save_all=True, append_images=[page])
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "pyramid.tif", new=True) as file:
        page.save(file, "TIFF")
        file.newFrame()
        page.reduce(2).save(file, "TIFF", tiffinfo={254: 1})
    assert (read(tmp_path) == torch.from_numpy(GREY)).all()


def save_deep_colour(path, values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)
    return path


def test_16_bit_colour_is_refused_if_its_top_8_bits_hold_little(tmp_path):
    grey = GREY.astype(np.uint16)
    assert (read(save_deep_colour(tmp_path / "a.png", grey * 257)) == torch.from_numpy(GREY)).all()
    for values in (grey, grey * 16, grey * 2 + 29_300):
        with pytest.raises(ValueError, match=r"16-bit colour.*scale it to 8 bits"):
            read(save_deep_colour(tmp_path / "a.png", values))


def test_an_image_that_the_reading_makes_blank_is_refused():
    white, edge = np.full_like(GREY, 255), np.zeros((12, 160), np.uint8)
    edge[:, :16] = GREY
    for values, cause in [
        (np.dstack([white, GREY]), "is blank on white; save it without transparency"),
        (np.dstack([GREY, white * 0]), "is wholly transparent; save it without transparency"),
        (edge, "its centre is cropped.*crop or pad it"),
        (GREY * np.float32(1e-9), "leaves it blank.*value_range"),
    ]:
        with pytest.raises(ValueError, match=f"item 0 .*{cause}"):
            read(Image.fromarray(values))
        assert len(read(Image.fromarray(values), FRAME.for_previews(8)).unique()) == 1
    assert (read(Image.fromarray(white)) == 255).all()
    assert len(read(Image.fromarray(edge // 64)).unique()) == 1


def drawings(ink, ground, frame=None):
    """Twelve discs and twelve bars, each at its own place."""
    for index in range(24):
        image, left, top = Image.new("RGBA", (32, 32), ground), 7 + index % 3, 7 + index % 4
        pen = ImageDraw.Draw(image)
        pen.rectangle((2, 2, 29, 29), outline=frame or ground)
        if index < 12:
            pen.ellipse((left, top, left + 14, top + 14), ink)
        else:
            pen.rectangle((left, top, left + 14, top + 4), ink)
        yield image


def pixel_learner(**settings):
    return uf.Learner(backbone=torch.nn.Flatten(), method="prototypes", image_size=8, **settings)


@pytest.mark.parametrize(
    "colours",
    [
        ((255, 255, 255, 255), (0, 0, 0, 0)),
        ((255, 255, 255, 255), (255, 255, 255, 0)),
        ((255, 255, 255, 60), (255, 255, 255, 0)),
        ((250, 250, 245, 255), (0, 0, 0, 0)),
        ((0, 0, 0, 255), (0, 0, 0, 0)),
        ((128, 128, 128, 255), (128, 128, 128, 0)),
        ((255, 255, 255, 255), (0, 0, 0, 0), (0, 0, 0, 255)),
    ],
)
def test_drawings_on_a_transparent_ground_are_told_apart(tmp_path, colours):
    images, labels = [*drawings(*colours)], [0] * 12 + [1] * 12
    learner = pixel_learner()
    learner.learn(images, labels)
    learner.save(tmp_path)
    loaded = uf.Learner.load(tmp_path, backbone=torch.nn.Flatten())
    assert loaded.predict(images).tolist() == labels
    disc, bar = read([images[0], images[12]], loaded._state.framing).int()
    assert (disc - bar).abs().max() >= 25


def test_only_a_white_outline_changes_the_ground():
    black, white = (next(drawings((c, c, c, 255), (0, 0, 0, 0))) for c in (0, 255))
    framing = Framing(3, 32, 32, adapts_ground=True)
    assert torch.equal(read(black, framing), read(next(drawings("black", "white")), framing))
    for image in (white, white.convert("LA"), white.quantize()):
        assert read(image, framing).unique().tolist() == [128, 255]


def test_a_framing_that_a_release_saved_gives_its_pixels():
    saved = """{"channels": 1, "height": 12, "width": 16, "crop": 1.0, "stretch": true,
        "interpolation": "bilinear", "transform": null, "border": null,
        "value_range": [0.0, 32767.0]}"""
    framing = read_framing({"framing": json.loads(saved)})
    light = Image.fromarray(np.dstack([np.full_like(GREY, 240), (GREY > 127) * np.uint8(255)]))
    assert read(light, framing).unique().tolist() == [240, 255]
    with pytest.warns(uf.InputWarning, match="few grey levels"):
        thermal = read(Image.fromarray(29_300 + GREY.astype(np.uint16) * 2), framing)
    assert thermal.unique().tolist() == [228, 229, 230, 231, 232]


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
