"""A change is one swap: threads lose nothing, and an interrupt leaves the state before or after."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs, interrupted, same_state, small_learner, snapshot, task

import ucl_fast as uf

PROBE = blobs(range(5), 4, 9)[0]


@pytest.fixture
def eager_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("eager_threads")
def test_threads_that_learn_and_observe_lose_no_call():
    learner = blob_learner()
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(learner.learn, blobs([c], 20)[0], f"c{c}") for c in (5, 6, 7)]
        calls += [pool.submit(learner.observe, blobs([c], 30)[0]) for c in (8, 9)]
        [call.result() for call in calls]
    assert len(learner.classes) == 10 and len(learner.records()) == 400 + 120
    assert len(learner.history) == 6


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("call", ["decide", "explain", "predict", "novelty"])
def test_a_reader_gets_the_answers_before_a_change_or_after_it(call):
    def answers():
        return np.array(getattr(learner, call)(PROBE)).tobytes()

    learner, ended = blob_learner(), threading.Event()
    valid = {answers()}
    learner.drop(0)
    valid.add(answers())

    def read():
        seen = {answers()}
        while not ended.is_set():
            seen.add(answers())
        return seen

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for _ in range(8):
                learner.undo()
                learner.drop(0)
        finally:
            ended.set()
    assert len(valid) == 2 and {seen for reader in readers for seen in reader.result()} <= valid


def test_a_reader_that_has_begun_keeps_its_state_while_the_backbone_trains(shapes):
    learner, x = small_learner(epochs=1), shapes["x_test"].repeat(80, 0)
    learner.learn(*task(shapes, [0, 1]))
    expected = learner.novelty(x)

    def train_once(done, total):
        if done < total:
            learner.learn(*task(shapes, [2, 3]))

    np.testing.assert_array_equal(learner.novelty(x, progress=train_once), expected)
    assert len(learner.classes) == 4


def test_learners_in_two_threads_leave_the_global_generator_as_it_was():
    before, first_has_ended = torch.get_rng_state(), threading.Event()
    both_have_begun = threading.Barrier(2)

    def learn(seed):
        def wait(*_):
            both_have_begun.wait(30)
            if seed:
                first_has_ended.wait(30)

        uf.Learner(backbone=None, seed=seed).learn(*blobs([0, 1], 10), progress=wait)
        first_has_ended.set()

    with ThreadPoolExecutor(2) as pool:
        [*pool.map(learn, (0, 1))]
    assert torch.equal(torch.get_rng_state(), before)


def test_other_threads_see_all_of_one_change_or_none():
    learner = blob_learner()
    with ThreadPoolExecutor(2) as pool:
        with learner.one_change("two drops"):
            learner.drop(0)
            waiting = pool.submit(learner.rename, 4, "last")
            assert pool.submit(lambda: learner.classes).result() == [0, 1, 2, 3, 4]
            learner.drop(1)
            assert learner.classes == [2, 3, 4]
        waiting.result()
    assert [change.what for change in learner.history[1:]] == ["two drops", "name class 4: last"]


def test_an_inner_block_that_fails_is_taken_back_alone():
    learner = blob_learner()
    with learner.one_change("outer"):
        learner.drop(0)
        with pytest.raises(ValueError, match="inside a change"), learner.one_change("inner"):
            learner.drop(1)
            learner.undo()
    assert learner.classes == [1, 2, 3, 4] and len(learner.history) == 2


def test_a_change_from_within_another_is_refused():
    learner = blob_learner()
    with pytest.raises(ValueError, match="is being changed"):
        learner.learn(*blobs([7], 20), progress=lambda *_: learner.rename(0, "lost"))
    assert learner.names == {} and len(learner.history) == 1


def outcome(learner):
    whats = [change.what for change in learner.history]
    return learner.classes, whats, learner.predict(PROBE).tolist(), learner.head.weight.tolist()


@pytest.mark.parametrize(
    "call",
    [
        lambda learner: learner.undo(),
        lambda learner: learner.drop(0),
        lambda learner: learner.learn(*blobs([1, 9], 5, 1)),
        lambda learner: learner.clear_history(),
    ],
)
def test_an_interrupt_at_any_line_of_the_swap_leaves_before_or_after(call):
    first = blob_learner()
    first.drop(4)
    before, whole = outcome(first), copy.deepcopy(first)
    call(whole)
    valid, files, seen = [before, outcome(whole)], ("engine.py", "live_model.py"), set()
    for line in range(1000):
        learner = copy.deepcopy(first)
        if not interrupted(lambda: call(learner), line, files):  # noqa: B023
            break
        seen.add(valid.index(outcome(learner)))
        learner.rename(1, "still works")
    assert seen == {0, 1}


def test_the_model_that_a_user_holds_follows_undo(shapes):
    learner = small_learner(epochs=1)
    learner.learn(*task(shapes, [0, 1]))
    model, head, before = learner.model, learner.head, snapshot(learner)
    x = torch.rand(2, 3, 8, 8, generator=torch.Generator()).to(learner.device)
    logits = model(x)
    learner.learn(*task(shapes, [2, 3]))
    assert model(x).shape == (2, 4) and head.task_sizes == [2, 2]
    knn = uf.detectors.KNN(learner.encoder, 3)
    learner.undo()
    assert torch.equal(model(x), logits) and same_state(snapshot(learner), before)
    expected = learner.novelty(shapes["x_test"], detector=uf.detectors.KNN(None, 3))
    np.testing.assert_array_equal(learner.novelty(shapes["x_test"], detector=knn), expected)
