"""The shortcuts that let the learner grow are checked by counting work on small inputs."""

import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs

import ucl_fast as uf
from ucl_fast.cluster import copies, whitening
from ucl_fast.learner.state import refit
from ucl_fast.models import prototypes


def made_up(classes, count, d, seed=0):
    labels = np.repeat(classes, count)
    means = np.random.default_rng(0).standard_normal((2000, d), np.float32)
    noise = np.random.default_rng([seed, count]).standard_normal((len(labels), d), np.float32)
    return means[labels] + 0.4 * noise, labels


def saved_bytes(learner, folder):
    learner.save(folder)
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or real(*a, **k))
    return calls


def test_a_saved_learner_is_about_its_input_and_its_memory_grows(tmp_path):
    (x, y), learner = made_up(range(400), 40, 32), uf.Learner(backbone=None)
    learner.learn(x, y)
    assert len(learner.memory) == 30 * 400 and saved_bytes(learner, tmp_path) < 1.3 * x.nbytes
    loaded = uf.Learner.load(tmp_path)
    assert torch.equal(loaded.memory.images, learner.memory.images)
    assert loaded.memory.capacity == 12_000
    fixed = uf.Learner(backbone=None, memory=800)
    assert fixed.learn(x, y) and len(fixed.memory) == 800


def test_a_few_more_rows_for_a_large_class_cost_no_search_or_herding_of_it(monkeypatch):
    (x, y), learner = made_up([0] * 16 + [1], 1000, 64), uf.Learner(backbone=None, memory=400)
    learner.learn(x, y)
    exemplars, sizes = learner.records().query("status == 'exemplar'").row, []

    def noting(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda x, *a, **k: sizes.append(len(x)) or real(x, *a, **k)
        )

    (
        noting(copies, "neighbours"),
        noting(refit, "herd_by_class"),
        noting(prototypes, "class_moments"),
    )
    new = made_up([0], 700, 64, 1)[0] + 0.2
    assert learner.learn(np.r_[new, x[:1] + 1e-3], 0).copies == 1 and 0 < max(sizes) <= 701
    monkeypatch.undo()
    now = learner.records().query("status == 'exemplar'").row
    assert len(now) == 400 and 3 <= (~now.isin(exemplars)).sum() <= 16  # 200 x 700 / 16,650 is 8
    updated = learner.head.weight.clone(), learner.head.scatter.clone()
    learner.remove(x[:1] + 1e-3)  # which fits the head anew
    torch.testing.assert_close(
        updated, (learner.head.weight, learner.head.scatter), rtol=1e-4, atol=1e-4
    )
    learner.remove(now[:2])
    assert len(learner.memory) == 400


def test_small_blocks_are_joined(tmp_path):
    learner = blob_learner(undo_depth=0)
    for seed in range(1, 65):
        learner.learn(*blobs([0, 1], 1, seed))
    learner.save(tmp_path)
    assert len([*tmp_path.glob("parts/*")]) <= 4 + 8
    assert uf.Learner.load(tmp_path).records().equals(learner.records())


def test_a_detector_is_fitted_once_until_something_changes(monkeypatch):
    fits = counting(monkeypatch, uf.detectors.KNN, "fit_rows")
    detector = uf.detectors.KNN(None, 3)
    learner, x = blob_learner(detector=detector), blobs([0, 9], 5)[0]
    first = [learner.decide(x).scores, learner.novelty(x), learner.discover(x).scores]
    once = 1 + 30 + 2  # It is fitted on all rows, on each fold, and twice for the probe.
    assert len(fits) == once and np.ptp(first, axis=0).max() == 0
    detector.k = 20
    assert (learner.decide(x).scores > first[0]).all()
    learner.learn(*blobs([9], 40))
    assert learner.decide(x).scores[-1] < first[0][-1] and len(fits) == 3 * once


def test_a_detector_with_state_of_its_own_gets_a_new_threshold():
    shift = [0]
    learner, x = blob_learner(detector=lambda x: x[:, 0] + shift[0]), blobs(range(5), 20, 1)[0]
    before, shift[0] = learner.decide(x).is_novel, 100
    assert learner.decide(x).is_novel.tolist() == before.tolist() and not before.all()


def test_loading_does_no_work_for_each_task(tmp_path, monkeypatch):
    learner = blob_learner()
    for label in range(5, 9):
        learner.learn(*blobs([label], 20))
    learner.save(tmp_path)
    factorings = counting(monkeypatch, torch.linalg, "cholesky")
    assert uf.Learner.load(tmp_path).task_sizes == [5, 1, 1, 1, 1] and not factorings


@pytest.mark.parametrize("detector", ["relative_logit", "mean_and_neighbour"])
def test_wide_rows_give_the_answers_of_the_square_matrices(tmp_path, monkeypatch, detector):
    def scores(folder):
        learner, found = uf.Learner(backbone=None, detector=detector), []
        for classes, count in (([0, 1, 2], 20), ([3], 20), ([4, 5], 150)):  # the last is past d / 2
            learner.learn(*made_up(classes, count, 600))
            size = saved_bytes(learner, tmp_path / folder)
            found.append(
                (size, uf.Learner.load(tmp_path / folder).novelty(made_up(range(8), 2, 600, 1)[0]))
            )
        return found

    factored = scores("factored")
    monkeypatch.setattr(whitening, "_NARROW", 10**6)
    square = scores("square")
    assert factored[0][0] < square[0][0] / 5 and factored[2][0] == pytest.approx(
        square[2][0], abs=99
    )
    for ours, theirs in zip(factored, square, strict=True):
        np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-3, atol=1e-3)


def test_discovery_past_a_thousand_classes_with_progress_to_its_end():
    learner, calls = uf.Learner(backbone=None), []
    learner.learn(*made_up(range(100), 30, 128))
    x, y = made_up(range(1300), 25, 128, seed=1)
    x[-30:] = np.random.default_rng(5).standard_normal((30, 128))  # outliers
    x[:40] = x[3000:3040]  # a few copies
    y[:40] = y[3000:3040]
    found = learner.discover(x, progress=lambda *state: calls.append(state))
    assert 1190 <= len(found.new_classes) <= 1200 and (found.labels[-30:] == -1).all()
    assert uf.matched_accuracy(found.labels, y) > 0.99
    assert found.is_novel[40:2500].mean() < learner.decide(x[40:2500]).is_novel.mean() / 3
    done = [count / total for count, total in calls]
    assert done == sorted(done) and done.index(1) == len(done) - 1 and 0.9 < done[-2] < 1
