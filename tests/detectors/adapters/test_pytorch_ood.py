"""Against the installed pytorch-ood, and inside it."""

import inspect

import pytest
import torch
from helpers import DETECTORS, LOGITS_DETECTORS, Classifier, assert_exact, make_detector, tensors
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from ucl_fast import detectors as ours

pytest.importorskip("pytorch_ood")

from pytorch_ood import api
from pytorch_ood import detector as theirs
from pytorch_ood.benchmark import Benchmark
from pytorch_ood.utils import GridSearch

SHARED = [name for name in DETECTORS if hasattr(theirs, name)]
# On this untrained model, their OpenMax depends on the batch and their ViM on float32's rounding.
# test_posthoc.py compares those two on features like a trained model's.
STEADY = [name for name in SHARED if name not in ("OpenMax", "ViM")]
OPTIONS = [
    ("MaxSoftmax", {"t": 2.5}),
    ("EnergyBased", {"t": 1000}),
    ("GEN", {"gamma": 2, "M": 3}),
    ("GEN", {"M": 100}),
    ("ODIN", {"eps": 0.01, "temperature": 2, "norm_std": [0.2, 0.3, 0.4]}),
    ("ODIN", {"criterion": F.nll_loss}),
    ("KNN", {"k": 1, "normalize": False}),
    ("KNN", {"k": 3, "metric": "cosine", "algorithm": "brute"}),
]


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in STEADY), *OPTIONS])
def test_the_same_values(shapes, name, options):
    model, (x, _) = Classifier().eval(), tensors(shapes, "test")
    got = make_detector(name, model, shapes, **options)(x)
    expected = make_detector(name, model, shapes, library=theirs, **options)(x)
    # pytorch-ood inverts its scatter matrices in float32.
    tolerance = 1e-4 if name in ("Mahalanobis", "RMD") else 1e-5
    torch.testing.assert_close(got, expected.float(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", SHARED)
def test_the_same_arguments_and_methods(name):
    def arguments(cls):
        found = inspect.signature(cls).parameters.values()
        return [(p.name, p.default) for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]

    mine, model = getattr(ours, name), getattr(theirs, name)
    for (key, default), expected in zip(arguments(mine), arguments(model), strict=True):
        assert expected in [(key, default), (key, inspect.Parameter.empty)]
    assert {n for n in dir(model) if not n.startswith("_")} - set(dir(mine)) == {"info"}
    assert (mine.requires_fit, mine.hyperparameter_space) == (
        model.requires_fit,
        model.hyperparameter_space,
    )


@pytest.mark.parametrize("name", LOGITS_DETECTORS)
def test_a_score_for_each_pixel(name):
    logits = torch.randn(2, 5, 3, 4, generator=torch.Generator().manual_seed(0))
    assert_exact(getattr(ours, name).score(logits), getattr(theirs, name).score(logits))


def test_where_pytorch_ood_is_wrong():
    certain = F.one_hot(torch.tensor([0]), 1000) * 100.0
    assert ours.Entropy.score(certain) < 1e-30 and theirs.Entropy.score(certain) > 1e-3

    # The scatter matrix is singular.
    z = torch.randn(40, 60, generator=torch.Generator().manual_seed(0)) * 10
    labels, queries = torch.arange(40) % 2, z.roll(1, 1)
    detector = ours.Mahalanobis(None).fit_features(z, labels)
    centred = queries.double()[:, None] - detector.mu
    exact = (centred @ torch.linalg.inv(detector.cov) * centred).sum(2).amin(1) / 2
    assert_exact(detector.predict_features(queries), exact)
    rounded = theirs.Mahalanobis(None).fit_features(z, labels).predict_features(queries)
    assert ((rounded - exact).abs() / exact).max() > 0.1


def open_set(shapes):
    x, y = tensors(shapes, "test")
    return TensorDataset(torch.cat([x, x.flip(1)]), torch.cat([y, -torch.ones_like(y)]))


def test_inside_a_benchmark(shapes):
    class Shapes(Benchmark):
        ood_names = ("swapped colours",)

        def train_set(self):
            return TensorDataset(*tensors(shapes, "train"))

        def test_sets(self, known=True, unknown=True):
            return [open_set(shapes)]

    def aurocs(library, names):
        model = Classifier().eval()
        chosen = [make_detector(name, model, shapes, library=library) for name in names]
        # At a temperature of 1000, float32 ties would decide the fourth place.
        chosen[names.index("ODIN")].temperature = 1
        rows = Shapes().evaluate(chosen, {"batch_size": 50})
        return {row["Detector"]: round(row["AUROC"], 4) for row in rows}

    got, expected = aurocs(ours, DETECTORS), aurocs(theirs, STEADY)
    assert list(got) == DETECTORS and {name: got[name] for name in STEADY} == expected


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("GEN", {"gamma": [0.1, 2], "M": [2, 10]}),
        ("KNN", {"k": [1, 90]}),
        # At a temperature of 1000, float32 scores would tie.
        ("ODIN", {"eps": [0, 0.1], "temperature": [1, 10]}),
        ("EnergyBased", {"t": [1, 9]}),
    ],
)
def test_inside_a_grid_search(shapes, name, space):
    def search(library):
        detector = make_detector(name, Classifier().eval(), shapes, library=library)
        fit = DataLoader(TensorDataset(*tensors(shapes, "train")), 50)
        grid = GridSearch(detector, fit, DataLoader(open_set(shapes), 50), space)
        grid.run()
        return [round(result["score"], 4) for result in grid.results_]

    assert search(ours) == search(theirs)


def test_its_exception_handlers_catch_ours():
    with pytest.raises(api.RequiresFittingException):
        ours.RMD(None).predict_features(torch.ones(1, 1))
    with pytest.raises(api.ModelNotSetException):
        ours.ODIN(None)(torch.ones(1, 1))


def test_it_is_not_loaded_by_us_and_may_be_imported_later(python):
    printed = python("""
import sys
from ucl_fast.detectors import KNN
detector = KNN(None)
print("pytorch_ood" in sys.modules)
from pytorch_ood.api import Detector, FeaturesDetector, LogitsDetector
print([isinstance(detector, base) for base in (Detector, FeaturesDetector, LogitsDetector)])
""")
    assert printed.split("\n") == ["False", "[True, True, False]"]


@pytest.mark.parametrize("name", SHARED)
def test_their_keyword_for_the_first_argument_works_too(shapes, name):
    model, (x, y) = Classifier().eval(), tensors(shapes, "train")
    features = model.encoder(x).detach()
    maps = features.view(-1, 4, 2, 2) if name == "RankFeat" else features
    given = {"logits": model.head(features).detach(), "features": features, "feature_maps": maps}
    detector, checked = make_detector(name, model, shapes), 0
    for verb, labels in (("predict", ()), ("fit", (y,))):
        for kind, values in given.items():
            their_call = getattr(getattr(theirs, name), f"{verb}_{kind}", None)
            call = getattr(detector, f"{verb}_{kind}", None)
            if their_call is None or call is None or (name, verb) == ("SHE", "fit"):
                continue
            _, first, *others = inspect.signature(their_call).parameters
            if labels and others[0] in ("args", "kwargs"):
                labels = ()
            got = call(**dict(zip([first, *others], [values, *labels], strict=False)))
            assert got is detector if verb == "fit" else torch.equal(got, call(values))
            checked += 1
    assert checked or name == "ODIN"
