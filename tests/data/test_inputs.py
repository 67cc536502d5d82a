"""Arrays, lists, loaders and labels, as people have them."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Classifier, blob_learner, blobs, small_learner, task, tensors
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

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
        pictures, tuple(paths), np.array(texts), pd.Series(texts, index=[9, 8, 7, 6, 5]),
        [*map(np.array, pictures)], [{"image": picture} for picture in pictures],
    ):  # fmt: skip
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


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["cat", "dog", np.nan], dtype=object),
        np.array(["cat", "dog", np.nan]),
        ["cat", "dog", float("nan")],
        ["cat", "dog", None],
        ["cat", "dog", " "],
        pd.Series(["cat", "dog", None], dtype="string"),
        pd.Series(["cat", "dog", None], dtype="category"),
        pd.Series([0, 1, None], dtype="Int64"),
        np.ma.masked_equal([0, 1, 2], 2),
        torch.tensor([0, 1, torch.nan]),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_a_missing_label_is_named(labels):
    x = blobs([0, 1, 2], 1)[0]
    for entry in (uf.Learner(backbone=None).learn, detectors.NearestMean(None).fit_features):
        with pytest.raises(ValueError, match="has no label in row 2"):
            entry(x, labels)


def test_a_pandas_column_of_names():
    x, y = blobs([0, 1], 20)
    names = pd.Series(np.array(["dog", "cat"])[y], index=np.arange(40)[::-1], dtype="category")
    learner = uf.Learner(backbone=None)
    learner.learn(pd.DataFrame(x), names)
    assert [learner.names[label] for label in learner.predict(x)] == names.tolist()
    by_name, by_id = (detectors.Mahalanobis(None).fit_features(x, given) for given in (names, y))
    np.testing.assert_allclose(by_name.predict_features(x), by_id.predict_features(x), rtol=1e-5)


def test_an_npz_of_objects_is_refused_with_the_remedy(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 3)), y=np.array(["a", "b"], dtype=object))
    with pytest.raises(ValueError, match=r"Python objects.*np.array\(column, dtype=str\)"):
        uf.Learner(backbone=None).learn(tmp_path / "a.npz")


def batch_shapes(x, y):
    triples = TensorDataset(x, y, torch.arange(len(x)))
    dicts = [{"label": b, "image": a, "id": 7} for a, b in zip(x, y, strict=True)]
    return [triples, DataLoader(triples, 50), DataLoader(dicts, 50)]


@pytest.mark.parametrize("name", ["KNN", "RMD", "RelativeLogit"])
def test_batches_of_other_shapes_fit_and_calibrate_alike(shapes, name):
    (x, y), model = tensors(shapes, "train"), Classifier()

    def threshold(data):
        detector = getattr(detectors, name)(model if name == "RelativeLogit" else model.encoder)
        return uf.calibrate(detector.fit(data), data).threshold

    for data in batch_shapes(x, y):
        torch.testing.assert_close(threshold(data), threshold([(x, y)]), rtol=1e-4, atol=0)


def test_a_learner_takes_those_batches_too():
    x, y = map(torch.from_numpy, blobs([5, 6], 40))
    for data in batch_shapes(x, y):
        learner = blob_learner()
        assert learner.learn(data).labels.tolist() == learner.predict(data).tolist() == y.tolist()


def tokens(classes, seed):
    x, y = blobs(classes, 30, seed)
    noisy = x[:, None] + np.random.default_rng(seed).normal(size=(len(x), 16, 32))
    return nn.functional.layer_norm(torch.tensor(noisy).float(), [32]), y


@pytest.mark.parametrize("shape", [(16, 32), (4, 4, 32)])
def test_features_with_the_channels_last(shape):
    (x, y), known, novel = tokens([0, 1], 0), tokens([0, 1], 1)[0], tokens([2], 1)[0]
    x, known, novel = (values.view(-1, *shape) for values in (x, known, novel))
    with pytest.raises(ValueError, match="channel_axis=-1"):
        detectors.KNN(nn.Identity(), 5).fit([(x, y)])
    with pytest.raises(ValueError, match="channels may be the last axis"):
        detectors.KNN(None, 5).fit_features(x.relu() * torch.arange(32), y)
    stated = detectors.KNN(nn.Identity(), 5, channel_axis=-1).fit([(x, y)])
    assert uf.ood_metrics(stated(known), stated(novel)).auroc == 1


def test_feature_maps_that_come_back_flattened(shapes):
    (x, y), encoder = tensors(shapes, "train"), Classifier().encoder[:3].eval()
    detector = detectors.KNN(encoder, 5).fit([(x, y)])
    torch.testing.assert_close(detector.predict_features(encoder(x).flatten(1)), detector(x))


@pytest.mark.parametrize("scale", [1e-15, 1e-30, 1e18, 1e30])
def test_embeddings_of_any_scale(scale):
    (x, y), batch = blobs(range(5), 80), blobs(range(7), 30, seed=1)[0]
    learner = uf.Learner(backbone=None, memory=400)
    learner.learn(x * np.float32(scale), y)
    found = learner.observe(batch * np.float32(scale))
    assert found.labels.tolist() == blob_learner().observe(batch).labels.tolist()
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


def copied(x, times, noise):
    many = x.repeat(times, 0)
    return many + noise * np.random.default_rng(0).normal(size=many.shape).astype(np.float32)


@pytest.mark.parametrize(("times", "noise"), [(3, 0), (3, 0.03), (12, 0.03)])
def test_copies_count_once_in_the_threshold(times, noise):
    (x, y), learner = blobs(range(10), 40), uf.Learner(backbone=None, holdout=0.25)
    assert learner.learn(copied(x, times, noise), y.repeat(times)).copies == len(x) * (times - 1)
    assert 0.9 < 1 - learner.decide(blobs(range(10), 100, seed=1)[0]).is_novel.mean() < 0.99


def test_copies_of_images_are_not_split_between_training_and_the_threshold(shapes):
    (x, y), learner = task(shapes, [0, 1]), small_learner(holdout=0.25, epochs=1, memory=200)
    assert learner.learn(x.repeat(3, 0), y.repeat(3)).copies == 96 and len(learner.memory) == 36


@pytest.mark.parametrize("noise", [0, 0.03])
def test_copies_of_a_few_rows_make_no_class_and_follow_their_original(noise):
    few, many = copied(blobs([5], 3)[0], 30, noise), copied(blobs([6], 20)[0], 3, noise)
    found = blob_learner().discover(np.concatenate([few, many, blobs(range(5), 20, seed=1)[0]]))
    assert [sorted(rows) for rows in found.members.values()] == [list(range(90, 150))]


@pytest.mark.parametrize("d", [2, 8])
def test_close_rows_in_few_dimensions_are_no_copies(d):
    x = np.random.default_rng(0).normal(size=(3000, d))
    assert uf.Learner(backbone=None).learn(x, np.arange(3000) % 2).copies < 30
