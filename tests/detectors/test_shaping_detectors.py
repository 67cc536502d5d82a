"""Tests what the detectors that change activations have in common."""

import inspect

import numpy as np
import pytest
import torch
from helpers import same_state
from shaping_cases import Net, images
from torch import nn

import ucl_fast as uf
from ucl_fast import detectors
from ucl_fast.detectors import AdaSCALE, predict_together
from ucl_fast.detectors.core.registry import NAMED_DETECTORS

ON_MAPS = ["ASH", "SCALE", "ReAct", "VRA", "RankFeat"]
CASES = [
    *((name, {}) for name in [*ON_MAPS, "LTS"]),
    ("ASH", {"variant": "ash-p", "percentile": 0.9}),
    ("ASH", {"variant": "ash-b", "percentile": 0.8}),
    ("SCALE", {"percentile": 0.0, "detector": lambda logits: -logits.amax(1)}),
    ("ReAct", {"percentile": 0.99}),
    ("VRA", {"lower_percentile": 0.6, "upper_percentile": 0.9}),
    ("LTS", {"p": 0.3}),
    ("DICE", {"p": 0.7}),
    ("DICE", {"p": 0.0}),
]


def fitted(name, net, library=detectors, **options):
    parts = (net.maps, net.rest) if name in ON_MAPS else (net.features, net.fc)
    if name == "DICE":
        parts = net.features, net.fc.weight, net.fc.bias
    data = torch.utils.data.TensorDataset(images(0), torch.arange(30) % 7 - 1)
    return getattr(library, name)(*parts, **options).fit(torch.utils.data.DataLoader(data, 16))


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("pytorch_ood.detector")


@pytest.mark.parametrize(("name", "options"), CASES)
def test_the_values_and_arguments_are_pytorch_oods(theirs, name, options):
    net, x = Net(), images(1)
    ours, peer = fitted(name, net, **options), fitted(name, net, theirs, **options)
    torch.testing.assert_close(ours(x), peer(x), rtol=1e-5, atol=1e-5)
    assert isinstance(ours, type(peer).__mro__[1])
    assert name == "DICE" or name == "LTS" or not isinstance(ours, theirs.LTS.__mro__[1])
    assert ours.hyperparameter_space == peer.hyperparameter_space
    assert ours.requires_fit == peer.requires_fit
    wanted, given = (list(inspect.signature(type(d)).parameters) for d in (peer, ours))
    assert given[: len(wanted)] == wanted
    if hasattr(peer, "threshold"):
        assert ours.threshold == pytest.approx(peer.threshold, rel=1e-5)


@pytest.mark.parametrize("name", ON_MAPS)
def test_a_linear_head_gets_the_means_of_the_maps(name):
    net, x = Net(), images(1)
    detector = fitted(name, net)
    expected, detector.head = detector(x), net.fc
    maps = net.maps(x).detach().contiguous(memory_format=torch.channels_last)
    before = maps.clone()
    torch.testing.assert_close(detector.predict_feature_maps(maps), expected)
    np.testing.assert_allclose(detector.predict_feature_maps(maps.numpy()), expected, rtol=1e-5)
    assert torch.equal(maps, before) and detector.predict_feature_maps(maps[:0]).shape == (0,)


@pytest.mark.parametrize("name", ["ash", "scale", "react", "vra", "lts", "dice"])
def test_by_name_on_features_and_from_a_saved_state(name):
    net, y = Net(), torch.zeros(30, dtype=torch.int64)
    known, z = (net.features(images(seed)).detach() for seed in (0, 1))
    detector, again = (NAMED_DETECTORS[name](None, dtype=torch.float64) for _ in range(2))
    with pytest.raises(detectors.NoModelError, match="has no head"):
        detector.fit_features(known, y).predict_features(z)
    detector.head = again.head = net.fc
    expected = detector.fit_features(known, y).predict_features(z)
    assert expected.dtype == torch.float64 and expected.isfinite().all()
    z[3, 0] = expected[3] = torch.nan
    scores = again.load_state_dict(detector.state_dict()).predict_features(z)
    torch.testing.assert_close(scores, expected, equal_nan=True)


@pytest.mark.parametrize("way", ["methods", "no logits", "modules", "head and pool"])
@pytest.mark.parametrize("with_adascale", [False, True])
def test_all_share_one_pass(way, with_adascale):
    net, x = Net(), images(1)
    names = [*ON_MAPS, "LTS", "DICE", "fDBD", *["AdaSCALE"] * with_adascale]
    group, layers = {name: fitted(name, net) for name in names}, {}
    if way == "modules":
        encoder = nn.Sequential(net.backbone, net.pool)
        for name, detector in group.items():
            detector.encoder = net.backbone if name in ON_MAPS else encoder
    elif way == "head and pool":  # Hooks cannot see a pass call these plain functions.
        features, layers = (lambda x: net.pool(net.backbone(x))), {"head": net.fc, "pool": net.pool}
        for name in names[len(ON_MAPS) :]:
            group[name].encoder = features
    if way in ("methods", "head and pool"):
        group["energy"] = detectors.EnergyBased(net)
    expected, passes = {name: detector(x).detach() for name, detector in group.items()}, []
    net.backbone[0].register_forward_hook(lambda *_: passes.append(1))
    assert same_state(predict_together(group, x, **layers), expected)
    assert len(passes) == 1 + with_adascale and not {"maps", "features"} & vars(net).keys()


def test_a_guard_around_one_that_needs_no_fit():
    guard = uf.calibrate(fitted("ASH", Net()), images(0, 99), accept=0.9)
    assert guard(images(0, 99))[0].sum() == 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda z, fc: detectors.ASH(None, fc, percentile=65), "not a percentage"),
        (lambda z, fc: detectors.ASH(None, fc, "ash-x"), "variant is 'ash-x'"),
        (lambda z, fc: detectors.SCALE(None, fc, 1.0).predict_features(z), "keeps none"),
        (lambda z, fc: detectors.SCALE(None, fc).predict_features(z.T), "expected 4 channels"),
        (lambda z, fc: detectors.RankFeat(None, fc).predict_features(z), "before pooling"),
        (lambda z, fc: detectors.VRA(None, fc, 0.9, 0.1), "lower_percentile is 0.9"),
        (lambda z, fc: detectors.VRA(None, fc).fit_features(z / 0, [0] * 3), "NaN.*row 0"),
        (lambda z, fc: detectors.ReAct(None, fc).fit_features(z / 0, [-1, 0, 0]), "NaN.*row 1"),
        (lambda z, fc: detectors.ReAct(None, fc).fit_features(z, [-1] * 3), "no label of 0"),
        (lambda z, fc: detectors.DICE(None, fc.weight, z[0]), r"b has shape \(4,\)"),
        (lambda z, fc: AdaSCALE(None, fc, percentile=0.8), "expected two fractions"),
        (
            lambda z, fc: detectors.VRA(None, fc).fit_features(z, [0] * 3).predict_features(z.T),
            r"expected \(4,\), as in fitting",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(3, 4), nn.Linear(4, 2))
