"""The learning rate, and what training reports after each epoch."""

import pytest
from helpers import blobs

import ucl_fast as uf


def make(schedule):
    """A learner that takes one step an epoch."""
    return uf.Learner(backbone=None, method="distill", epochs=4, lr=0.2, schedule=schedule)


def rates(learner, classes=(0, 1)):
    records = []
    learner.learn(*blobs(classes, 10), on_epoch=records.append)
    return [record.lr for record in records]


def halving(done):
    return 0.5 ** (4 * done)


def test_the_cosine_falls_from_the_rate():
    assert rates(make("cosine")) == pytest.approx([0.2, 0.1 + 0.005**0.5, 0.1, 0.1 - 0.005**0.5])


def test_a_function_scales_the_rate_and_is_given_again_on_loading(tmp_path):
    learner = make(halving)
    assert rates(learner) == pytest.approx([0.2, 0.1, 0.05, 0.025])
    learner.save(tmp_path)
    with pytest.raises(ValueError, match=r"schedule of your own, halving.*schedule=\.\.\."):
        uf.Learner.load(tmp_path)
    assert rates(uf.Learner.load(tmp_path, schedule=halving), [2])[-1] == pytest.approx(0.025)


@pytest.mark.parametrize("factor", [-1, float("nan"), None])
def test_a_factor_that_is_no_rate_is_refused(factor):
    with pytest.raises((ValueError, TypeError), match=r"schedule\(0\) is"):
        rates(make(lambda _: factor))


def test_a_run_tells_two_functions_apart(tmp_path):
    data = dict(
        zip(("x_train", "y_train", "x_test", "y_test"), blobs(range(4), 9) * 2, strict=True)
    )
    uf.run(make(lambda _: 1), data, step_size=2, out=tmp_path)
    assert uf.evaluate(tmp_path, ["energy"], data=data)["average"]["ood"]
    with pytest.raises(FileExistsError, match="schedule_checksum"):
        uf.run(make(lambda _: 0.5), data, step_size=2, out=tmp_path)


def test_each_epoch_is_reported_as_it_ends():
    learner, records = make("step"), []
    learner.learn(*blobs([0, 1], 10))
    learned = learner.learn(*blobs([2], 10), on_epoch=records.append)
    assert [(r.task, r.epoch, r.loss) for r in records] == [
        (2, epoch, loss) for epoch, loss in enumerate(learned.losses, 1)
    ]
    assert list(dict(records[0])) == ["task", "epoch", "loss", "lr", "seconds"]
