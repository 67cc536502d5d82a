import numpy as np
import pytest
from helpers import blob_learner, blobs, small_learner, task

from ucl_fast.learner.novelty.previews import estimate_taken_shares, split_rows


def test_a_part_of_a_known_class_takes_from_it_and_a_new_class_does_not():
    learner = blob_learner()
    learner.merge(1, 3)
    x, y = blobs([3, 9], 80, seed=1)
    found = learner.discover(x)
    groups = {"part": found.rows[y == 3].tolist(), "new": found.rows[y == 9].tolist(), "none": []}
    taken = estimate_taken_shares(learner, found, groups)
    assert taken["new"] == taken["none"] == {} and [*taken["part"]] == [1]
    learner.accept(found, classes=[], corrections=dict.fromkeys(groups["part"], "part"))
    really = np.mean(learner.predict(blobs([1, 3], 200, seed=2)[0]) == max(learner.classes))
    assert taken["part"][1] == pytest.approx(really, abs=0.1)


def test_a_mixed_group_splits_into_its_classes():
    learner, (x, y) = blob_learner(), blobs([8, 9, 9], 30)
    found = learner.discover(x)
    rows = found.rows.tolist()
    parts = split_rows(learner, found, rows + rows[:5], 2)
    assert [sorted(part) for part in parts] == [sorted(found.rows[y == c]) for c in (9, 8)]
    assert sorted(split_rows(learner, found, rows[:2], 2)) == sorted([[rows[0]], [rows[1]]])
    for n_parts in (1, 4):
        with pytest.raises(ValueError, match=f"n_parts is {n_parts}"):
            split_rows(learner, found, rows[:3], n_parts)


def test_a_class_that_has_lost_all_its_exemplars_is_left_out(shapes):
    learner = small_learner(memory=8, holdout=0.2)
    learner.learn(*task(shapes, [0, 1, 2]))
    learner.learn(*task(shapes, [3]))
    learner.remove(learner.records().query("label == 0 and status == 'exemplar'").row.tolist())
    found = learner.discover(task(shapes, [3], "test")[0], accept=0.8)
    taken = estimate_taken_shares(learner, found, {"part": found.rows.tolist()})["part"]
    assert next(iter(taken)) == 3 and 0 not in taken
