"""Times each detector beside pytorch-ood's, fitting on 10,000 rows and scoring 10,000 more.

The rows are like a ResNet-50's on ImageNet: 2,048 features after a ReLU, and 1,000 classes. Where
pytorch-ood would take minutes, both get a reduced job, which is reported in a table of its own.
"""

import functools
import time
from types import SimpleNamespace

import pytest
import torch
from figure_file import OURS
from peers import optional
from timing import PAUSE, take_turns, time_once
from torch import nn
from torch.nn import functional as F

import ucl_fast as uf

pytorch_ood = optional("pytorch_ood.detector")
FULL_SIZE = "Detectors at ImageNet scale"
REDUCED = "Detectors on reduced jobs"
QUICK = ["MaxSoftmax", "EnergyBased", "MaxLogit", "Entropy", "GEN", "WeightedEBO", "ODIN"]
FITTED = ["KLMatching", "TemperatureScaling", "MCM", "NCI", "SHE", "fDBD", "PNML", "ViM"]
FITTED += ["KNN", "NNGuide"]
# pytorch-ood's eigenvectors and inverses are float32, and its searches for a parameter stop early.
TOLERANCES = dict.fromkeys(["ViM", "PNML", "OpenMax", "TemperatureScaling"], 5e-3)


@functools.lru_cache(1)
def problem(n_classes=1000, n_rows=10_000, n_queries=10_000, width=2048):
    """Returns training rows, queries, a linear head, and the logits of both."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    centres, y = noise(n_classes, width), torch.arange(n_rows) % n_classes
    x = (centres[y] + noise(n_rows, width)).relu()
    likeness = torch.linspace(1, 0.2, n_queries)[:, None]  # The queries go from known to novel.
    labels = torch.arange(n_queries) % n_classes
    queries = (centres[labels] * likeness + noise(n_queries, width)).relu()
    head = nn.Linear(width, n_classes).requires_grad_(False)
    head.weight.copy_((centres - centres.mean(0)) * 24 / width)
    head.bias.copy_(noise(n_classes) / 10)
    return SimpleNamespace(
        x=x, y=y, queries=queries, head=head, logits=head(x), query_logits=head(queries)
    )


def job(library, name, case):
    """Returns a call that makes the detector, fits it and scores. ODIN's model is the identity."""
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
        # By default our OpenMax drops the tails that rank backwards, and pytorch-ood keeps them.
        is_ours = library is not pytorch_ood
        options = {"keep_tails": True} if is_ours and name == "OpenMax" else {}
        detector = getattr(library, name)(None, *arguments, **options)
        if hasattr(detector, "fit_logits"):
            return detector.fit_logits(case.logits, case.y).predict_logits(case.query_logits)
        return detector.fit_features(case.x, case.y).predict_features(case.queries)

    return run


def agree(ours, peer, tolerance=1e-3):
    size = float(ours.abs().median())
    torch.testing.assert_close(ours, peer.detach().to(ours), rtol=tolerance, atol=tolerance * size)


def time_after_pause(call):
    time.sleep(PAUSE)
    return time_once(call)


@pytest.fixture
def race(benchmark):
    """Returns a function that gives our seconds and pytorch-ood's. Slow calls are timed once."""

    def run(ours, peer, check):
        answer, seconds = benchmark.pedantic(time_after_pause, [ours])
        if peer is None:
            return {OURS: seconds, "pytorch-ood": None}
        expected, peer_seconds = time_after_pause(peer)
        check(answer, expected)
        if peer_seconds < 0.7:
            return take_turns({OURS: ours, "pytorch-ood": peer})[1]
        return {OURS: seconds, "pytorch-ood": peer_seconds}

    return run


def race_detector(race, name, case):
    """Times both libraries on the case, after a tiny job that loads what our detector needs."""
    job(uf.detectors, name, problem.__wrapped__(4, 600, 8, 512))()
    ours, peer = (library and job(library, name, case) for library in (uf.detectors, pytorch_ood))
    return race(ours, peer, functools.partial(agree, tolerance=TOLERANCES.get(name, 1e-3)))


def record_reduced(record, name, title, seconds):
    """Records a reduced job, together with our own time on the full one."""
    full_seconds = time_after_pause(job(uf.detectors, name, problem()))[1]
    values = {"Ours on the full job, s": round(full_seconds, 1)}
    record(REDUCED, title, seconds=seconds, values=values)


@pytest.mark.parametrize(
    "name", [*QUICK, *FITTED, pytest.param("OpenMax", marks=pytest.mark.large)]
)
def test_fitting_and_scoring(race, record, name):
    record(FULL_SIZE, name, seconds=race_detector(race, name, problem()))


@pytest.mark.parametrize("name", ["MCM", "NCI", "SHE", "NNGuide", "PNML"])
def test_beside_the_largest_product(benchmark, record, name):
    case = problem()
    right = {"NNGuide": case.x, "PNML": case.x[:2048]}.get(name, case.head.weight)
    left = torch.cat([case.x, case.queries]) if name == "SHE" else case.queries
    calls = {"Time": job(uf.detectors, name, case), "The product": lambda: (left @ right.T).shape}
    seconds = benchmark.pedantic(take_turns, [calls])[1]
    values = {"Time / the product's": round(seconds["Time"] / seconds["The product"], 2)}
    title = f"{name}, {len(left):,} x 2,048 x {len(right):,}"
    record("Detectors beside their matrix products", title, seconds=seconds, values=values)


@pytest.mark.parametrize(
    "name",
    [
        "Mahalanobis",
        "RMD",
        pytest.param("MahalanobisPlusPlus", marks=pytest.mark.large),
        pytest.param("RMDPlusPlus", marks=pytest.mark.large),
    ],
)
def test_shared_covariance(race, record, name):
    """pytorch-ood multiplies every query by a 2,048 x 2,048 matrix for every class."""
    whole, plain = problem(), name.removesuffix("PlusPlus")
    case = SimpleNamespace(**vars(whole) | {"queries": whole.queries[::200]})

    def peer():
        inputs = vars(case).copy()
        if plain != name:
            inputs.update(x=F.normalize(case.x), queries=F.normalize(case.queries))
        return job(pytorch_ood, plain, SimpleNamespace(**inputs))()

    seconds = race(job(uf.detectors, name, case), pytorch_ood and peer, agree)
    record_reduced(record, name, f"{name}, scoring only 50 rows", seconds)


@pytest.mark.parametrize(
    ("name", "shape", "title"),
    [
        ("OpenMax", (100, 1000, 1000), "OpenMax, only 100 classes and 1,000 rows"),
        ("GMM", (10, 100, 1000), "GMM, only 10 classes of 10 rows, scoring 1,000"),
    ],
)
def test_at_a_smaller_shape(race, record, name, shape, title):
    """pytorch-ood's OpenMax takes a minute at the whole shape, and its GMM over 200 GB."""
    record_reduced(record, name, title, race_detector(race, name, problem.__wrapped__(*shape)))
