import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs, same_state, small_learner, snapshot, task

import ucl_fast as uf


@pytest.fixture
def learner():
    return blob_learner()


def mixed():
    """Returns known rows, three new classes of 60, 40 and 25 rows, and 12 outliers."""
    parts = [blobs(range(5), 20, 1), blobs([7], 60), blobs([8], 40), blobs([9], 25)]
    parts.append((np.random.default_rng(5).normal(size=(12, 32)), np.full(12, -1)))
    x, y = map(np.concatenate, zip(*parts, strict=True))
    order = np.random.default_rng(0).permutation(len(x))
    return x[order], y[order]


def test_it_finds_the_new_classes_and_changes_nothing(learner):
    (x, truth), before = mixed(), snapshot(learner)
    found = learner.discover(x)
    assert found.new_classes == [5, 6, 7] and same_state(snapshot(learner), before)
    for label, true in zip(found.new_classes, (7, 8, 9), strict=True):
        assert (truth[found.labels == label] == true).all()
        assert (found.labels[truth == true] == label).mean() > 0.9
        assert sorted(found.members[label]) == np.flatnonzero(found.labels == label).tolist()
        assert found.nearest_known[label] == np.bincount(learner.predict(x[truth == true])).argmax()
    known = np.isin(truth, range(5))
    assert (found.labels[truth < 0] == -1).all() and found.is_novel[~known].all()
    assert (found.labels[known] == truth[known]).mean() > 0.85
    assert (found.is_novel == ~np.isin(found.labels, range(5))).all()


def test_accepted_classes_become_known(learner):
    found = learner.discover(torch.from_numpy(mixed()[0]))
    learned = learner.accept(found, classes=[7, 5])
    assert learned.classes == [5, 7] and learner.classes == [0, 1, 2, 3, 4, 5, 7]
    assert torch.equal(learned.labels, found.labels.masked_fill(found.labels == 6, -1))
    x, truth = blobs([0, 7, 9, 8], 50, 2)
    decided = learner.decide(x)
    assert decided.labels[:150].tolist() == [0] * 50 + [5] * 50 + [7] * 50
    assert decided.is_novel[:150].mean() < 0.2 and decided.is_novel[150:].all()
    np.testing.assert_array_equal(decided.scores, learner.novelty(x))
    assert learner.observe(x).new_classes == [8] and learner.predict(x[truth == 8])[0] == 8
    with pytest.raises(ValueError, match="discover again"):
        learner.accept(found, classes=[6])


def test_known_classes_alone_propose_nothing(learner):
    x = blobs(range(5), 600, 1)[0]
    for batch in (x[::3], x[np.argsort(learner.novelty(x))[-150:]], x[:100], x[:1], x[:0]):
        assert learner.observe(batch).new_classes == []
    assert learner.task_sizes == [5]


def test_the_threshold_lets_its_share_through():
    learner = uf.Learner(backbone=None)
    learner.learn(*blobs(range(10), 500))
    x = blobs(range(10), 500, 1)[0]
    for accept in (0.95, 0.7):
        assert 1 - learner.decide(x, accept=accept).is_novel.mean() == pytest.approx(
            accept, abs=0.05
        )


def test_a_smaller_class_needs_a_smaller_min_size(learner):
    x = np.concatenate([blobs(range(5), 5, 1)[0], blobs([7], 8)[0]])
    assert learner.discover(x).labels[-8:].tolist() == [-1] * 8
    assert learner.discover(x, min_size=5).labels[-8:].tolist() == [5] * 8


@pytest.mark.parametrize("method", ["distill", "refine"])
def test_with_a_backbone_that_trains(shapes, method):
    learner = small_learner(method=method, holdout=0.25, epochs=10)
    learner.learn(*task(shapes, [0, 1, 2, 3]))
    batch = np.concatenate([task(shapes, [0, 1, 2, 3], "test")[0], task(shapes, [4, 5])[0]])
    assert learner.observe(batch).new_classes == [4, 5]
    assert uf.matched_accuracy(learner.predict(shapes["x_test"]), shapes["y_test"]) > 0.9


def test_held_out_rows_are_never_trained_on(shapes):
    seen = set()

    def watch(batch, generator):
        seen.update(batch.sum((1, 2, 3)).mul(255).round().tolist())
        return batch

    learner = small_learner(holdout=0.25, augment=watch, epochs=1)
    learner.learn(*task(shapes, [0, 1]))
    learner.learn(task(shapes, [2, 3])[0], n_classes=2)
    held = learner._state.held_out.sum((1, 2, 3)).tolist()
    assert len(held) == 24 and len(seen) > 65 and len(seen & set(held)) <= 2  # equal sums by chance


def test_classes_are_named_merged_and_dropped(learner):
    x = blobs(range(5), 10, 1)[0]
    learner.rename(1, "cat")
    learner.merge(0, "cat")
    assert learner.names == {0: "cat"} and learner.classes == [0, 0, 2, 3, 4]
    assert learner.predict(x)[::10].tolist() == [0, 0, 2, 3, 4]
    learner.drop("cat", 4)
    assert learner.names == {} and learner.classes == [2, 3] == learner.memory.classes
    assert learner.predict(x)[20:40:10].tolist() == [2, 3]
    assert learner.learn(blobs([7], 30)[0], n_classes=1).classes == [5]  # 4 is not given out again


@pytest.mark.parametrize("method", ["distill", "lucir", "refine"])
def test_learning_goes_on_after_a_merge_and_a_drop(shapes, method):
    learner = small_learner(method=method, epochs=10)
    for classes in ([0, 1, 2], [3]):
        learner.learn(*task(shapes, classes))
    learner.merge(0, 2)
    learner.drop(3)
    learner.learn(*task(shapes, [4]))
    images, truth = task(shapes, [0, 1, 2, 4], "test")
    assert learner.task_sizes == [3, 1]
    assert (learner.predict(images) == np.where(truth == 2, 0, truth)).mean() > 0.9


def test_names_as_labels(learner):
    x, y = blobs([7, 8], 20)
    assert learner.learn(x, np.where(y == 7, "zèbre", "ant")).classes == [5, 6]
    assert learner.names == {5: "ant", 6: "zèbre"} and learner.predict(x[:1]).tolist() == [6]
    assert learner.learn(blobs([8], 9, 1)[0], ["ant"] * 9).classes == []


def test_one_class_of_one_row_is_enough_to_predict():
    learner = uf.Learner(backbone=None)
    learner.learn(*blobs([3], 1))
    known, novel = (learner.novelty(blobs([label], 9, 1)[0]) for label in (3, 4))
    assert learner.predict(blobs([4], 1)[0]).tolist() == [3] and known.max() < novel.min()
    with pytest.raises(ValueError, match="no images to set a threshold with"):
        learner.discover(blobs([4], 30)[0])
    learner.learn(*blobs([5], 9))
    with pytest.warns(UserWarning, match="only 9 images set the threshold"):
        assert learner.decide(blobs([4], 5)[0]).is_novel.all()


def test_a_head_can_be_trained_on_embeddings():
    learner = blob_learner(method="lucir", epochs=5)
    learner.learn(blobs([5, 6], 60)[0], n_classes=2)
    x, y = blobs(range(7), 10, 1)
    assert uf.matched_accuracy(learner.predict(x), y) > 0.95


def test_the_protocol_runs_on_embeddings(tmp_path):
    data = dict(zip(("x_train", "y_train"), blobs(range(9), 30), strict=True))
    data |= zip(("x_test", "y_test"), blobs(range(9), 10, 1), strict=True)
    average = uf.run(uf.Learner(backbone=None), data, step_size=3, out=tmp_path)["average"]
    assert average["accuracy"] > 0.95 and average["ood"]["local_contrast"]["auroc"] > 0.9


def other_learner():
    learner = blob_learner()
    learner.learn(*blobs([0], 5, 9))
    return learner


def with_nan(x):
    return np.where(np.arange(len(x))[:, None] == 3, np.nan, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda learner, x: learner.discover(x[:, :5]), "have 5 values; expected 32"),
        (lambda learner, x: learner.novelty(x[:, :5]), "have 5 values; expected 32"),
        (lambda learner, x: learner.learn(x[:, :5], n_classes=2), "have 5 values; expected 32"),
        (lambda learner, x: learner.predict(x[0]), r"shape \(32,\).*embeddings \(n, d\)"),
        (lambda learner, x: learner.predict(3.0), "a single number"),
        (lambda learner, x: learner.predict(None), "is a NoneType"),
        (lambda learner, x: learner.decide(with_nan(x)), "NaN or infinity in row 3"),
        (lambda learner, x: learner.learn(with_nan(x), n_classes=2), "NaN or infinity in row 3"),
        (lambda learner, x: learner.learn(x, [7, 8]), r"labels has shape \(2,\)"),
        (lambda learner, x: learner.learn(x, x[:, 0]), "not whole numbers or names"),
        (lambda learner, x: learner.learn(x[:1].repeat(30, 0), n_classes=2), "gave 1 groups"),
        (lambda learner, x: learner.discover(x, accept=1), "accept is 1"),
        (lambda learner, x: learner.discover(x, min_size=1), "min_size is 1"),
        (lambda learner, x: learner.accept(x), "expected the result of discover"),
        (lambda learner, x: learner.accept(learner.discover(x), classes=[0]), "proposed ones are"),
        (lambda learner, x: learner.accept(other_learner().discover(x)), "another learner's"),
        (lambda learner, x: learner.rename(9, "a"), "there is no class 9"),
        (lambda learner, x: learner.rename(0, " "), "name is empty"),
        (lambda learner, x: [learner.rename(c, "a") for c in (0, 1)], "class 0 is called 'a'"),
        (lambda learner, x: learner.merge(0, 0), "two or more"),
        (lambda learner, x: learner.drop("dog"), "there is no class 'dog'"),
        (lambda learner, x: learner.drop(*range(5)), "drop every class"),
        (lambda _, x: blob_learner(memory=0).discover(x), "memory is 0"),
        (lambda _, x: uf.Learner(backbone=None).predict(x), "learned nothing yet"),
        (lambda _, x: uf.Learner().discover(x), "the first task needs labels"),
        (lambda learner, x: learner.discover(x, fineness=3), "fineness is 3"),
        (lambda learner, x: learner.discover(x, fineness="fine"), "expected a number"),
        (lambda _, x: uf.Learner(holdout=0.9), "holdout is 0.9"),
        (lambda _, x: uf.Learner(backbone="resnet18"), "'timm:NAME'"),
        (lambda _, x: uf.Learner(method="prototypes"), "give a pretrained backbone"),
        (lambda _, x: uf.Learner(backbone=None, method="refine"), "needs images"),
        (lambda _, x: uf.Learner(process_group=2), "process_group is 2"),
    ],
)
@pytest.mark.filterwarnings("ignore::ucl_fast.EmptyClustersWarning")
def test_bad_input(learner, call, message):
    before = snapshot(learner)
    with pytest.raises((ValueError, TypeError), match=message):
        call(learner, mixed()[0])
    assert same_state(snapshot(learner), before)
