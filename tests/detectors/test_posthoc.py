"""Compares the detectors that read the last layer or fit the logits with pytorch-ood's."""

import inspect
import math

import numpy as np
import pytest
import torch
from posthoc_cases import assert_as_theirs, assert_close, build, fit, noise, problem, score, theirs
from torch import nn
from torch.nn import functional as F

from ucl_fast import detectors as ours
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.ops.products import linear_argmax, second_moment

NAMES = {
    "fDBD": "fdbd",
    "GMM": "gmm",
    "KLMatching": "kl_matching",
    "MCM": "mcm",
    "NCI": "nci",
    "NNGuide": "nnguide",
    "OpenMax": "openmax",
    "PNML": "pnml",
    "SHE": "she",
    "TemperatureScaling": "temperature_scaling",
    "ViM": "vim",
    "WeightedEBO": "weighted_ebo",
}
OURS_ALONE = {"MahalanobisPlusPlus": "mahalanobis_pp", "RMDPlusPlus": "rmd_pp"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NAMES),
        ("GMM", {"reg": 0.1}),
        ("MCM", {"temperature": 0.05}),
        ("NCI", {"alpha": 0.1}),
        ("NNGuide", {"k": 1}),
        ("OpenMax", {"tailsize": 100, "alpha": 2, "euclid_weight": 0.25}),
        ("PNML", {"eps": 0.1}),
        ("ViM", {"d": 12}),
        ("WeightedEBO", {"weights": torch.arange(6.0)[None]}),
    ],
)
def test_the_same_values(name, options):
    assert_as_theirs(name, problem(), **options)


@pytest.mark.parametrize("name", ["fDBD", "NCI", "SHE", "NNGuide", "ViM", "KLMatching", "MCM"])
def test_the_same_values_in_blocks_and_by_search(name):
    assert_as_theirs(name, problem(256, 64, 4200))


@pytest.mark.parametrize(("name", "options"), [("ViM", {}), ("ViM", {"d": 300}), ("PNML", {})])
def test_the_same_values_on_wide_features(name, options):
    case = problem(6, 520, 1200)
    case.head.weight -= case.head.weight.mean(0)  # The weights lose a rank, as they do in training.
    got, expected = (
        score(fit(build(name, case, library, **options), case), case) for library in (ours, theirs)
    )
    assert_close(got, expected, 3e-3)  # Close eigenvalues swap their vectors in float32.


@pytest.mark.parametrize("name", ["NNGuide", "PNML", "SHE"])
def test_a_head_may_be_any_function(name):
    case = problem()
    assert_as_theirs(name, case, head=lambda z: case.head(z).relu())
    before = case.x.clone()
    fit(build(name, case, head=nn.Sequential(nn.Hardtanh(0, 3, inplace=True), case.head)), case)
    assert torch.equal(case.x, before)


@pytest.mark.parametrize("name", NAMES)
def test_the_same_arguments_and_methods(name):
    def arguments(function):
        found = inspect.signature(function).parameters.values()
        return [p for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]

    mine, model = getattr(ours, name), getattr(theirs, name)
    assert [(p.name, p.default) for p in arguments(mine)] == [
        (p.name, p.default) for p in arguments(model)
    ]
    methods = {n for n in dir(model) if not n.startswith("_")}
    assert methods - set(dir(mine)) == {"info"}
    for method in methods & {"fit", "fit_features", "fit_logits", "predict_features"}:
        expected = [p.name for p in arguments(getattr(model, method))]
        assert [p.name for p in arguments(getattr(mine, method))][: len(expected)] == expected
    assert mine.requires_fit == model.requires_fit
    assert mine.hyperparameter_space == model.hyperparameter_space


@pytest.mark.parametrize("name", [*NAMES, *OURS_ALONE])
def test_by_name_with_a_saved_state_numpy_and_bad_rows(name):
    def named():
        detector = NAMED_DETECTORS[(NAMES | OURS_ALONE)[name]](None, dtype=torch.float64)
        if getattr(detector, "needs_head", False):
            detector.head = case.head
        return detector

    case = problem()
    first = fit(named(), case)
    expected = score(first, case)
    assert expected.dtype == torch.float64 and type(first) is getattr(ours, name)
    case.x, case.y = F.pad(case.x, (0, 0, 0, 1), value=torch.nan), F.pad(case.y, (0, 1), value=-1)
    assert_close(score(fit(named(), case), case), expected, 1e-12)

    loaded = named().load_state_dict(first.state_dict()).to("cpu")
    on_logits = hasattr(loaded, "predict_logits")
    read = loaded.predict_logits if on_logits else loaded.predict_features
    rows = (case.head(case.queries) if on_logits else case.queries).numpy()
    rows[3, 1] = expected[3] = torch.nan
    np.testing.assert_allclose(read(rows), expected.numpy(), rtol=1e-9)
    assert read(rows[:0]).shape == (0,) and np.isfinite(read(np.zeros_like(rows[:1]))).all()
    if name not in ("TemperatureScaling", "WeightedEBO"):
        with pytest.raises(ValueError, match=r"has 5 (features|classes); expected"):
            read(rows[:, :5])
    if first.requires_fit:
        with pytest.raises(ours.NotFittedError):
            score(named(), case)


@pytest.mark.parametrize("name", [*NAMES, *OURS_ALONE])
def test_an_exported_program_takes_any_batch(name):
    case = problem()
    detector = fit(build(name, case), case)

    class Scorer(nn.Module):
        def forward(self, x):
            return score(detector, case, x)

    batch = {"x": {0: torch.export.Dim("n")}}
    program = torch.export.export(Scorer(), (case.queries[:3].clone(),), dynamic_shapes=batch)
    assert_close(program.module()(case.queries), score(detector, case))


@pytest.mark.parametrize(("size", "bias"), [(1, 1), (1e4, 1), (1e-4, 1), (1, 0), (1e-4, 0)])
def test_the_largest_output_at_any_scale(size, bias):
    x, w, b = (noise(1100, 40) + 3) * size, noise(300, 40, seed=1) / 50, noise(300) * bias
    x[0], x[1] = torch.nan, 0
    found, logits = linear_argmax(x, w, b), F.linear(x.double(), w.double(), b.double())
    shortfall = logits.amax(1) - logits.gather(1, found[:, None])[:, 0]
    assert (shortfall <= 1e-6 * logits.abs().amax(1))[1:].all()


def test_a_second_moment_keeps_its_digits_far_from_zero():
    x = noise(300, 600) + 1000
    centred = x.double() - x.double().mean(0)
    assert_close(second_moment(x, x.double().mean(0)), centred.T @ centred / 300)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("fDBD", {"head": None}, ours.NoModelError, "fDBD has no head"),
        ("fDBD", {"head": nn.Linear(16, 1)}, ValueError, "at least 2"),
        ("NCI", {"head": nn.Identity()}, TypeError, "expected a torch.nn.Linear"),
        ("NCI", {"head": nn.Linear(3, 6)}, ValueError, "16 features; expected 3"),
        ("NNGuide", {"k": 241}, ValueError, "at most the 240 known rows"),
        ("SHE", {"head": lambda z: z[:, :6] * 0}, ValueError, "no row of class 1"),
        ("SHE", {"head": nn.Linear(16, 3)}, ValueError, "labels from 0 to 2"),
        ("ViM", {"d": 16}, ValueError, "nothing lies outside"),
        ("ViM", {"w": None}, ours.NoModelError, "has no w and b"),
        ("ViM", {"b": torch.ones(2)}, ValueError, r"b has shape \(2,\)"),
        ("MCM", {"text_embeddings": None}, ours.NoModelError, "no text_embeddings"),
        ("OpenMax", {"euclid_weight": 2}, ValueError, "from 0 to 1"),
        ("WeightedEBO", {"weights": [1.0, 2]}, ValueError, r"expected \(6,\)"),
    ],
)
def test_errors_name_their_cause(name, options, error, message):
    case = problem()
    with pytest.raises(error, match=message):
        score(fit(build(name, case, **options), case), case)


def test_vim_keeps_its_digits_near_the_subspace_and_far_from_it():
    torch.manual_seed(0)
    x = torch.randn(500, 64) * torch.tensor([30.0] * 4 + [1.0] * 60)
    weight = torch.zeros(3, 64)
    detector = ours.ViM(None, 4, weight + 1e-9 * torch.randn(3, 64), torch.zeros(3))
    detector.fit_features(x)
    axes, detector.alpha = detector.main_axes.double(), torch.tensor(1.0)
    queries = (x @ axes.float() @ axes.float().T).lerp(x, torch.logspace(-2, 2, 500)[:, None])
    distances = (queries.double() - queries.double() @ axes @ axes.T).norm(dim=1)
    scores = detector.predict_features(queries).double() + math.log(3)
    torch.testing.assert_close(scores, distances, rtol=1e-3, atol=0)
