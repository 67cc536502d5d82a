"""A detector whose assumptions fail gives the right answer, or refuses."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs, unfitted
from torch import nn

import ucl_fast as uf
from ucl_fast import detectors
from ucl_fast.detectors import predict_together
from ucl_fast.detectors.core import logit_checks
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.novelty.scoring import Scorer

X, Y = (torch.from_numpy(a) for a in blobs(range(4), 40))
NOVEL = torch.from_numpy(blobs([7, 8], 15)[0])
ON_THE_SOFTMAX = ["MaxSoftmax", "Entropy", "GEN", "ODIN", "KLMatching", "TemperatureScaling"]
ON_THE_LEVEL = ["EnergyBased", "MaxLogit", "WeightedEBO", "RelativeLogit", "OpenMax"]
ON_A_HEAD = ["ASH", "SCALE", "ReAct", "VRA", "LTS", "NNGuide", "AdaSCALE"]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def linear(n_classes=4, scale=0.1):
    """Returns a layer that knows the blobs, with logits of about `scale` times 32."""
    layer = nn.Linear(32, n_classes).requires_grad_(False)
    layer.weight.copy_(torch.stack([X[c == Y].mean(0) for c in range(n_classes)]) * scale)
    layer.bias.zero_()
    return layer


def scores_of(name, model, x=X):
    return unfitted(name, model, linear()).fit([(X, Y)])(x)


@pytest.mark.parametrize("name", [*ON_THE_SOFTMAX, "OpenMax", "TaskConfidence"])
def test_a_single_logit_is_refused(name):
    with pytest.raises(ValueError, match=r"single logit.*torch.cat"):
        scores_of(name, linear(1))


@pytest.mark.parametrize("name", ["MCM", "PNML", "fDBD"])
def test_a_head_with_a_single_logit_is_refused(name):
    with pytest.raises(ValueError, match="single logit"):
        unfitted(name, nn.Identity(), linear(1)).fit([(X, Y)])(X)


def test_a_single_logit_after_several_and_at_each_pixel():
    detector = detectors.Entropy(None)
    detector.predict_logits(X)
    for logits in (X[:, :1], noise(2, 1, 4, 4)):
        with pytest.raises(ValueError, match="single logit"):
            detector.predict_logits(logits)
    assert uf.max_softmax(X[:, :1]).unique().tolist() == [1]


def test_a_learner_with_one_class_refuses_only_what_is_constant():
    learner = uf.Learner(backbone=None)
    learner.learn(X[Y == 0], Y[Y == 0])
    for name in ("max_softmax", "odin", "task_confidence"):
        with pytest.raises(ValueError, match="single logit"):
            learner.novelty(X, detector=name)
    for name in (None, "max_logit", "relative_logit"):
        scores = learner.novelty(X, detector=name)
        assert uf.ood_metrics(scores[Y == 0], scores[Y > 0]).auroc > 0.95


@pytest.mark.parametrize("n_classes", [1, 2])
def test_a_ranking_leaves_out_what_one_logit_cannot_serve(n_classes):
    ranking = uf.rank_detectors(linear(1), X[n_classes > Y], NOVEL, labels=Y[n_classes > Y])
    refused = ["max_softmax", "odin", *["energy_t1", "react"] * (n_classes == 2)]
    assert all("single logit" in ranking.left_out[name] for name in refused)
    assert "knn" not in ranking.left_out and ranking.detectors[0].auroc > 0.99


def test_a_run_whose_first_task_has_one_class(tmp_path):
    x_test, y_test = blobs(range(4), 10, seed=1)
    data = {"x_train": X.numpy(), "y_train": Y.numpy(), "x_test": x_test, "y_test": y_test}
    options = {"first_task": 1, "step_size": 1, "true_labels": True, "out": tmp_path / "run"}
    results = uf.run(uf.Learner(backbone=None), data, **options)
    assert "single logit" in results["steps"][0]["left_out"]["max_softmax"]
    assert "max_softmax" in results["steps"][1]["ood"]
    assert [*results["average"]["ood"]] == ["energy", "energy_t1", "local_contrast"]
    for given in (None, data):
        left_out = uf.evaluate(tmp_path / "run", data=given)["left_out"]
        assert all("single logit" in left_out[name] for name in ("entropy", "odin"))


@pytest.mark.parametrize("name", ON_THE_LEVEL)
@pytest.mark.parametrize(("scale", "rows"), [(0.1, 160), (0.1, 1), (50, 160), (50, 1)])
def test_log_probabilities_are_refused_however_few_and_sure(name, scale, rows):
    with pytest.raises(ValueError, match="take the LogSoftmax off"):
        scores_of(name, nn.Sequential(linear(scale=scale), nn.LogSoftmax(1)), X[:rows])


@pytest.mark.parametrize("name", ON_THE_SOFTMAX)
def test_log_probabilities_serve_a_detector_on_the_softmax(name):
    scores = scores_of(name, nn.Sequential(linear(), nn.LogSoftmax(1)))
    torch.testing.assert_close(scores, scores_of(name, linear()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*ON_THE_SOFTMAX, *ON_THE_LEVEL])
@pytest.mark.parametrize("rows", [160, 1])
def test_probabilities_are_refused(name, rows):
    with pytest.raises(ValueError, match="take the Softmax off"):
        scores_of(name, nn.Sequential(linear(), nn.Softmax(1)), X[:rows])


@pytest.mark.parametrize("name", ON_A_HEAD)
@pytest.mark.parametrize("last", [nn.LogSoftmax, nn.Softmax])
def test_a_head_that_normalises_is_refused(name, last):
    detector = getattr(detectors, name)(nn.ReLU(), nn.Sequential(linear(), last(1)))
    with pytest.raises(ValueError, match=f"take the {last.__name__} off"):
        detector.fit([(X, Y)])(X)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_given_log_probabilities_are_refused(dtype):
    logs = noise(30, 10).to(dtype).log_softmax(1)
    for given in (logs, logs.float(), logs.double().numpy(), logs.T[None, :, :, None]):
        for score in (detectors.EnergyBased(None).predict_logits, detectors.EnergyBased.score):
            with pytest.raises(ValueError, match="log-probabilities"):
                score(given)


@pytest.mark.parametrize(
    "rows",
    [
        [[0, -50, -60]],
        [[0, -50, -60], [-70, 1e-7, -40], [-30, -45, 0]],
        [[-0.6931472, -0.6931472]] * 9,
        [[0.25, 0.75]],
        np.eye(20),
    ],
)
def test_real_logits_that_look_normalised_are_scored(rows):
    z = torch.tensor(rows, dtype=torch.float32)
    for scores in (detectors.EnergyBased.score(z), detectors.EnergyBased(nn.Identity())(z)):
        torch.testing.assert_close(scores, -z.logsumexp(1))


def test_real_logits_are_read_once_and_never_in_a_graph(monkeypatch):
    looks, sample = [], logit_checks._sample
    monkeypatch.setattr(logit_checks, "_sample", lambda z: looks.append(1) or sample(z))
    detector = detectors.EnergyBased(linear())
    compiled = torch.compile(detector.predict, backend="eager", fullgraph=True)(X)
    assert not looks
    assert all(torch.equal(detector(X), compiled) for _ in range(3)) and len(looks) == 1


@pytest.mark.parametrize(("n_classes", "n_rows"), [(3, 30), (3, 100), (30, 30)])
@pytest.mark.parametrize("holdout", [0, 0.1])
def test_openmax_on_the_rows_that_made_the_head(n_classes, n_rows, holdout):
    centres, y = noise(n_classes + 10, 384), torch.arange(n_rows * n_classes) % n_classes
    x, known = (centres[y] + noise(len(y), 384, seed=seed) for seed in (1, 2))
    novel = centres[n_classes:].repeat(9, 1) + noise(90, 384, seed=3)
    learner = uf.Learner(backbone=None, holdout=holdout, detector="openmax")
    learner.learn(x, y)
    model = snapshot_of(learner).state.model
    direct, theirs = (detectors.OpenMax(model, keep_tails=k).fit([(x, y)]) for k in (False, True))
    loaded = detectors.OpenMax(model).load_state_dict(direct.state_dict())
    for score in (learner.novelty, direct, loaded):
        assert uf.ood_metrics(score(known), score(novel)).auroc > 0.99
    assert theirs.has_tails and not loaded.has_tails
    assert uf.ood_metrics(theirs(known), theirs(novel)).auroc < 0.5


def test_a_learner_refuses_a_detector_that_ranks_backwards():
    learner = blob_learner(method="distill", epochs=20)
    state = snapshot_of(learner).state
    x, novel = blobs(range(5), 20, seed=1)[0], blobs(range(10, 20), 10)[0]
    with torch.no_grad():  # As after a sigmoid loss, known rows push the other logits down.
        state.model.head.blocks[0] -= state.knowledge.features.mean(0)
    scores = (learner.model(torch.from_numpy(rows)).detach().mean(1).neg() for rows in (x, novel))
    assert uf.ood_metrics(*scores).auroc < 0.25
    with pytest.raises(ValueError, match="EnergyBased ranks backwards"):
        learner.novelty(x, detector="energy")
    assert np.isfinite(learner.novelty(x, detector="max_softmax")).all()


@pytest.mark.parametrize("name", ["ViM", "NNGuide"])
def test_negative_logits_that_would_turn_the_order_round_are_refused(name):
    head = linear()
    head.bias -= 40
    with pytest.raises(ValueError, match="add one constant"):
        unfitted(name, nn.Identity(), head).fit([(X, Y)])


@pytest.mark.parametrize("name", ["ASH", "SCALE", "LTS", "AdaSCALE"])
def test_rows_with_no_positive_activation(name):
    head = linear()
    head.bias += torch.arange(4)
    detector = getattr(detectors, name)(nn.Identity(), head).fit([(X.relu(), Y)])
    rows = torch.cat([X[:1] * 0, -X[:40].relu(), -X[:40].abs(), X[:3].relu(), X[:1] * torch.nan])
    scores = detector(rows)
    assert scores[:-1].isfinite().all() and scores[-1].isnan()
    torch.testing.assert_close(scores[0], -head.bias.logsumexp(0))
    torch.testing.assert_close(scores[-4:-1], detector(rows[-4:-1]))


@pytest.mark.parametrize("name", ["ASH", "SCALE", "LTS"])
def test_a_row_of_zeros_in_an_exported_file(name, tmp_path):
    guard = uf.calibrate(getattr(detectors, name)(nn.ReLU(), linear()), X)
    uf.export(guard, tmp_path / "guard.pt2", inputs=X[:4])
    scores = torch.export.load(tmp_path / "guard.pt2").module()(torch.zeros(2, 32))["scores"]
    torch.testing.assert_close(scores, -torch.full((2,), 4.0).log())


@pytest.mark.parametrize("name", ["ASH", "SCALE"])
def test_a_row_whose_factor_overflows_is_not_scaled(name):
    row = torch.tensor([[0.1] + [-0.011] * 10 + [-5.0] * 21])
    detector = getattr(detectors, name)(None, linear())
    expected = torch.cat([detector.predict_features(X[:2]), uf.energy(linear()(row))])
    torch.testing.assert_close(detector.predict_features(torch.cat([X[:2], row])), expected)


def classifier():
    spread = nn.Unflatten(1, (32, 1, 1)), nn.Upsample(scale_factor=2), nn.ReLU()
    return nn.Sequential(nn.Sequential(*spread, nn.AdaptiveAvgPool2d(1), nn.Flatten()), linear())


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("with_head", [False, True])
def test_a_compiled_model_that_has_run_is_ranked_in_full(in_place, with_head):
    def aurocs(model, head):
        ranking = uf.rank_detectors(model, X, NOVEL, labels=Y, head=head if with_head else None)
        return {row.name: row.auroc for row in ranking.detectors}

    torch.compiler.reset()
    plain, model, runs = classifier(), Wrapper(classifier()).eval(), []
    head = model.inner[1]

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    if in_place:
        model.compile(backend=backend)
    else:
        model = torch.compile(model, backend=backend)
    with torch.no_grad():
        model(X[:2]), model(X)
    found = aurocs(model, head)
    assert found == aurocs(plain, plain[1]) and len(found) == len(NAMED_DETECTORS) + 2
    runs.clear()
    model(X)
    assert runs


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("has_run", [False, True])
def test_detectors_share_the_pass_of_a_compiled_model(has_run):
    torch.compiler.reset()
    model, passes = classifier().eval(), []
    compiled = torch.compile(Wrapper(model).eval(), backend="eager")
    knn = detectors.KNN(model[0], 3).fit([(X, Y)])
    if has_run:
        with torch.no_grad():
            compiled(X)
    model[0][0].register_forward_hook(lambda *_: passes.append(1))
    for x in (X, X.flip(0)):
        passes.clear()
        scores = predict_together({"energy": detectors.EnergyBased(compiled), "knn": knn}, x)
        assert len(passes) == 1
        torch.testing.assert_close(scores, {"energy": uf.energy(model(x)), "knn": knn(x)})


@pytest.mark.parametrize("shape", [(16, 32), (32, 32), (7, 7, 32)])
@pytest.mark.parametrize("name", ["KNN", "LTS", "MCM", "AdaSCALE"])
def test_tokens_with_nothing_stated_are_refused(name, shape):
    def encoder(x):
        return x.view(-1, *[1] * (len(shape) - 1), 32) + noise(*shape)

    with pytest.raises(ValueError, match="channels may be the last axis"):
        unfitted(name, encoder, linear()).fit([(X, Y)])(X)


def test_tokens_after_a_fit_on_rows_or_for_a_linear_head_are_refused():
    tokens = noise(5, 32, 32)
    with pytest.raises(ValueError, match="channel_axis=-1"):
        detectors.KNN(None, 3).fit_features(X, Y).predict_features(tokens)
    with pytest.raises(ValueError, match="pool the tokens"):
        detectors.ASH(None, linear()).predict_features(tokens)


@pytest.mark.parametrize("size", [(16, 24), (24, 12), (4, 100), (12, 20)])
def test_oblong_maps_are_averaged_over_their_pixels(size):
    encoder, x, y = nn.Conv2d(3, 16, 1), noise(20, 3, *size), Y[::8]
    detector = detectors.NearestMean(encoder).fit([(x, y)])
    rows = encoder(x).mean((2, 3))
    expected = detectors.NearestMean(None).fit_features(rows, y).predict_features(rows)
    torch.testing.assert_close(detector(x), expected)
    with pytest.raises(ValueError, match="channel_axis=-1"):
        detectors.NearestMean(lambda x: encoder(x).permute(0, 2, 3, 1)).fit([(x, y)])


class Dropping(nn.Module):
    def logits(self, x):
        return nn.functional.dropout(x, training=self.training)


class Holder:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net.logits(x)


def test_a_model_that_is_reached_through_other_objects_runs_in_evaluation_mode():
    net = Dropping()
    app, table = SimpleNamespace(parts=SimpleNamespace(net=net)), {"nets": [net]}
    for model in (
        lambda x: app.parts.net.logits(x),
        lambda x: table["nets"][0].logits(x),
        Holder(net),
        Holder(net).__call__,
    ):
        assert torch.equal(detectors.MaxLogit(model)(X), -X.amax(1)) and net.training


def test_threads_that_share_a_scorer_each_get_their_own_threshold():
    class Interrupted(Scorer):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if name == "_guards" and 0.9 in value:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(self.calibrated, 0.5).result()

    state = snapshot_of(blob_learner()).state
    expected = Scorer(state, "knn").calibrated(0.9).threshold
    assert Interrupted(state, "knn").calibrated(0.9).threshold == expected


def test_a_report_names_the_detectors_that_a_run_left_out(tmp_path):
    names, arrays = ("x_train", "y_train", "x_test", "y_test"), (*blobs(range(3), 20),) * 2
    learner = uf.Learner(backbone=None, method="distill", epochs=1)
    options = {"step_size": 2, "first_task": 1, "detectors": ["max_softmax", "knn"]}
    uf.run(learner, dict(zip(names, arrays, strict=True)), out=tmp_path, **options)
    assert "max_softmax was left out after task 1" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("method", "detector", "reason"),
    [
        ("distill", "she", "puts no row of class"),
        ("distill", uf.detectors.KNN(None, k=1000), "k is 1000"),
        ("lucir", "vim", "needs a linear last layer"),
    ],
    ids=["she", "knn", "vim"],
)
def test_a_detector_that_cannot_be_fitted_costs_a_run_no_training(method, detector, reason):
    x, y = blobs(range(4), 20)
    x = x[0] + 1e-4 * x  # One epoch cannot tell these classes apart.
    data = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    learner = uf.Learner(backbone=None, method=method, epochs=1, holdout=0)
    detectors = {"unfit": detector, "max_logit": "max_logit"}
    results = uf.run(learner, data, step_size=2, true_labels=True, detectors=detectors)
    assert len(results["steps"]) == 2 and [*results["average"]["ood"]] == ["max_logit"]
    assert reason in results["steps"][0]["left_out"]["unfit"]
