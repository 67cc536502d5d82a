"""Loaders, Datasets and encoders' outputs are read alike, whatever their shape."""

import numpy as np
import pytest
import torch
from helpers import Classifier, blob_learner, blobs, small_backbone, small_learner, task, tensors
from image_folders import read
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ucl_fast as uf
from ucl_fast import detectors
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.open import open_source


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
