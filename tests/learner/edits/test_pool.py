"""The pool carries rows that were not learned from one batch to the next."""

import numpy as np
import pytest
from helpers import blob_learner, blobs, small_learner, task
from PIL import Image

import ucl_fast as uf
from ucl_fast.discovery.eviction import select_rows_to_keep


def week(seed, new=(7,), count=6):
    return np.concatenate([blobs(range(5), 4, seed)[0], blobs(new, count, seed)[0]])


def count(learner, status):
    return int((learner.records().status == status).sum())


def test_a_class_that_trickles_in_is_watched_and_then_found(tmp_path):
    blob_learner().save(tmp_path)
    outcomes = []
    for seed in (1, 2, 3):
        learner = uf.Learner.load(tmp_path)
        outcomes.append(learner.observe(week(seed)))
        learner.save(tmp_path)
    assert [found.new_classes for found in outcomes] == [[], [], [5]]
    watched = outcomes[1].watch[0]
    assert "a class needs 15" in watched.reason and 6 < len(watched.rows) <= 12
    found = outcomes[2]
    assert sorted(found.members[5]) == [*range(20, 26)] and len(found.groups[5].rows) == 18
    assert (learner.predict(blobs([7], 9, 9)[0]) == 5).all() and count(learner, "pool") == 60


def test_discover_alone_remembers_nothing_and_a_pool_of_0_keeps_nothing():
    learner, without = blob_learner(), blob_learner(pool=0)
    for seed in (1, 2, 3):
        assert learner.discover(week(seed)).new_classes == []
        assert without.observe(week(seed)).new_classes == []
    assert count(learner, "pool") == count(without, "pool") == 0


def test_rows_that_come_again_count_once():
    learner = blob_learner()
    for _ in range(4):
        assert learner.observe(week(1)).new_classes == []
    known, labels = blobs(range(5), 80)
    found = learner.observe(known)
    assert count(learner, "pool") == 26 and found.labels.tolist() == labels.tolist()
    assert learner.learn(known, labels).copies == 400 and len(learner.records()) == 426


def test_a_full_pool_keeps_the_novel_rows_and_the_folder_levels_off(tmp_path):
    learner, sizes = blob_learner(pool=50, undo_depth=2), []
    learner.observe(blobs([7], 8)[0])
    for seed in range(1, 13):
        assert learner.observe(blobs(range(5), 8, seed)[0]).new_classes == []
        learner.save(tmp_path)
        sizes.append(sum(p.stat().st_size for p in tmp_path.rglob("*") if p.is_file()))
    assert count(learner, "pool") == 50 and max(sizes[8:]) < 1.1 * max(sizes[3:8])
    assert len(learner.observe(blobs([7], 8, 1)[0]).groups[5].rows) == 16


def test_an_old_row_gives_way_to_a_somewhat_more_ordinary_new_one():
    known, scores = np.arange(99.0), np.array([79.5, 59.5, 0])  # p-values of 0.2, 0.4 and 1
    assert select_rows_to_keep(scores, known, np.array([0, 0, 0]), 1).tolist() == [
        True,
        False,
        False,
    ]
    assert select_rows_to_keep(scores, known, np.array([2, 0, 0]), 1).tolist() == [
        False,
        True,
        False,
    ]


def write(folder, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / f"c{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"c{label}" / f"{index}.png")
    return folder


def test_rows_know_their_files_and_no_image_is_embedded_twice(shapes, tmp_path):
    learner, seen = small_learner(method="prototypes", holdout=0.5), []
    learner.learn(write(tmp_path / "known", *task(shapes, [0, 1])))
    learner.encoder.register_forward_hook(lambda _, x, __: seen.append(len(x[0])))
    batch = write(tmp_path / "week", *task(shapes, [0, 2], "test"))
    for _ in range(2):
        learner.observe(batch)
    learner.learn((tmp_path / "known").rename(tmp_path / "moved"))
    assert sum(seen) == 20
    assert sorted(learner.records().file) == sorted(map(str, tmp_path.rglob("*.png")))


@pytest.mark.parametrize("method", ["distill", "refine"])
def test_a_learner_that_trains_pools_images_and_keeps_no_others(shapes, tmp_path, method):
    learner = small_learner(method=method, holdout=0.25, epochs=10, memory=40)
    learner.learn(*task(shapes, [0, 1, 2, 3]))
    images = task(shapes, [4])[0]
    assert learner.observe(images[:12]).new_classes == []
    assert learner.observe(images[12:]).new_classes == [4]
    ledger = learner._state.ledger
    assert len(learner.records()) == 120
    assert (ledger.has_values & ledger.alive).sum() == 40 + 30 + count(learner, "pool")
