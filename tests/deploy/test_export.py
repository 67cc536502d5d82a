"""Runs exported files in ONNX Runtime and through torch.export."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
import pytorch_ood.detector
import timm
import torch
from helpers import Classifier, blob_learner, blobs, small_learner, task, tensors
from torch import nn

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.rows import Rows
from ucl_fast.deploy import graphs, resize
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.learner.access import scorer_of
from ucl_fast.models.network import Outputs

slow = pytest.mark.slow


def opened(path):
    """The file as a function of an array, and its metadata, as a user would get them."""
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        stored = session.get_modelmeta().custom_metadata_map
        metadata = {key: json.loads(text) for key, text in stored.items()}
        return lambda x: session.run(["labels", "scores", "is_novel"], {"inputs": x}), metadata
    extra = {"metadata.json": ""}
    module = torch.export.load(path, extra_files=extra).module()

    def run(x):
        return [value.numpy(force=True) for value in module(torch.from_numpy(x)).values()]

    return run, json.loads(extra["metadata.json"])


def assert_same(got, expected):
    np.testing.assert_array_equal(got[0], expected[0])
    np.testing.assert_allclose(got[1], expected[1], rtol=1e-3, atol=1e-5)
    np.testing.assert_array_equal(got[2], expected[2])


WITHOUT_US = """
import json, sys
sys.modules["ucl_fast"] = None
import numpy as np
x = np.load("x.npy")
import onnxruntime
session = onnxruntime.InferenceSession("out/model.onnx")
runs = [session.run(["labels", "scores", "is_novel"], {"inputs": x[:n]}) for n in (1, 2, 90)]
assert "torch" not in sys.modules
import torch
module = torch.export.load("out/model.pt2").module()
runs += [module(torch.from_numpy(x[:n])).values() for n in (1, 2, 90)]
print(json.dumps([[field.tolist() for field in run] for run in runs]))
"""


def test_the_command_writes_one_file_that_runs_without_us(tmp_path, python, capsys):
    learner = blob_learner()
    learner.learn(blobs([7, 9], 40)[0], np.repeat([30, 12], 40))
    learner.merge(30, 1)
    learner.drop(2)
    learner.rename(30, 'tigre "du" Bengale, é')
    learner.save(tmp_path / "saved")
    x = blobs([0, 1, 2, 3, 7, 9, 15, 16, 17], 10, seed=1)[0]
    np.save(tmp_path / "x.npy", x)
    (out := tmp_path / "out").mkdir()
    for name in ("model.onnx", "model.pt2"):
        options = ["--accept", "0.9", "--check", str(tmp_path / "x.npy")]
        assert main(["export", str(tmp_path / "saved"), str(out / name), *options]) == 0
        assert "It takes float32 (n, 32)." in capsys.readouterr().out
        metadata = opened(out / name)[1]
        assert metadata["names"] == {"30": 'tigre "du" Bengale, é'}
        assert metadata["classes"] == [0, 3, 4, 12, 30] and metadata["accept"] == 0.9
        assert str(uf.__path__[0]).encode() not in (out / name).read_bytes()
    assert sorted(path.name for path in out.iterdir()) == ["model.onnx", "model.pt2"]
    expected = learner.decide(x, accept=0.9)
    assert set(expected.labels[10:20]) == {30} and 30 < expected.is_novel.sum() < 60
    np.testing.assert_array_equal(expected.scores > metadata["threshold"], expected.is_novel)
    for n, got in zip((1, 2, 90) * 2, json.loads(python(WITHOUT_US)), strict=True):
        assert_same(got, [field[:n] for field in expected])

    x[0, 3], x[1, 0] = np.nan, np.inf
    for path in out.iterdir():
        _, scores, is_novel = opened(path)[0](x[:3])
        assert np.isnan(scores).tolist() == [True, True, False] and is_novel[:2].all()


@pytest.mark.parametrize(
    ("method", "suffix"),
    [
        ("refine", ".onnx"),
        ("lucir", ".pt2"),
        pytest.param("distill", ".onnx", marks=slow),
        pytest.param("lucir", ".onnx", marks=slow),
        pytest.param("prototypes", ".onnx", marks=slow),
        pytest.param("refine", ".pt2", marks=slow),
    ],
)
def test_resnet32(method, suffix, shapes, tmp_path):
    learner = uf.Learner(method=method, epochs=1, batch_size=16, holdout=0.25, device="cpu")
    learner.learn(*task(shapes, [0, 1, 2]))
    learner.learn(*task(shapes, [3, 4]))
    before = learner.decide(shapes["x_test"])
    done = uf.export(learner, path := tmp_path / f"model{suffix}")
    run, metadata = opened(path)
    assert metadata == done.metadata and done.n_checked >= 20
    assert metadata["input"] == {"dtype": "uint8", "shape": ["n", 8, 8, 3]}
    assert_same(run(shapes["x_test"]), before)
    np.testing.assert_array_equal(learner.decide(shapes["x_test"]).scores, before.scores)


def test_floats_and_a_backbone_of_ones_own(shapes, tmp_path):
    learner = small_learner(holdout=0.25, epochs=2, device="cpu")
    learner.learn(*task(shapes, [0, 1, 2, 3]))
    uf.export(learner, tmp_path / "model.pt2", floats=True)
    x = tensors(shapes, "test")[0].numpy()
    assert_same(opened(tmp_path / "model.pt2")[0](x), learner.decide(x))


@pytest.mark.parametrize(
    "framing",
    [
        Framing(3, 28, 28, 0.875, "bicubic", transform="torchvision"),
        Framing(3, 32, 32, 0.95, "bilinear", transform="center"),
        Framing(3, 32, 20, 0.9, "bicubic", transform="squash"),
    ],
)
def test_scaling_gives_pillows_very_pixels(framing):
    generator = torch.Generator().manual_seed(0)
    for size in [(32, 32), (9, 13), (200, 131), (63, 95), (1, 1), (3, 400), (152, 56), (400, 3)]:
        x = torch.randint(256, (2, *size, 3), generator=generator, dtype=torch.uint8)
        expected = framing(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        assert torch.equal(resize.resize_and_crop(x, framing), expected.double())


@pytest.fixture
def pretrained_learner(shapes, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, **options: create(name, **options | {"pretrained": False}),
    )

    def make(name, **settings):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            learner = uf.Learner(backbone=name, image_size=32, holdout=0.25, **settings)
            learner.learn(*task(shapes, [0, 1, 2, 3]))
        return learner

    return make


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("test_resnet", ".onnx"),
        pytest.param("test_vit", ".onnx", marks=slow),
        pytest.param("test_vit", ".pt2", marks=slow),
    ],
)
def test_a_pretrained_backbone_takes_any_size(name, suffix, pretrained_learner, shapes, tmp_path):
    learner = pretrained_learner(f"timm:{name}")
    done = uf.export(learner, path := tmp_path / f"model{suffix}")
    run, metadata = opened(path)
    assert metadata["input"]["shape"] == ["n", "height", "width", 3] and done.n_checked == 96 + 3
    for rows, columns in [(1, 1), (4, 4), (19, 7), (3, 40)]:
        x = shapes["x_test"][:8].repeat(rows, 1).repeat(columns, 2)
        assert_same(run(x), learner.decide(x))


def test_a_learner_around_a_classifier(tmp_path):
    x, y = blobs(range(4), 60)
    classifier = nn.Linear(32, 4).requires_grad_(False)
    classifier.weight[:] = torch.from_numpy(x).view(4, 60, 32).mean(1)[[1, 0, 2, 3]]
    learner = uf.Learner(backbone=None, classifier=classifier, class_names=[*"abcd"])
    learner.learn(x[y < 3], y[y < 3])
    learner.learn(blobs([8], 40)[0], ["e"] * 40)
    uf.export(learner, tmp_path / "model.pt2")
    run, metadata = opened(tmp_path / "model.pt2")
    fresh = blobs([0, 1, 3, 8], 5, seed=1)[0]
    assert run(fresh)[0].tolist() == np.repeat([1, 0, 3, 4], 5).tolist()
    assert_same(run(fresh), learner.decide(fresh))
    assert metadata["names"] == dict(zip("01234", "abcde", strict=True))


def test_a_classifier_of_images_fixes_their_size(pretrained_learner, shapes, tmp_path):
    around = {"classifier": Classifier(), "class_names": [*"abcdef"]}
    learner, x = pretrained_learner("timm:test_resnet", **around), shapes["x_test"]
    path = tmp_path / "model.pt2"
    with pytest.raises(ValueError, match="inputs is None; your classifier may take only one size"):
        uf.export(learner, path)
    assert uf.export(learner, path, inputs=x[:2]).metadata["input"]["shape"] == ["n", 8, 8, 3]
    assert_same(opened(path)[0](x), learner.decide(x))
    with pytest.raises(ValueError, match="takes each image at its own size"):
        uf.export(learner, path, inputs=x, floats=True)
    around["classifier_transform"] = lambda image: torch.zeros(3, 8, 8)
    with pytest.raises(ValueError, match="classifier_transform, which runs in Python"):
        uf.export(pretrained_learner("timm:test_resnet", **around), path, inputs=x)


@pytest.mark.parametrize("kind", ["logits", "theirs", "features", "head", "maps", "function"])
def test_a_calibrated_detector(kind, shapes, tmp_path):
    model, (x, y), fresh = Classifier(), tensors(shapes, "train"), tensors(shapes, "test")[0]
    nearest = uf.detectors.KNN(model.features, k=3).fit([(x[:80], y[:80])])
    detector = {
        "logits": uf.detectors.EnergyBased(model),
        "theirs": pytorch_ood.detector.EnergyBased(model),
        "maps": uf.detectors.RankFeat(
            model.encoder[:3], nn.Sequential(*model.encoder[3:], model.head)
        ),
        "function": lambda images: images.std((1, 2, 3)),
    }.get(kind, nearest)
    model.train(kind in ("logits", "features", "head"))
    guard, has_labels = uf.calibrate(detector, x[80:]), kind not in ("features", "function")
    options = {"head": model.head} if kind == "head" else {}
    options |= {"names": [*"abcdef"]} if has_labels else {}
    path = tmp_path / ("model.onnx" if kind == "maps" else "model.pt2")
    assert uf.export(guard, path, inputs=x[80:], **options)[1:] == (64, 0)
    assert model.training == (kind in ("logits", "features", "head"))
    run, metadata = opened(path)
    with torch.no_grad():
        expected = guard(fresh)
        labels = model.eval()(fresh).argmax(1) if has_labels else torch.full((60,), -1)
    assert_same(run(fresh.numpy()), [labels, expected.score, expected.is_novel])
    assert metadata["threshold"] == guard.threshold and len(metadata["names"]) == 6 * has_labels


def test_what_cannot_be_exported_is_refused_and_the_old_file_stays(shapes, tmp_path, monkeypatch):
    model, x = Classifier().eval(), tensors(shapes, "train")[0]
    (path := tmp_path / "model.pt2").write_text("old")

    def refused(message, decider, error=ValueError, path=path, **options):
        with pytest.raises(error, match=message):
            uf.export(decider, path, **options)

    for odin in (uf.detectors.ODIN, pytorch_ood.detector.ODIN):
        guard = uf.Calibrated(odin(model))
        refused("cannot export ODIN: it takes a gradient", guard, inputs=x)
    refused("AdaSCALE: it takes a gradient", uf.Calibrated(uf.detectors.AdaSCALE(None)), inputs=x)
    refused("ODIN: it takes a gradient", blob_learner(detector="odin"))
    refused("no images to set a threshold", blob_learner(method="distill", epochs=1, holdout=0))
    refused("learned nothing", uf.Learner())
    refused("a detector with a threshold", uf.detectors.MaxLogit(model), TypeError)
    refused("not calibrated", uf.Calibrated(uf.detectors.MaxLogit(model)), inputs=x)
    guard = uf.calibrate(uf.detectors.MaxLogit(model), x)
    refused("inputs is None", guard)
    refused("inputs is empty", guard, inputs=x[:0])
    refused("names has 2 entries", guard, inputs=x, names=["a", "b"])
    refused("accept and floats are for a learner", guard, inputs=x, accept=0.9)
    refused("head is for a detector that reads features", guard, inputs=x, head=model.head)
    refused("a learner has its own", blob_learner(), names=["a"])
    refused("floats is for images", blob_learner(), floats=True)
    refused(r"expected an \.onnx or \.pt2 file", guard, path=tmp_path / "model.pt")
    refused("in a folder that exists", guard, path=tmp_path / "missing/model.pt2")
    looped = uf.calibrate(lambda rows: torch.stack([row.sum() for row in rows]), x)
    refused("torch.export cannot follow", looped, inputs=x)
    by_batch = uf.calibrate(lambda rows: (rows - rows.mean(0)).square().sum((1, 2, 3)), x)
    refused("where the library gives .* nothing is written", by_batch, inputs=x)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    refused(r"ucl-fast\[onnx\]", guard, ImportError, tmp_path / "model.onnx", inputs=x)
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "old"


@pytest.fixture(scope="module")
def linear_learner(shapes):
    learner = small_learner(holdout=0.25, memory=120, device="cpu")
    learner.learn(*task(shapes, [0, 1, 2]))
    learner.learn(*task(shapes, [3, 4]))
    return learner


def test_every_named_detector_runs_in_onnx_runtime(linear_learner, shapes):
    """All in one graph, since each export costs seconds whatever its size."""
    head, features = linear_learner.head, torch.from_numpy(linear_learner.embed(shapes["x_test"]))
    named = {name: name for name in NAMED_DETECTORS if name != "odin"}
    # Its default steps, pytorch-ood's, run below zero on logits that it classifies this well.
    temperature = uf.detectors.TemperatureScaling(None, dtype=torch.float64)
    named["temperature_scaling"] = temperature.load_state_dict({"t": torch.tensor(1.7)})
    scorers = [scorer_of(linear_learner, detector) for detector in named.values()]

    def compute(z):
        out = Outputs(z, head(z))
        scores = [scorer(Rows(z, True), out).double() for scorer in scorers]
        return out.logits.argmax(1), torch.stack(scores, 1)

    onnx = graphs.OnnxFormat()
    run = onnx.open(onnx.write(graphs.Graph(compute, 0.0, [head], features), {}))
    got = torch.cat([run(part)[1] for part in features.split([1, 59])])
    with torch.no_grad():
        expected = compute(features)[1]
    # These features have both signs, so the exponent of ASH and SCALE can overflow.
    has_scores = ~expected.isnan().any(1)
    assert torch.equal(got.isnan(), expected.isnan()) and has_scores.float().mean() > 0.9
    errors = ((got - expected)[has_scores].abs() / expected[has_scores].std(0)).amax(0)
    assert {name: float(e) for name, e in zip(named, errors, strict=True) if not e < 1e-3} == {}
