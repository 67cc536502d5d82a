"""The detectors that read the last layer or fit the logits, against pytorch-ood and float64."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import nn
from torch.nn import functional as F

from ucl_fast import detectors as ours
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.ops.inputs import InputWarning
from ucl_fast.ops.products import largest_output, second_moment

theirs = pytest.importorskip("pytorch_ood.detector")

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


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def problem(n_classes=6, width=16, n_rows=240):
    """Known rows, queries that look less like them, and a head that is mostly right."""
    centres, y = noise(n_classes, width), torch.arange(n_rows) % n_classes
    head = nn.Linear(width, n_classes).requires_grad_(False)
    head.weight.copy_(F.normalize(centres) * 2)
    head.bias.copy_(noise(n_classes, seed=1) / 4)
    x, queries = (
        (centres[y] * size + noise(n_rows, width, seed=seed)).relu()
        for size, seed in ((2, 2), (0.7, 3))
    )
    return SimpleNamespace(x=x, y=y, queries=queries, head=head)


def build(name, case, library=ours, **options):
    layer = {"d": 4, "w": case.head.weight, "b": case.head.bias}
    needed = {
        **{key: {"head": case.head} for key in ("fDBD", "NCI", "NNGuide", "PNML", "SHE")},
        "ViM": layer,
        "MCM": {"text_embeddings": case.head.weight},
        "WeightedEBO": {"weights": noise(len(case.head.weight)) + 0.5},
    }
    return getattr(library, name)(None, **needed.get(name, {}) | options)


def fit(detector, case):
    if hasattr(detector, "fit_logits"):
        return detector.fit_logits(case.head(case.x), case.y)
    return detector.fit_features(case.x, case.y)


def score(detector, case, queries=None):
    queries = case.queries if queries is None else queries
    if hasattr(detector, "predict_logits"):
        return detector.predict_logits(case.head(queries)).detach()
    return detector.predict_features(queries)


def assert_close(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got, expected.to(got), rtol=tolerance, atol=tolerance)


def assert_as_theirs(name, case, **options):
    got, expected = (
        score(fit(build(name, case, library, **options), case), case) for library in (ours, theirs)
    )
    # Their Weibull fit stops early, their steps in t round, and their eigenvectors are float32.
    loose = {"OpenMax": 1e-3, "TemperatureScaling": 1e-3, "ViM": 1e-3}
    assert_close(got, expected, loose.get(name, 1e-5))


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
    case.head.weight -= case.head.weight.mean(0)  # as training leaves it: a rank is missing
    got, expected = (
        score(fit(build(name, case, library, **options), case), case) for library in (ours, theirs)
    )
    assert_close(got, expected, 3e-3)  # close eigenvalues swap their vectors in float32


@pytest.mark.parametrize(("width", "d"), [(16, 4), (16, 12), (520, 100), (520, 300)])
def test_vim_against_float64(width, d):
    case = problem(6, width, 1200)
    w, b, x, queries = (t.double() for t in (*case.head.parameters(), case.x, case.queries))
    origin = -torch.linalg.pinv(w) @ b
    others = torch.linalg.svd(x - origin, full_matrices=False).Vh[d:].T
    alpha = F.linear(x, w, b).amax(1).mean() / ((x - origin) @ others).norm(dim=1).mean()
    exact = alpha * ((queries - origin) @ others).norm(dim=1) - F.linear(queries, w, b).logsumexp(1)
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 2e-4)):
        assert_close(score(fit(build("ViM", case, d=d, dtype=dtype), case), case), exact, tolerance)


@pytest.mark.parametrize("width", [16, 520])
def test_pnml_against_float64(width):
    case = problem(6, width, 400)
    x, queries = F.normalize(case.x.double()), F.normalize(case.queries.double())
    inverse = torch.linalg.pinv(x.T @ x, rtol=width * torch.finfo(torch.float32).eps)
    spread = (queries @ inverse * queries).sum(1, keepdim=True)
    p = F.linear(queries, case.head.weight.double(), case.head.bias.double()).softmax(1)
    exact = (p / (p + (1 - p) * p ** (spread / (1 + spread)))).sum(1).log() / np.log(6)
    assert_close(score(fit(build("PNML", case), case), case), exact)


def test_gmm_with_fewer_rows_than_features():
    case = problem(5, 40, 43)
    case.y[0] = 9  # a class of one row
    case.queries = torch.cat([case.queries, case.x])
    assert_as_theirs("GMM", case)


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


@pytest.mark.parametrize(
    ("name", "plain"), [("MahalanobisPlusPlus", "Mahalanobis"), ("RMDPlusPlus", "RMD")]
)
def test_mahalanobis_on_unit_features(name, plain):
    case, unit = problem(), problem()
    unit.x, unit.queries = F.normalize(case.x), F.normalize(case.queries)
    case.x, case.queries = case.x * noise(240, 1).exp(), case.queries * 1e20
    expected = score(fit(build(plain, unit, theirs), unit), unit)
    assert_close(score(fit(build(name, case), case), case), expected, 1e-4)


@pytest.mark.parametrize(("size", "bias"), [(1, 1), (1e4, 1), (1e-4, 1), (1, 0), (1e-4, 0)])
def test_the_largest_output_at_any_scale(size, bias):
    x, w, b = (noise(1100, 40) + 3) * size, noise(300, 40, seed=1) / 50, noise(300) * bias
    x[0], x[1] = torch.nan, 0
    found, logits = largest_output(x, w, b), F.linear(x.double(), w.double(), b.double())
    shortfall = logits.amax(1) - logits.gather(1, found[:, None])[:, 0]
    assert (shortfall <= 1e-6 * logits.abs().amax(1))[1:].all()


def test_a_second_moment_keeps_its_digits_far_from_zero():
    x = noise(300, 600) + 1000
    centred = x.double() - x.double().mean(0)
    assert_close(second_moment(x, x.double().mean(0)), centred.T @ centred / 300)


def test_openmax_does_not_depend_on_the_batch_as_theirs_does():
    case = problem()
    for library, is_steady in ((ours, True), (theirs, False)):
        detector = fit(build("OpenMax", case, library), case)
        alone = torch.cat([score(detector, case, row[None]) for row in case.queries[:8]])
        assert torch.allclose(alone, score(detector, case)[:8], atol=1e-5) == is_steady


def test_openmax_finds_the_likeliest_weibull():
    case = problem()
    case.y[case.y == 5], case.y[case.y == 4], case.y[4] = -1, -1, 4  # no row, and one
    detector, logits = fit(build("OpenMax", case), case), case.head(case.x)[case.y == 0].double()
    tail = (logits - logits.mean(0)).norm(dim=1).topk(25).values.numpy()
    logs = np.log1p((tail - tail.min()) / 1e4) * 1e4  # a Weibull's log is a Gumbel
    place, spread = stats.gumbel_l.fit(logs)
    found = detector.log_scales[0] * 1e4, 1e4 / detector.shapes[0]
    np.testing.assert_allclose(found, (place, spread), rtol=1e-4)
    assert score(detector, case).isfinite().all()


@pytest.mark.parametrize("size", [0.3, 4])
def test_the_best_temperature(size):
    case = problem()
    logits = case.head(case.queries) * size
    best = optimize.minimize_scalar(
        lambda t: float(F.cross_entropy(logits.double() / t, case.y)), bounds=(0.01, 100)
    ).x
    short, peer, converged = (
        detector.fit_logits(logits, case.y).t.item()
        for detector in (
            ours.TemperatureScaling(None),
            theirs.TemperatureScaling(None),
            ours.TemperatureScaling(None, converge=True),
        )
    )
    assert converged == pytest.approx(best, rel=1e-4) and short == pytest.approx(peer, rel=2e-3)
    assert peer != pytest.approx(best, rel=0.1)
    with pytest.raises(ValueError, match="still falls"):
        ours.TemperatureScaling(None, converge=True).fit_logits(-logits, case.y)


def test_where_theirs_is_not_finite():
    logits, weights = torch.tensor([[100.0, 0]]), torch.ones(2)
    assert ours.WeightedEBO.score(logits, weights) == -100
    assert theirs.WeightedEBO.score(logits, weights).isinf()
    case = problem()
    case.head.weight[1], case.head.bias[1] = case.head.weight[0], case.head.bias[0]
    assert score(fit(build("fDBD", case), case), case).isfinite().all()
    assert score(fit(build("fDBD", case, theirs), case), case).isnan().any()


def test_weighted_energy_for_each_pixel_with_gradients():
    def results(library):
        logits, weights = noise(2, 5, 3, 4).requires_grad_(), noise(5).requires_grad_()
        scores = library.WeightedEBO.score(logits, weights)
        return scores, *torch.autograd.grad(scores.sum(), (logits, weights))

    for got, expected in zip(results(ours), results(theirs), strict=True):
        assert_close(got, expected)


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


def test_too_few_rows_or_features():
    case = problem(n_rows=30)
    with pytest.raises(ValueError, match="class 0 is singular"):
        fit(build("GMM", case, reg=0), case)
    with pytest.warns(InputWarning, match="takes d = 8"):
        halved = fit(build("ViM", case, d=17), case)
    assert torch.equal(score(halved, case), score(fit(build("ViM", case, d=8), case), case))
