"""The scale that a learner reads grey images of more than 8 bits on."""

import json
import warnings

import numpy as np
import pytest
import torch
from image_folders import read
from PIL import Image

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.store.checksums import add_checksum

pytestmark = pytest.mark.filterwarnings("error::ucl_fast.InputWarning")


def scan(low, high, seed=0, dtype=np.uint16, spots=()):
    """An image whose values run from `low` to `high`, but for some single pixels."""
    values = np.random.default_rng(seed).permutation(np.linspace(low, high, 256)).astype(dtype)
    values[: len(spots)] = spots
    return Image.fromarray(values.reshape(16, 16))


def learned(images, **settings):
    learner = uf.Learner(backbone=torch.nn.Flatten(), method="prototypes", **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "to fit the grey images|these images have few grey")
        learner.learn(images, np.arange(len(images)) % 2)
    return learner


def levels(learner, image):
    return read(image, learner._state.framing)[0, 0].int()


@pytest.fixture(scope="module")
def ten_bits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    learned([scan(0, 999, seed) for seed in range(40)], holdout=0.5).save(folder)
    return uf.Learner.load(folder, backbone=torch.nn.Flatten())


@pytest.mark.parametrize(
    ("image", "loss"),
    [
        (scan(1100, 4000), "leaves it blank"),
        (scan(1100, 4000, spots=[3]), "leaves it blank"),
        (scan(0, 4000), "cuts off"),
        (scan(1000, 1120), "cuts off"),
        (scan(4000, 4000), "cuts off"),
        (scan(-500, 500, dtype=np.int32), "cuts off"),
        (scan(0, 1, dtype=np.float32), "leaves it few grey levels"),
        (scan(500, 520), "leaves it few grey levels"),
    ],
)
def test_an_image_that_does_not_fit_a_guessed_range_is_refused(ten_bits, image, loss):
    message = rf"item 1 .*guessed scale of 0 to 1023 {loss}.*rebuilt\(value_range=\)"
    for call in (ten_bits.predict, ten_bits.discover, lambda x: ten_bits.learn(x, [5, 5])):
        with pytest.raises(ValueError, match=message):
            call([scan(0, 999), image])


@pytest.mark.parametrize("image", [scan(0, 1100), scan(0, 999, spots=[65535, 40_000, 9000])])
def test_hot_pixels_and_a_slight_excess_are_cut_off(ten_bits, image):
    expected = (np.asarray(image) * (255 / 1023)).round().clip(0, 255)
    np.testing.assert_array_equal(levels(ten_bits, image), expected)


def test_a_stated_range_cuts_off_whatever_leaves_something():
    learner = learned([scan(0, 4000, seed) for seed in range(8)], value_range=(0, 1023))
    assert (levels(learner, scan(0, 4000)) == 255).sum() > 180
    for image in (scan(1100, 4000), scan(1100, 4000, spots=[0]), scan(0, 1, dtype=np.float32)):
        with pytest.raises(ValueError, match="stated scale of 0 to 1023 leaves it blank"):
            learner.predict(image)
    with pytest.warns(uf.InputWarning, match="few grey levels"):
        learner.predict(scan(500, 520))


@pytest.mark.parametrize(
    ("low", "high", "options"),
    [
        (29_300, 29_800, {}),
        (29_300, 29_800, {"spots": [0] * 30 + [65535, 50_000, 17]}),
        (40_000, 40_500, {}),
        (3000, 3600, {}),
        (-1000, 400, {"dtype": np.int32}),
        (293.0, 298.0, {"dtype": np.float32}),
        (0.50, 0.52, {"dtype": np.float32}),
    ],
)
def test_a_narrow_band_keeps_its_contrast_and_its_level(low, high, options):
    learner = learned([scan(low, high, seed, **options) for seed in range(8)])
    shift = (high - low) / 3
    usual, warmer = (levels(learner, scan(low + s, high + s, **options)) for s in (0, shift))
    assert len(usual.unique()) > 100
    assert 38 < (warmer - usual).median() < 48
    with pytest.raises(ValueError, match="guessed scale"):
        learner.predict(scan(low + 4 * shift, high + 4 * shift, **options))


@pytest.mark.parametrize("noise", [0, 1, 20])
def test_even_images_that_differ_only_in_level_are_told_apart(noise):
    bases = [29_300, 29_800] * 8
    images = [scan(base - noise, base + noise, seed) for seed, base in enumerate(bases)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "these images have few grey")
        assert learned(images).predict(images).tolist() == [0, 1] * 8


def test_images_that_no_one_scale_serves_are_refused():
    images = [scan(base, base + 500) for base in (9000, 50_000) * 4]
    with pytest.raises(ValueError, match=r"8 of 8 keep under 16 grey levels.*value_range"):
        learned(images)


@pytest.mark.parametrize("first", [(0, 255, 0, np.uint8), (0, 65_000)])
def test_twelve_bits_on_a_scale_of_sixteen_are_refused(first):
    learner = learned([scan(*first), scan(*first).rotate(90)])
    assert len(levels(learner, scan(0, 65_535)).unique()) == 256
    with pytest.raises(ValueError, match="0 to 65535 leaves it few grey levels"):
        learner.predict(scan(0, 4095))


def test_floats_just_past_0_and_1_are_read(tmp_path):
    paths = [tmp_path / f"{seed}.tif" for seed in range(4)]
    for seed, path in enumerate(paths):
        scan(-0.002, 1.003, seed, np.float32).save(path)
    learner = uf.Learner(backbone=torch.nn.Flatten(), method="prototypes")
    learner.learn(paths, [0, 1, 0, 1])
    expected = (np.asarray(scan(-0.002, 1.003, dtype=np.float32)) * 255).round().clip(0, 255)
    np.testing.assert_array_equal(levels(learner, paths[0]), expected)
    np.testing.assert_array_equal(uf.ImageFolder(tmp_path)[0], expected)
    with pytest.raises(ValueError, match="0 to 255, and the guessed scale of 0 to 1 "):
        learner.predict(scan(0, 255, dtype=np.float32))
    with pytest.raises(ValueError, match="NaN or infinity"):
        learner.predict(scan(0, 1, dtype=np.float32, spots=[np.nan]))


def test_rebuilding_with_a_range_mends_a_refusal(tmp_path):
    paths = [tmp_path / f"{seed}.png" for seed in range(8)]
    for seed, path in enumerate(paths):
        scan(0, 999, seed).save(path)
    rebuilt = learned(paths).rebuilt(value_range=(0, 4095))
    assert len(levels(rebuilt, scan(1100, 4000)).unique()) > 170


def test_a_guessed_range_stays_guessed_in_an_old_file_and_in_a_rebuilt_learner(tmp_path):
    paths = [tmp_path / f"{seed}.png" for seed in range(8)]
    for seed, path in enumerate(paths):
        scan(0, 999, seed).save(path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "to fit the grey images")
        learner = uf.Learner(epochs=1)
        learner.learn(paths, [0, 1] * 4)
        rebuilt = learner.rebuilt()
    learner.save(old := tmp_path / "old")
    values = json.loads((old / "learner.json").read_text())
    del values["framing"]["is_range_guessed"], values["checksum"]
    (old / "learner.json").write_text(json.dumps(add_checksum(values)))
    for each in (rebuilt, uf.Learner.load(old)):
        with pytest.raises(ValueError, match="guessed scale of 0 to 1023 cuts off"):
            each.predict(scan(0, 4000))
    assert main(["rebuild", str(old), str(tmp_path / "new"), "--value-range", "0", "4095"]) == 0
    assert len(uf.Learner.load(tmp_path / "new").predict(scan(0, 4000))) == 1


def test_a_users_classifier_gets_images_on_the_learners_scale():
    seen = []

    def classifier(x):
        seen.append(len(x.unique()))
        return torch.zeros(len(x), 2)

    images = [scan(29_300, 29_800, seed) for seed in range(8)]
    learned(images, classifier=classifier, class_names=["a", "b"]).predict(images[0])
    assert seen[-1] > 100
