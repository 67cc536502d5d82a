"""Each detector's own work beside pytorch-ood's: fitting on 10,000 rows, and scoring 10,000 more.

The rows are like a ResNet-50's on ImageNet: 2,048 features after a ReLU, and 1,000 classes. Where
pytorch-ood would take minutes, the case says what was made smaller for both.
"""

import functools
import statistics
import time
from types import SimpleNamespace

import pytest
import torch
from peers import optional
from timing import PAUSE, take_turns
from torch import nn
from torch.nn import functional as F

import ucl_fast as uf

theirs = optional("pytorch_ood.detector")
GROUP = "Detectors at 10,000 x 2,048, 1,000 classes"
QUICK = ["MaxSoftmax", "EnergyBased", "MaxLogit", "Entropy", "GEN", "WeightedEBO", "ODIN"]
FITTED = ["KLMatching", "TemperatureScaling", "MCM", "NCI", "SHE", "fDBD", "PNML", "ViM"]
FITTED += ["KNN", "NNGuide"]
# Their eigenvectors and inverses are float32, and their searches for a parameter stop early.
TOLERANCES = dict.fromkeys(["ViM", "PNML", "OpenMax", "TemperatureScaling"], 5e-3)


@functools.lru_cache(1)
def problem(n_classes=1000, n_rows=10_000, n_queries=10_000, width=2048):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    centres, y = noise(n_classes, width), torch.arange(n_rows) % n_classes
    x = (centres[y] + noise(n_rows, width)).relu()
    likeness = torch.linspace(1, 0.2, n_queries)[:, None]  # from known to novel
    labels = torch.arange(n_queries) % n_classes
    queries = (centres[labels] * likeness + noise(n_queries, width)).relu()
    head = nn.Linear(width, n_classes).requires_grad_(False)
    head.weight.copy_((centres - centres.mean(0)) * 24 / width)
    head.bias.copy_(noise(n_classes) / 10)
    return SimpleNamespace(
        x=x, y=y, queries=queries, head=head, logits=head(x), query_logits=head(queries)
    )


def job(library, name, case):
    """Makes the detector, fits it and scores. ODIN's model passes the logits through."""
    head = case.head
    arguments = {
        **dict.fromkeys(["fDBD", "NCI", "NNGuide", "PNML", "SHE"], (head,)),
        "ViM": (head.in_features // 4, head.weight, head.bias),
        "MCM": (head.weight,),
        "WeightedEBO": (torch.linspace(0.1, 2, head.out_features),),
    }.get(name, ())

    def run():
        if name == "ODIN":
            return library.ODIN(nn.Identity())(case.query_logits)
        is_ours = library is not theirs  # whose OpenMax would drop tails that rank backwards
        options = {"keep_tails": True} if is_ours and name == "OpenMax" else {}
        detector = getattr(library, name)(None, *arguments, **options)
        if hasattr(detector, "fit_logits"):
            return detector.fit_logits(case.logits, case.y).predict_logits(case.query_logits)
        return detector.fit_features(case.x, case.y).predict_features(case.queries)

    return run


def agree(ours, peer, tolerance=1e-3):
    size = float(ours.abs().median())
    torch.testing.assert_close(ours, peer.detach().to(ours), rtol=tolerance, atol=tolerance * size)


def once(call):
    time.sleep(PAUSE)
    start = time.perf_counter()
    return call(), time.perf_counter() - start


@pytest.fixture(scope="module")
def ratios():
    return {}


@pytest.fixture
def race(benchmark, record):
    """Times two calls, the slow ones once, and records the row. Gives the ratio."""

    def run(title, ours, peer, check):
        answer, seconds = benchmark.pedantic(once, [ours])
        if peer is None:
            return record(GROUP, title, seconds, {"pytorch-ood": None})
        expected, peer_seconds = once(peer)
        check(answer, expected)
        if peer_seconds < 0.7:
            seconds, peer_seconds = take_turns({"ours": ours, "peer": peer})[1].values()
        record(GROUP, title, seconds, {"pytorch-ood": peer_seconds})
        return peer_seconds / seconds

    return run


def whole_job(race, name, case, title):
    job(uf.detectors, name, problem.__wrapped__(4, 600, 8, 512))()  # loads what it needs
    ours, peer = (library and job(library, name, case) for library in (uf.detectors, theirs))
    return race(title, ours, peer, functools.partial(agree, tolerance=TOLERANCES.get(name, 1e-3)))


@pytest.mark.parametrize(
    "name", [*QUICK, *FITTED, pytest.param("OpenMax", marks=pytest.mark.large)]
)
def test_fitting_and_scoring(race, ratios, name):
    ratios[name] = whole_job(race, name, problem(), name)


@pytest.mark.parametrize(
    "name",
    [
        "Mahalanobis",
        "RMD",
        pytest.param("MahalanobisPlusPlus", marks=pytest.mark.large),
        pytest.param("RMDPlusPlus", marks=pytest.mark.large),
    ],
)
def test_shared_covariance(race, ratios, note, name):
    """pytorch-ood multiplies every query by a 2,048 x 2,048 matrix for every class."""
    whole, plain = problem(), name.removesuffix("PlusPlus")
    case = SimpleNamespace(**vars(whole) | {"queries": whole.queries[::200]})

    def peer():
        given = vars(case).copy()
        if plain != name:
            given.update(x=F.normalize(case.x), queries=F.normalize(case.queries))
        return job(theirs, plain, SimpleNamespace(**given))()

    ours = job(uf.detectors, name, case)
    ratios[name] = race(f"{name}, scoring only 50 rows", ours, theirs and peer, agree)
    note(f"{name} with all 10,000 rows scored: {once(job(uf.detectors, name, whole))[1]:.1f} s.")


@pytest.mark.parametrize(
    ("name", "shape", "title"),
    [
        ("OpenMax", (100, 1000, 1000), "OpenMax, only 100 classes and 1,000 rows"),
        ("GMM", (10, 100, 1000), "GMM, only 10 classes of 10 rows, scoring 1,000"),
    ],
)
def test_at_a_smaller_shape(race, ratios, note, name, shape, title):
    """pytorch-ood's OpenMax takes a minute at the whole shape, and its GMM over 200 GB."""
    ratios.setdefault(name, whole_job(race, name, problem.__wrapped__(*shape), title))
    note(f"{name} at the whole shape: {once(job(uf.detectors, name, problem()))[1]:.1f} s.")


def test_the_geometric_mean(benchmark, ratios, note):
    if not ratios or theirs is None:
        pytest.skip("needs the ratios above")
    mean = benchmark.pedantic(statistics.geometric_mean, [list(ratios.values())])
    note(f"The geometric mean over these {len(ratios)} detectors is {mean:.1f}x.")
