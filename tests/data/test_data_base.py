"""Arrays of images and embeddings are read in any stated layout, or refused with the cause."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blob_learner, blobs, small_learner, task, tensors
from PIL import Image
from torch import nn

import ucl_fast as uf
from ucl_fast import detectors
from ucl_fast.cli import main
from ucl_fast.data.images.pixels import as_images


@pytest.fixture(scope="module")
def learner(shapes):
    made = small_learner(method="prototypes", image_size=8, holdout=0.3)
    made.learn(shapes["x_train"], shapes["y_train"])
    return made


def test_one_image_and_lists_get_one_label_an_image(shapes, learner, tmp_path):
    x = shapes["x_test"][:5]
    expected, paths = learner.predict(x).tolist(), [tmp_path / f"{i}.png" for i in range(5)]
    pictures = [Image.fromarray(a.repeat(i + 1, 0).repeat(i + 1, 1)) for i, a in enumerate(x)]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    for one in (pictures[0], paths[0], str(paths[0])):
        assert learner.predict(one).tolist() == expected[:1]
    texts = [*map(str, paths)]
    for many in (
        pictures,
        tuple(paths),
        np.array(texts),
        pd.Series(texts, index=[9, 8, 7, 6, 5]),
        [*map(np.array, pictures)],
        [{"image": picture} for picture in pictures],
    ):
        assert learner.predict(many).tolist() == expected


def test_an_array_that_may_be_one_image(shapes, learner):
    image = shapes["x_test"][0]
    with pytest.raises(ValueError, match=r"may be one image or 8 grey ones.*ImageArray"):
        learner.predict(image)
    with pytest.raises(ValueError, match=r"may be one image or 3 grey ones.*ImageArray"):
        learner.predict(image.transpose(2, 0, 1))
    assert len(learner.predict([*image.transpose(2, 0, 1)])) == 3
    assert len(learner.predict(uf.ImageArray(image, channels="none"))) == 8


@pytest.mark.filterwarnings("error::ucl_fast.InputWarning")
@pytest.mark.parametrize("backbone", ["own", "timm:test_resnet"])
def test_a_learner_of_grey_arrays_takes_a_batch_of_three(shapes, tmp_path, monkeypatch, backbone):
    own = {"backbone": nn.Flatten()} if backbone == "own" else {}
    if not own:
        timm = pytest.importorskip("timm")
        make = timm.create_model
        monkeypatch.setattr(
            timm, "create_model", lambda name, pretrained, **more: make(name, **more)
        )
    x, y = shapes["x_train"][..., 0], shapes["y_train"]
    learner = uf.Learner(**{"backbone": backbone} | own, method="prototypes", image_size=16)
    learner.learn(x, y)
    learner.save(tmp_path)
    assert (
        uf.Learner.load(tmp_path, **own).predict(x[:3]).tolist() == learner.predict(x)[:3].tolist()
    )


def test_floats_that_a_filter_left_just_past_the_ends_are_cut_off(shapes, learner):
    x = tensors(shapes, "test")[0]
    x[:, :, 0, 0], x[:, :, 0, 1] = -0.002, 1.003
    assert torch.equal(learner.novelty(x), learner.novelty(x.clamp(0, 1))) and x.max() > 1
    rounded = x.clamp(-1e-6, 1 + 1e-6)
    assert torch.equal(as_images(rounded), rounded)
    with pytest.raises(ValueError, match="not yet normalised"):
        learner.novelty(x * 1.1)


def test_an_image_array_states_its_layout_and_range(shapes, learner):
    x = shapes["x_test"]
    for given in (
        uf.ImageArray(x.transpose(0, 3, 1, 2), channels="first"),
        uf.ImageArray(x / 255, channels="last"),
        uf.ImageArray(x.astype(np.uint16) * 4, channels="last", value_range=(0, 1020)),
        uf.ImageArray(x / 127.5 - 1, channels="last", value_range=(-1, 1)),
    ):
        np.testing.assert_allclose(learner.novelty(given), learner.novelty(x), rtol=1e-3)
    with pytest.raises(ValueError, match="outside value_range, 0 to 100"):
        learner.predict(uf.ImageArray(x, channels="last", value_range=(0, 100)))
    with pytest.raises(ValueError, match="expected 4 axes"):
        uf.ImageArray(x[0], channels="last")


@pytest.mark.parametrize("scale", [1e-15, 1e-30, 1e18, 1e30])
def test_embeddings_of_any_scale(scale):
    (x, y), batch = blobs(range(5), 80), blobs(range(7), 30, seed=1)[0]
    learner = uf.Learner(backbone=None, memory=400)
    learner.learn(x * np.float32(scale), y)
    plain = blob_learner()
    for each, factor in [(learner, scale), (plain, 1)]:  # The folds depend on the rows' bits.
        each.calibrate(blobs(range(5), 20, seed=2)[0] * np.float32(factor))
    found = learner.observe(batch * np.float32(scale))
    assert found.labels.tolist() == plain.observe(batch).labels.tolist()
    with pytest.raises(ValueError, match="SGD needs values around 1"):
        uf.Learner(backbone=None, method="distill").learn(x * scale, y)
    with pytest.raises(ValueError, match="float32 cannot hold"):
        learner.predict(x.astype(np.float64) * scale**4)


def test_sizes_past_use_are_refused_with_the_limit(shapes, tmp_path, capsys):
    wide = np.ones((4, 150_528), np.float32)
    for entry in (uf.Learner(backbone=None).learn, detectors.RMD(None).fit_features):
        with pytest.raises(ValueError, match="150,528 values; the limit is 32,768"):
            entry(wide, [0, 0, 1, 1])
    with pytest.raises(ValueError, match="pad is 100000; expected at most 512"):
        uf.CropFlip(100_000)
    with pytest.raises(ValueError, match="pad is 500; expected at most 16"):
        small_learner(augment=uf.CropFlip(500)).learn(*task(shapes, [0, 1]))
    np.savez(tmp_path / "a.npz", x=shapes["x_train"], y=shapes["y_train"])
    assert main(["learn", str(tmp_path / "m"), str(tmp_path / "a.npz"), "--image-size", "100000"])
    assert "expected at most 4096" in capsys.readouterr().err


def test_the_callers_autocast_changes_nothing(shapes, learner):
    def answers():
        x = shapes["x_test"]
        return [*learner.decide(x), learner.discover(x).scores, learner.novelty(x, detector="odin")]

    with torch.autocast(learner.device.type, torch.bfloat16):
        inside = answers()
    np.testing.assert_array_equal(inside, answers())
