"""Discovery starts with no labels, turns finer or coarser, and ranks its proposals."""

import numpy as np
import pytest
from helpers import blob_learner, blobs, small_learner, task

import ucl_fast as uf
from ucl_fast.learner.novelty import search


def test_a_start_with_no_labels(tmp_path):
    learner, (x, y) = uf.Learner(backbone=None), blobs(range(6), 50)
    found = learner.discover(x)
    assert learner.classes == [] and found.is_novel.all() and np.isnan(found.scores).all()
    assert found.new_classes == [*range(6)] and uf.matched_accuracy(found.labels, y) == 1
    learner.save(tmp_path)
    learner = uf.Learner.load(tmp_path)
    assert learner.accept(found).classes == [*range(6)]
    assert learner.observe(blobs([0, 7], 30, 1)[0]).new_classes == [6]


def test_a_new_learner_pools_what_is_too_little(tmp_path):
    learner = uf.Learner(backbone=None, pool=30)
    assert learner.observe(blobs([0, 1], 9)[0]).new_classes == []
    learner.save(tmp_path)
    learner = uf.Learner.load(tmp_path)
    with pytest.raises(ValueError, match="have 5 values; expected 32"):
        learner.observe(np.ones((3, 5)))
    assert learner.observe(blobs([0, 1], 9, 1)[0]).new_classes == [0, 1]


def test_a_count_with_no_labels_on_a_frozen_backbone(shapes):
    learner, (x, y) = small_learner(method="prototypes"), task(shapes, range(3))
    assert learner.learn(x, n_classes=3).classes == [0, 1, 2]
    assert uf.matched_accuracy(learner.predict(x), y) > 0.95


def families(members, count, seed):
    """Rows of kinds that come in families of three, and each row's kind."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(12, 64)).repeat(3, 0) + 0.55 * rng.normal(size=(36, 64))
    kinds = np.repeat(members, count)
    return centres[kinds] + np.random.default_rng(seed).normal(size=(len(kinds), 64)), kinds


def test_the_dial_finds_families_or_their_kinds_beside_known_classes():
    learner, (batch, kinds) = uf.Learner(backbone=None), families(range(24, 36), 50, 2)
    learner.learn(*families(range(24), 40, 1))
    coarse, fine = (learner.discover(batch, fineness=fineness) for fineness in (-2, 2))
    assert len(coarse.new_classes) == 4 and uf.matched_accuracy(coarse.labels, kinds // 3) > 0.95
    assert len(fine.new_classes) == 12 and uf.matched_accuracy(fine.labels, kinds) > 0.8


def test_the_dial_needs_no_new_search(monkeypatch):
    learner, batch = uf.Learner(backbone=None), families(range(12), 50, 2)[0]
    found, finer = learner.discover(batch), learner.discover(batch, fineness=2)
    monkeypatch.setattr(search, "search", None)
    turned = [learner.regroup(found, fineness) for fineness in (-2, 0, 2)]
    assert len(turned[0].new_classes) == 4 and len(turned[2].new_classes) >= 12
    assert turned[1].members == found.members and turned[2].members == finer.members
    assert learner.accept(turned[2]).classes == finer.new_classes
    with pytest.raises(ValueError, match="a part of this discovery was learned"):
        learner.regroup(turned[2], 0)


def test_a_rejected_group_stays_so_when_the_dial_turns():
    learner = blob_learner()
    found = learner.discover(blobs([7], 40)[0])
    learner.reject(found, [5])
    assert learner.regroup(found, 0.5).new_classes == []


def test_a_clean_small_class_ranks_above_larger_ones_that_blur_into_each_other():
    learner = uf.Learner(backbone=None)
    learner.learn(*families(range(24), 40, 1))
    batch = np.concatenate([families([24, 25, 26], 60, 2)[0], families([27], 30, 2)[0]])
    found = learner.discover(batch)
    first, *others = found.confidence.values()
    assert min(found.members[found.new_classes[0]]) >= 180 and first > max(others)


def test_known_classes_that_training_drew_together_do_not_split_new_ones():
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(8, 64)), np.arange(8).repeat(120)
    along = rng.normal(size=(8, 3, 64))[labels] * rng.normal(size=(len(labels), 3, 1))
    offsets = 0.25 * along.sum(1) + 0.5 * rng.normal(size=(len(labels), 64))
    x = centres[labels] + offsets * np.where(labels < 5, 0.3, 1)[:, None]
    learner = uf.Learner(backbone=None)
    learner.learn(x[labels < 5], labels[labels < 5])
    assert len(learner.discover(x[labels >= 5]).new_classes) == 3
