"""OpenOOD is not on PyPI, so a stand-in has its base class's constructor."""

import pickle
import sys
import types

import pytest
import torch
from helpers import DETECTORS, Classifier, answered, make_detector, tensors, unfitted

from ucl_fast import detectors


class BasePostprocessor:
    def __init__(self, config):
        self.config = config


class Network(Classifier):
    def forward(self, x, return_feature=False):
        features = self.encoder(x)
        return (self.head(features), features) if return_feature else self.head(features)


@pytest.fixture(autouse=True)
def openood(monkeypatch):
    module = types.SimpleNamespace(BasePostprocessor=BasePostprocessor)
    monkeypatch.setitem(sys.modules, "openood.postprocessors", module)


@pytest.mark.parametrize("has_model", [False, True])
@pytest.mark.parametrize("name", DETECTORS)
def test_classes_and_confidences(shapes, name, has_model):
    net, (x, _), (images, labels) = (
        Network().eval(),
        tensors(shapes, "test"),
        tensors(shapes, "train"),
    )
    if name == "SHE":
        images, labels = answered(net, images)
    reference = make_detector(name, net, shapes)
    on_own_part = has_model or name == "RankFeat"  # RankFeat reads more than the features.
    adapter = detectors.as_openood(reference if on_own_part else unfitted(name, None, net.head))
    assert isinstance(adapter, BasePostprocessor) and adapter.APS_mode is False
    split = "val" if name in ("TemperatureScaling", "ReAct", "VRA", "AdaSCALE") else "train"
    adapter.setup(net, {split: [{"data": images, "label": labels}]}, {})
    with torch.no_grad():
        predicted, confidence = adapter.postprocess(net, x)
    assert torch.equal(predicted, net(x).argmax(1))
    torch.testing.assert_close(confidence, -reference(x))


def test_the_evaluator_can_search():
    original = detectors.GEN(None)
    adapter = detectors.as_openood(original, search=True)
    assert adapter.APS_mode and not adapter.hyperparam_search_done
    adapter.set_hyperparam([values[-1] for values in adapter.args_dict.values()])
    assert adapter.get_hyperparam() == [10, 1000] and original.gamma == 0.1


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("DICE", {"p": 0.3}),
        ("ReAct", {"percentile": 0.5}),
        ("VRA", {"upper_percentile": 0.6, "lower_percentile": 0.3}),
        ("ViM", {"d": 3}),
        ("OpenMax", {"tailsize": 10, "alpha": 3, "euclid_weight": 0.5}),
    ],
)
def test_each_setting_is_fitted(shapes, name, setting, is_fitted, search):
    net, (x, _), (images, labels) = (
        Network().eval(),
        tensors(shapes, "test"),
        tensors(shapes, "train"),
    )
    start = make_detector(name, net, shapes) if is_fitted else unfitted(name, None, net.head)
    adapter, loader = (
        detectors.as_openood(start, search=search),
        [{"data": images, "label": labels}],
    )
    adapter.setup(net, {"train": loader, "val": loader}, {})
    before = adapter.postprocess(net, x)[1]
    adapter.set_hyperparam([*setting.values()])
    after = adapter.postprocess(net, x)[1]
    torch.testing.assert_close(after, -make_detector(name, net, shapes, **setting)(x))
    assert not torch.allclose(before, after)


def test_a_setting_that_could_not_be_fitted_gives_no_scores(shapes):
    net = Network().eval()
    adapter = detectors.as_openood(make_detector("DICE", net, shapes))
    adapter.set_hyperparam([0.3])
    with pytest.raises(RuntimeError, match="fit"):
        adapter.postprocess(net, tensors(shapes, "test")[0])


def test_it_fits_a_detector_on_logits_and_can_be_pickled(shapes):
    net, (x, y) = Network().eval(), tensors(shapes, "train")
    adapter = detectors.as_openood(detectors.RelativeLogit(None))
    adapter.setup(net, {"train": [{"data": x, "label": y}]}, {})
    adapter.hyperparam_search_done = True
    again = pickle.loads(pickle.dumps(adapter))
    assert isinstance(again, BasePostprocessor) and again.hyperparam_search_done
    expected = detectors.RelativeLogit(net).fit([(x, y)])(x)
    torch.testing.assert_close(again.postprocess(net, x)[1], -expected)
