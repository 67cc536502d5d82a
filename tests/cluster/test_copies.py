"""Copies and near-copies of a row count once."""

import numpy as np
import pytest
from helpers import blob_learner, blobs, small_learner, task

import ucl_fast as uf


def copied(x, times, noise):
    many = x.repeat(times, 0)
    return many + noise * np.random.default_rng(0).normal(size=many.shape).astype(np.float32)


@pytest.mark.parametrize(("times", "noise"), [(3, 0), (3, 0.03), (12, 0.03)])
def test_copies_count_once_in_the_threshold(times, noise):
    (x, y), learner = blobs(range(10), 40, seed=2), uf.Learner(backbone=None)
    assert learner.learn(copied(x, times, noise), y.repeat(times)).copies == len(x) * (times - 1)
    assert 0.9 < 1 - learner.decide(blobs(range(10), 100, seed=1)[0]).is_novel.mean() < 0.99
    assert learner.threshold().n_images == len(x)


def test_copies_of_images_are_not_split_between_training_and_the_threshold(shapes):
    (x, y), learner = task(shapes, [0, 1]), small_learner(holdout=0.25, epochs=1, memory=200)
    assert learner.learn(x.repeat(3, 0), y.repeat(3)).copies == 96 and len(learner.memory) == 36


@pytest.mark.parametrize("noise", [0, 0.03])
def test_copies_of_a_few_rows_make_no_class_and_follow_their_original(noise):
    few, many = copied(blobs([5], 3)[0], 30, noise), copied(blobs([6], 20)[0], 3, noise)
    found = blob_learner().discover(np.concatenate([few, many, blobs(range(5), 20, seed=1)[0]]))
    assert [sorted(rows) for rows in found.members.values()] == [list(range(90, 150))]


@pytest.mark.parametrize("d", [2, 8])
def test_close_rows_in_few_dimensions_are_no_copies(d):
    x = np.random.default_rng(0).normal(size=(3000, d))
    assert uf.Learner(backbone=None).learn(x, np.arange(3000) % 2).copies < 30
