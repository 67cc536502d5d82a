import inspect

import numpy as np
import pytest
import torch
from helpers import same_state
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


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.backbone = nn.Sequential(nn.Conv2d(3, 40, 3, stride=2), nn.ReLU())
            self.fc = nn.Linear(40, 6)
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def maps(self, x):
        return self.backbone(x)

    def features(self, x):
        return self.pool(self.maps(x))

    def rest(self, maps):
        return self.fc(self.pool(maps))

    def forward(self, x):
        return self.fc(self.features(x))


def images(seed, n=30):
    return 3 * torch.randn(n, 3, 9, 9, generator=torch.Generator().manual_seed(seed))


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


def test_react_with_a_threshold_needs_no_fit_and_scores_each_pixel():
    detector = detectors.ReAct(None, nn.Identity(), threshold=1.0)
    scores = detector.predict_feature_maps(torch.tensor([[[[0.0, 5.0]]]]))
    assert scores.tolist() == [[[0, -1]]]


@pytest.mark.parametrize("size", [(12, 2, 2), (3, 4, 4)])
@pytest.mark.parametrize("second", [0.1, 0.9, 0.999])
def test_rankfeat_parts_close_singular_values(size, second):
    noise = torch.randn(size[0], size[1] * size[2], generator=torch.Generator().manual_seed(0))
    u, s, vh = torch.linalg.svd(noise.double(), full_matrices=False)
    s = second ** torch.arange(len(s)).double()
    maps, rest = ((u * values @ vh).view(1, *size) for values in (s, s * (s < 1)))
    detector = detectors.RankFeat(None, nn.Identity())
    torch.testing.assert_close(detector.shaped(maps), rest)
    for scale in (1e-25, 1e25):
        found = detector.shaped((maps * scale).float()).double() / scale
        torch.testing.assert_close(found, rest, rtol=0, atol=1e-6 / (1 - second))
    assert not detector.shaped(torch.zeros(1, *size)).any()


@pytest.mark.parametrize("variant", ["adascale-a", "adascale-l"])
def test_adascale_against_its_formulas(variant):
    net = Net().double()

    def measure(image):
        image = image[None].double().requires_grad_()
        slope = torch.autograd.grad(net(image).max(), image)[0].flatten()
        step = 0.5 * slope.sign() * (slope.abs().argsort().argsort() < int(0.3 * len(slope)))
        a, moved = net.features(image)[0], net.features(image + step.view(image.shape))[0]
        order = a.argsort(descending=True)
        return a, moved[order[:8]].relu().sum() + 10 * (moved - a)[order[:4]].abs().sum()

    known, expected = torch.stack([measure(image)[1] for image in images(0)[1:]]), []
    for a, shift in map(measure, images(1, 8)):
        percentile = 0.6 + 0.35 * (known > shift).double().mean().item()
        r = a.sum() / a.topk(40 - round(40 * percentile)).values.sum()
        logits = net.fc(a * r.exp()) if variant == "adascale-a" else net.fc(a) * r**2
        expected.append(-logits.logsumexp(0))
    detector = AdaSCALE(net.features, net.fc, variant, (0.6, 0.95), k1=0.2, k2=0.1, o=0.3)
    with torch.inference_mode():
        scores = detector.fit([(images(0).double(), torch.arange(30) - 1)])(images(1, 8).double())
    torch.testing.assert_close(scores, torch.stack(expected))
    assert net.fc.weight.grad is None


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
    elif way == "head and pool":  # functions, which no pass can be seen to call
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
