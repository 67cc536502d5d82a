"""A user's labels and corrections change the learner, and `undo` takes them back."""

import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs, same_state, small_backbone, small_learner, snapshot, task

import ucl_fast as uf

FRESH = blobs(range(10), 20, 9)[0]


@pytest.fixture
def learner():
    return blob_learner()


@pytest.fixture
def found(learner):
    """Returns a discovery of 10 known rows, 40 of the proposed class 5 and 30 of class 6."""
    parts = blobs(range(5), 2, 1), blobs([7], 40), blobs([8], 30)
    found = learner.discover(np.concatenate([x for x, _ in parts]))
    assert found.labels[10:].tolist() == [5] * 40 + [6] * 30
    return found


def sizes(learner):
    records = learner.records()
    return records.label.where(records.label >= 0, records.status).value_counts().to_dict()


def test_rows_added_to_known_classes_give_the_head_of_learning_all_at_once():
    x, y = blobs(range(5), 40)
    stepwise, at_once = (uf.Learner(backbone=None, holdout=0) for _ in range(2))
    at_once.learn(x, y)
    stepwise.learn(x[:160:2], y[:160:2])
    stepwise.rename(0, "cat")
    labels = ["cat" if label == 0 else label for label in y]
    learned = stepwise.learn(x, labels)
    assert (learned.classes, learned.copies, learned.labels.tolist()) == ([4], 80, y.tolist())
    np.testing.assert_allclose(stepwise.novelty(FRESH), at_once.novelty(FRESH), atol=1e-3)


def test_held_out_rows_keep_their_share_as_a_class_grows():
    learner = blob_learner(method="distill", epochs=1)
    for seed in range(1, 6):
        learner.learn(*blobs([0], 4, seed))
    assert learner.records().query("label == 0").status.value_counts()["held out"] == 10


def test_rows_of_a_merged_class_go_to_the_nearer_logit(learner):
    learner.merge(0, 1)
    before = learner.head.weight.clone()
    learner.learn(blobs([1], 30, 1)[0], [0] * 30)
    assert (learner.head.weight != before).any(1).tolist() == [False, True, False, False, False]


def test_one_class_after_another_from_one_discovery(learner, found, tmp_path):
    assert learner.accept(found, classes=[6], names={6: "b"}).classes == [6]
    learner.save(tmp_path)
    learner = uf.Learner.load(tmp_path)
    assert learner.accept(found, classes=[5]).classes == [5] and not learner.accept(found).classes
    assert learner.names == {6: "b"}
    assert sizes(learner) == dict.fromkeys(range(5), 80) | {5: 40, 6: 30, "pool": 10}


def test_a_persons_labels(learner, found):
    learner.rename(1, "cat")
    mine = [0, "cat", *[-1] * 8, *[5] * 37, -1, uf.JUNK, uf.JUNK, *["owl"] * 30]
    learned = learner.accept(found, labels=mine)
    assert learned.classes == [5, 7] and learner.names == {1: "cat", 7: "owl"}
    assert learned.labels[[0, 1, 10, 47, 48, 79]].tolist() == [0, 1, 5, -1, -1, 7]
    assert sizes(learner) == {0: 81, 1: 81, 2: 80, 3: 80, 4: 80, 5: 37, 7: 30, "pool": 9, "junk": 2}


def test_edits_to_a_discovery_are_honoured(learner, found):
    found.labels[50:] = 5
    found.corrections[int(found.rows[0])] = 3
    assert learner.accept(found).classes == [5]
    assert sizes(learner) == {0: 80, 1: 80, 2: 80, 3: 81, 4: 80, 5: 70, "pool": 9}


@pytest.mark.parametrize(
    "edit",
    [
        lambda found: found.members[5].pop(),
        lambda found: found.new_classes.pop(),
        lambda found: found.groups[5].rows.pop(),
        lambda found: found.is_novel.fill(False),
    ],
)
def test_other_edits_are_refused(learner, found, edit):
    edit(found)
    with pytest.raises(ValueError, match="were changed; change its labels"):
        learner.accept(found)


def test_a_proposals_rows_in_the_pool_follow_those_in_the_batch(learner):
    learner.observe(blobs([7], 12)[0])
    assert learner.accept(learner.discover(blobs([7], 8, 1)[0]), labels=["owl"] * 8).classes == [6]
    assert sizes(learner)[6] == 20


@pytest.mark.parametrize(
    "refuse",
    [
        lambda learner, found: learner.reject(found, [5]),
        lambda learner, found: learner.reject(found, [5], junk=True),
        lambda learner, found: learner.accept(found, labels=[-1] * 50 + [6] * 30),
        lambda learner, found: learner.remove(blobs([7], 40)[0], junk=True),
    ],
)
def test_what_was_refused_is_not_proposed_again(learner, found, refuse):
    refuse(learner, found)
    for batch in (blobs([7], 40)[0], blobs([7], 90, 1)[0]):
        again = learner.discover(batch)
        assert not any(again.members.values())
    assert any("rejected or marked as junk" in group.reason for group in again.watch)


def test_rows_are_moved_and_removed(learner):
    x = blobs(range(5), 80)[0]
    learner.move(x[:10], 1)
    learner.move(learner.records().query("label == 2").row, "all of 2")
    learner.remove(x[10:15])
    assert sizes(learner) == {0: 65, 1: 90, 3: 80, 4: 80, 5: 80} and learner.classes == [
        0,
        1,
        3,
        4,
        5,
    ]
    assert not (learner.memory.images[:, None] == torch.from_numpy(x[10:15])).all(2).any()


def test_a_class_is_split(learner):
    x = np.concatenate([blobs([7], 50)[0], blobs([8], 30)[0]])
    learner.learn(x, ["both"] * 80)
    assert learner.split("both").classes == [6] and learner.names == {5: "both"}
    assert learner.predict(blobs([7, 8], 5, 1)[0]).tolist() == [5] * 5 + [6] * 5


def test_a_dropped_class_leaves_no_trace():
    learner = blob_learner(memory=200)
    before = learner.decide(FRESH)
    learner.learn(np.random.default_rng(1).normal(size=(350, 32)), ["junk"] * 350)
    assert not np.allclose(learner.novelty(FRESH), before.scores, atol=0.1)
    learner.drop("junk")
    np.testing.assert_array_equal(learner.decide(FRESH), before)


def changes(x, new):
    """Returns one change of each kind, for a learner that learned the classes 0 to 3 from x."""
    return [
        lambda learner: learner.observe(new),
        lambda learner: learner.rename(0, "a"),
        lambda learner: learner.move(x[:6], 1),
        lambda learner: learner.remove(x[6:12]),
        lambda learner: learner.merge(0, 2),
        lambda learner: learner.split(1),
        lambda learner: learner.drop(3),
    ]


@pytest.mark.parametrize("method", ["prototypes", "distill", "lucir", "refine"])
def test_undo_takes_back_every_change_across_restarts(shapes, tmp_path, method):
    def outcome(learner):
        decided = np.array(learner.decide(shapes["x_test"], accept=0.8)).tolist()
        return snapshot(learner), (decided, learner.names, sorted(learner.records().row))

    learner, (x, y), seen = small_learner(method=method, holdout=0.25), task(shapes, range(4)), []
    learner.learn(x, y)
    for change in changes(x, task(shapes, [4])[0]):
        seen.append(outcome(learner))
        change(learner)
    verbs = [change.what.split()[0] for change in learner.history]
    assert verbs == ["learn", "accept", "name", "move", "remove", "merge", "split", "drop"]
    for weights, answers in reversed(seen):
        learner.save(tmp_path)
        learner = uf.Learner.load(tmp_path, backbone=small_backbone())
        learner.undo()
        assert same_state(outcome(learner)[0], weights) and outcome(learner)[1] == answers
    learner.undo()
    learner.save(tmp_path)
    learner = uf.Learner.load(tmp_path, backbone=small_backbone())
    assert learner.classes == [] and learner.learn(x, y).classes == [0, 1, 2, 3]
    assert same_state(snapshot(learner), seen[0][0])


@pytest.mark.parametrize("method", ["distill", "lucir", "refine"])
def test_a_learner_that_trains_learns_more_of_a_known_class(shapes, method):
    learner = small_learner(method=method, epochs=20)
    learner.learn(*task(shapes, [0, 1, 2]))
    learner.learn(task(shapes, [4])[0], [1] * 24)
    images, truth = task(shapes, [0, 1, 2, 4], "test")
    assert (learner.predict(images) == np.where(truth == 4, 1, truth)).mean() > 0.9


def test_the_depth_of_the_history():
    learner = blob_learner(undo_depth=2)
    for name in "abc":
        learner.rename(0, name)
    assert [learner.undo().what[-1] for _ in range(2)] == ["c", "b"]
    with pytest.raises(ValueError, match="keeps its last 2"):
        learner.undo()


def test_several_calls_as_one_change(learner):
    with learner.one_change("tidy"):
        learner.drop(4)
        learner.rename(0, "a")
    with pytest.raises(ValueError, match="no class 9"), learner.one_change("fails"):
        learner.drop(3)
        learner.drop(9)
    assert learner.classes == [0, 1, 2, 3] and learner.undo().what == "tidy"
    assert learner.classes == [0, 1, 2, 3, 4] and learner.names == {}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda learner, found: learner.accept(found, labels=[0]), r"expected \(80,\)"),
        (lambda learner, found: learner.accept(found, labels=[9] * 80), "9 is no known or prop"),
        (lambda learner, found: learner.accept(found, corrections={1: 0}), "holds the rows 1"),
        (lambda learner, found: learner.accept(found, classes=[5], names={6: "a"}), r"has \[6\]"),
        (lambda learner, found: learner.reject(found, [0]), "the proposed ones are"),
        (lambda learner, found: learner.move([12], 0), "does not hold these: 12"),
        (lambda learner, found: learner.move(FRESH, 9), "there is no class 9"),
        (lambda learner, found: learner.move(FRESH, " "), "name is empty"),
        (lambda learner, found: learner.remove(FRESH), "does not hold these: row 0"),
        (lambda learner, found: learner.remove(learner.records().row), "drop every class"),
        (lambda learner, found: learner.split(0, 81), "only 80 rows"),
    ],
)
def test_a_mistake_changes_nothing(learner, found, call, message):
    before = snapshot(learner)
    with pytest.raises(ValueError, match=message):
        call(learner, found)
    assert same_state(snapshot(learner), before) and len(learner.history) == 1
