"""Exemplars settle close calls, and keep discovered classes from labelled ones."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ucl_fast as uf
from ucl_fast.models.protection import Protection, fit_margins


def two_looks(count, seed):
    """Classes 0 and 1 each have two looks, and nearly the same mean. Two others lie far away."""
    rng = np.random.default_rng(0)
    centres, axes = 2 * rng.normal(size=(3, 16))[[0, 0, 1, 2]], 0.4 * rng.normal(size=(4, 16))
    rng, labels = np.random.default_rng(seed), np.arange(4).repeat(count)
    looks = rng.choice([-1, 1], (len(labels), 1)) * axes[labels]
    return (centres[labels] + looks + 0.1 * rng.normal(size=looks.shape)).astype("f"), labels


def test_close_calls_follow_the_formula():
    learner, (x, y) = uf.Learner(backbone=None), two_looks([150, 40, 60, 10], 1)
    learner.learn(x, y)
    queries = torch.from_numpy(two_looks([50] * 4, 2)[0])
    cosines = learner.model(queries) / 20
    near = learner.head.embed(queries) @ learner.head.embed(learner.memory.images).T
    expected = []
    for to_means, to_rows in zip(cosines, near, strict=True):
        best, pair = to_means.topk(2)
        rows = [to_rows[learner.memory.labels == label] for label in pair]
        if (n := min(100, *map(len, rows))) >= 30 and best[0] - best[1] < 0.1:
            best = best + torch.stack([each[:n].topk(3).values.mean() for each in rows])
        expected.append(int(pair[best.argmax()]))
    assert learner.predict(queries).tolist() == expected != cosines.argmax(1).tolist()


@pytest.mark.parametrize("suffix", ["onnx", "pt2"])
def test_both_rules_are_exported(tmp_path, suffix):
    learner, (x, y) = uf.Learner(backbone=None), two_looks([60] * 4, 1)
    learner.learn(x[y < 3], y[y < 3])
    learner.learn(x[y == 2] + 0.2 * x[y == 3], n_classes=1)
    queries = np.concatenate([two_looks([50] * 4, 2)[0], x[y == 2] + 0.11 * x[y == 3]])
    by_means, labels = learner.model(torch.from_numpy(queries)).argmax(1), learner.predict(queries)
    assert {*by_means[by_means.numpy() != labels].tolist()} == {0, 1, 3}
    uf.export(learner, path := tmp_path / f"model.{suffix}")
    if suffix == "onnx":
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        exported = session.run(["labels"], {"inputs": queries})[0]
    else:
        exported = torch.export.load(path).module()(torch.from_numpy(queries))["labels"]
    assert exported.tolist() == labels.tolist()


def on_circle(degrees):
    angles = torch.tensor(degrees, dtype=torch.float32).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)


def test_a_margin_leaves_a_labelled_class_nine_rows_in_ten():
    labelled = on_circle(np.linspace(-30, 30, 50))
    close, far = on_circle(np.linspace(15, 45, 50)), on_circle(np.linspace(150, 170, 50))
    means = F.normalize(torch.stack([rows.mean(0) for rows in (labelled, close, far)]))
    margins = fit_margins([labelled], means[:1], [close, far], means[1:])
    assert margins[0] > 0 and margins[1] == 0
    rule = Protection(margins, torch.tensor([False, True, True]))
    taken = [
        (scores.argmax(1) > 0).sum()
        for scores in (labelled @ means.T, rule.rescore(labelled @ means.T))
    ]
    assert taken == [13, 5]
    assert (rule.rescore(far @ means.T).argmax(1) == 2).all()


def test_later_rows_of_a_labelled_class_stay_with_it():
    """They have drifted towards a close new class, which no learned row shows."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(6, 64))
    centres[5] = centres[0] + 0.5 * rng.normal(size=64)
    y = np.arange(6).repeat(25)
    x = centres[y] + 0.3 * rng.normal(size=(150, 64))
    later = 0.45 * centres[0] + 0.55 * centres[5] + 0.3 * rng.normal(size=(100, 64))
    learner = uf.Learner(backbone=None)
    learner.learn(x[y < 5], y[y < 5])
    assert learner.observe(x[y == 5]).new_classes == [5]
    by_means = learner.model(torch.from_numpy(later).float()).argmax(1)
    assert (by_means == 0).float().mean() < 0.5 and (learner.predict(later) == 0).mean() > 0.9
    assert (learner.predict(centres[5] + 0.3 * rng.normal(size=(100, 64))) == 5).mean() > 0.7
