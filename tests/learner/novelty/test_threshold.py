"""A frozen learner's threshold comes from cross-validation, or from fresh rows."""

import shutil

import numpy as np
import pytest
import torch
from helpers import FIXTURES, blob_learner, blobs, same_state, small_learner, snapshot, task

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.learner.novelty.threshold import expected_false_alarms
from ucl_fast.learner.state import folds


def wide_blobs(counts, seed):
    """Rows of overlapping classes with more features than rows, which a fit flatters most."""
    centres = 0.5 * np.random.default_rng(0).normal(size=(len(counts), 200))
    labels = np.arange(len(counts)).repeat(counts)
    return centres[labels] + np.random.default_rng(seed).normal(size=(len(labels), 200)), labels


def shifted(count, seed):
    """Rows of the known classes, under new conditions."""
    x, y = blobs(range(5), count, seed)
    return x + 0.4 * np.random.default_rng(99).normal(size=32).astype(np.float32), y


@pytest.mark.parametrize("detector", [None, "max_logit", "mahalanobis_pp"])
def test_about_one_fresh_row_in_twenty_is_flagged(detector):
    flagged = []
    for seed in range(1, 7):
        learner = uf.Learner(backbone=None, detector=detector)
        learner.learn(*wide_blobs([170] * 3, seed))
        flagged.append(learner.decide(wide_blobs([400] * 3, 99)[0]).is_novel.mean())
    assert 0.02 < np.mean(flagged) < 0.065


def test_every_row_is_learned_and_neither_seed_nor_order_moves_the_threshold():
    x, y = blobs(range(3), 40)
    first, second = uf.Learner(backbone=None), uf.Learner(backbone=None, seed=5, holdout=0)
    first.learn(x, y)
    second.learn(x[::-1], y[::-1])
    assert {*first.records().status} == {"exemplar"}
    assert first.threshold()[1:3] == ("cross-validation", 120)
    assert first.threshold().value == pytest.approx(second.threshold().value, abs=1e-4)
    _, scores, is_novel = first.decide(blobs(range(3), 100, 1)[0])
    assert ((scores > first.threshold().value) == is_novel).all() and is_novel.any()


def test_a_class_of_five_rows_is_accepted_far_more_often_for_the_allowance():
    def accepted(detector):
        learner = uf.Learner(backbone=None, detector=detector)
        learner.learn(*wide_blobs([5] * 4 + [100] * 6, 1))
        return 1 - learner.decide(wide_blobs([100] * 4 + [0] * 6, 2)[0]).is_novel.mean()

    plain = accepted(uf.detectors.LocalContrast(None, allows_for_size=False))
    assert accepted(None) > max(0.75, plain + 0.2)


def test_a_fold_holds_nothing_of_the_rows_that_it_scores():
    learner = blob_learner(memory=100)
    learner.learn(*blobs([5], 1))
    state, seen = learner._state, []
    for fold in folds.iterate_folds(state):
        for fitted in (fold.knowledge.features, fold.memory.images):
            assert torch.cdist(fold.held_out, fitted).min() > 0.1
        assert not torch.equal(fold.model.head.weight, state.model.head.weight)
        seen += fold.held_out_ids.tolist()
    assert np.bincount(seen).tolist() == [80] * 5


def test_many_rows_need_only_one_fold():
    learner = uf.Learner(backbone=None)
    x = np.random.default_rng(0).normal(size=(40_000, 4))
    learner.learn(x, np.arange(40_000) % 2)
    assert [*map(len, folds.plan_folds(learner._state))] == [2000]


def test_the_range_holds_nine_thresholds_in_ten():
    draws = np.sort(np.random.default_rng(0).uniform(size=(20_000, 59)))
    low, high = expected_false_alarms(59, 0.95)
    flagged = 1 - draws[:, 56]
    assert ((low < flagged) & (flagged < high)).mean() == pytest.approx(0.9, abs=0.01)


def test_fresh_rows_mend_the_threshold_after_a_shift(tmp_path):
    learner, later = blob_learner(), shifted(200, 2)[0]
    before = learner.decide(later)
    learner.calibrate(shifted(100, 1)[0])
    learner.save(tmp_path)
    learner = uf.Learner.load(tmp_path)
    after = learner.decide(later)
    assert before.is_novel.mean() > 0.3 and 0.02 < after.is_novel.mean() < 0.08
    assert (after.scores == before.scores).all() and len(learner.records()) == 400
    assert learner.decide(blobs([9], 20)[0]).is_novel.all()
    assert learner.rebuilt(memory=200).threshold()[1:3] == ("fresh images", 500)

    learner.learn(*blobs([7], 40))
    assert learner.decide(later).is_novel.mean() < 0.08
    learner.calibrate(None)
    assert learner.threshold().source == "cross-validation"
    for _ in range(3):
        learner.undo()
    assert (learner.decide(later).is_novel == before.is_novel).all()


def test_fresh_rows_stop_counting_once_learned_removed_or_dropped(tmp_path):
    learner, (x, y) = blob_learner(), shifted(20, 1)
    learner.calibrate(x)
    learner.learn(x[:5], y[:5])
    learner.remove(x[5:8])
    learner.drop(4)
    assert learner.threshold().n_images == 100 - 5 - 3 - 20
    learner.clear_history()
    learner.save(tmp_path)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.safetensors"))
    assert x[8].tobytes() in stored and x[7].tobytes() not in stored
    learner.drop(1, 2, 3)
    assert learner.threshold().source == "cross-validation"


def test_only_unlearned_rows_of_known_classes_count():
    learner = blob_learner()
    parts = blobs(range(5), 80), blobs([0, 9], 30, 1), blobs([0, 9], 30, 1)
    x, y = map(np.concatenate, zip(*parts, strict=True))
    learner.calibrate(x, y)
    assert learner.threshold().n_images == 30
    before = snapshot(learner)
    with pytest.raises(ValueError, match=r"10 of the 410 images .* 400 were learned"):
        learner.calibrate(x[:410])
    assert same_state(snapshot(learner), before) and learner.threshold().n_images == 30


def test_a_learner_that_trains_is_calibrated_on_images(shapes, tmp_path):
    learner, x = small_learner(holdout=0), task(shapes, range(3), "test")[0]
    learner.learn(*task(shapes, range(3)))
    with pytest.raises(ValueError, match="no images to set a threshold with"):
        learner.threshold()
    learner.calibrate(x)
    assert learner.decide(x, accept=0.8).is_novel.mean() == pytest.approx(0.2, abs=0.05)
    uf.export(learner, tmp_path / "model.pt2", accept=0.8)
    assert (tmp_path / "model.pt2").exists()


def test_a_stored_learner_keeps_its_threshold_until_a_class_changes(tmp_path):
    folder = shutil.copytree(FIXTURES / "learner-3", tmp_path / "model")
    learner, x = uf.Learner.load(folder), blobs([0, 1, 2, 7], 3, 1)[0]
    before = learner.threshold(accept=0.8), learner.novelty(x).tolist()
    assert before[0].source == "held-out images"
    learner.rename(0, "first")
    learner.save(folder)
    learner = uf.Learner.load(folder)
    assert (learner.threshold(accept=0.8), learner.novelty(x).tolist()) == before
    learner.learn(x[:1], 0)
    assert learner.threshold().source == "cross-validation"
    assert "held out" not in {*learner.records().status}
    torch.testing.assert_close(learner.head.weight.clone(), learner.rebuilt().head.weight.clone())
    learner.undo()
    assert (learner.threshold(accept=0.8), learner.novelty(x).tolist()) == before


def test_the_commands_say_what_to_expect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("known.npz", **dict(zip("xy", blobs(range(5), 12), strict=True)))
    np.save("fresh.npy", shifted(100, 1)[0])
    assert main(["learn", "model", "known.npz"]) == 0
    assert "rests on 60 images. Expect it to flag 1% to 10%" in capsys.readouterr().out
    assert main(["calibrate", "model", "fresh.npy"]) == 0
    assert "rests on 500 images. Expect it to flag 3% to 7%" in capsys.readouterr().out
    assert uf.Learner.load("model").threshold().source == "fresh images"
    assert main(["calibrate", "model"]) == 1 and "images or --reset" in capsys.readouterr().err
    assert main(["calibrate", "model", "--reset"]) == 0
    assert uf.Learner.load("model").threshold().source == "cross-validation"
