"""Each baseline's loss against a case worked by hand, and each through a learner's whole life."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import same_state, small_learner, snapshot, task
from torch import nn

import ucl_fast as uf
from ucl_fast.data.rows import Rows
from ucl_fast.training.methods.bic import fit_correction

BASELINES = ["finetune", "icarl", "wa", "bic", "der"]
LN2, LN3 = math.log(2), math.log(3)


def step(logits, targets, teacher_logits=None, **more):
    """A step whose heads pass their features on, so that these are the logits."""
    return uf.Step(
        features=torch.tensor(logits),
        head=nn.Identity(),
        teacher_features=torch.tensor(teacher_logits or [[]]),
        teacher_head=nn.Identity(),
        targets=torch.tensor(targets),
        **more,
    )


def task_rows(targets, n_old, features=None):
    targets = torch.tensor(targets)
    return uf.TaskRows(
        stored=Rows(torch.zeros(len(targets), 1) if features is None else features, True),
        targets=targets,
        ids=torch.arange(len(targets)),
        is_exemplar=targets < n_old,
        n_old=n_old,
    )


def test_finetune_is_the_cross_entropy_of_the_new_rows():
    # The softmaxes are (1/4, 3/4) and (1/2, 1/2).
    loss = uf.Finetune().loss(step([[0, LN3], [0.0, 0]], [1, 0]))
    assert float(loss) == pytest.approx((math.log(4 / 3) + LN2) / 2)
    held = uf.Finetune().hold_back(task_rows([2, 2, 0, 1], n_old=2), torch.Generator())
    assert held.tolist() == [False, False, True, True]


def test_icarl_has_the_teachers_sigmoid_as_an_old_classs_target():
    # The student's sigmoids are 3/4 and 1/4, and the teacher's is 1/4.
    old = math.log(4 / 3) / 4 + 3 * math.log(4) / 4
    of_new, of_old = (uf.ICaRL().loss(step([[LN3, -LN3]], [c], [[-LN3]])) for c in (1, 0))
    assert float(of_new) == pytest.approx(old + math.log(4))
    assert float(of_old) == pytest.approx(old + math.log(4 / 3))
    first = uf.ICaRL().first_loss(
        torch.tensor([[LN3, -LN3]] * 2), nn.Identity(), torch.tensor([0, 1])
    )
    assert float(first) == pytest.approx(math.log(4 / 3) + math.log(4))


def test_icarl_takes_the_mean_of_unit_features():
    exemplars = torch.tensor([[100.0, 0], [0, 1], [1, 0]])
    predict = uf.ICaRL().make_predictor(exemplars, torch.tensor([0, 0, 1]), 2)
    np.testing.assert_allclose(predict(torch.tensor([[3.0, 3]])), [[1, 0.5**0.5]], 1e-6)


@pytest.mark.parametrize("method", [uf.WeightAligning(), uf.BiasCorrection()])
def test_wa_and_bic_train_on_distillation_weighted_by_the_old_share(method):
    # At T = 2 the teacher has (3/4, 1/4) and the student (1/2, 1/2). The true class has 1/2.
    divergence = 3 / 4 * math.log(3 / 2) + 1 / 4 * math.log(1 / 2)
    loss = method.loss(step([[0, 0, LN2]], [2], [[2 * LN3, 0]]))
    assert float(loss) == pytest.approx(2 / 3 * divergence + 1 / 3 * LN2)


def test_wa_scales_the_new_logits_by_the_ratio_of_mean_norms():
    head = uf.LinearHead()
    head.make_room([2, 1], torch.ones(1, 2))
    head.weight = torch.tensor([[1.0, 0], [0, 3], [6, 8]])
    x, rows = torch.tensor([[1.0, 2]]), task_rows([0, 1, 2], n_old=2)
    before = head(x).detach()
    uf.WeightAligning().second_stage(nn.ModuleDict({"head": head}), rows, rows[:0])
    np.testing.assert_allclose(head(x).detach(), before * torch.tensor([1, 1, 0.2]), 1e-5)


def test_bic_finds_the_correction_that_gives_the_true_odds():
    # The new class has odds of 1/3 at a logit of 1, and of 3 at a logit of 3.
    logits = torch.tensor([[0.0, 1]] * 4 + [[0, 3]] * 4)
    alpha, beta = fit_correction(logits, torch.tensor([0, 0, 0, 1, 0, 1, 1, 1]), n_old=1)
    assert (alpha, beta) == pytest.approx((LN3, -2 * LN3), rel=0.02)


def test_bic_holds_back_equally_many_rows_of_each_class():
    rows = task_rows([2] * 200 + [3] * 3 + [0] * 30 + [1] * 30, n_old=2)
    held = uf.BiasCorrection().hold_back(rows, torch.Generator())
    assert rows.targets[held].bincount().tolist() == [3, 3, 3, 1]


def test_der_replays_the_stored_logits_and_the_labels():
    fields = {
        "logits": torch.tensor([[0.0, 0], [1, 0], [2, -1]]),
        "has_logit": torch.tensor([[False, False], [True, False], [True, True]]),
    }
    batch = step(
        [[0, 0, LN2], [0, 0, 0], [0, 0, 0]],
        [2, 0, 1],
        is_exemplar=torch.tensor([False, True, True]),
        fields=fields,
    )
    loss = uf.DarkExperienceReplay(alpha=0.25, beta=0.5).loss(batch)
    assert float(loss) == pytest.approx(LN2 + 0.5 * LN3 + 0.25 * (1 + 4 + 1) / 3)


@pytest.mark.parametrize("is_labelled", [True, False])
@pytest.mark.parametrize("method", BASELINES)
def test_only_finetune_forgets(shapes, method, is_labelled):
    learner = small_learner(method=method, epochs=12)
    results = uf.run(learner, shapes, step_size=3, true_labels=is_labelled, detectors=["energy"])
    last = results["steps"][-1]
    assert 0.45 < last["accuracy"] < 0.7 if method == "finetune" else last["accuracy"] > 0.85


@pytest.mark.parametrize("method", BASELINES)
def test_a_loaded_or_undone_learner_goes_on_with_the_same_bits(shapes, tmp_path, method):
    learner = small_learner(method=method, epochs=2)
    for classes in ([0, 1], [2, 3]):
        learner.learn(*task(shapes, classes))
    learner.save(tmp_path)
    loaded = uf.Learner.load(tmp_path, backbone=copy.deepcopy(learner.encoder.backbone.module))
    loaded.drop(0)
    loaded.undo()
    for each in (learner, loaded):
        each.learn(*task(shapes, [4, 5]))
    assert same_state(snapshot(learner), snapshot(loaded))
    np.testing.assert_array_equal(*(x.predict(shapes["x_test"]) for x in (learner, loaded)))


@pytest.mark.parametrize("method", BASELINES)
def test_a_run_goes_on_from_its_kept_model(shapes, tmp_path, method):
    def run(**options):
        learner = small_learner(method=method, epochs=2)
        return uf.run(learner, shapes, step_size=2, detectors=["energy"], **options)["steps"]

    whole = run()
    run(tasks=2, out=tmp_path)
    assert run(start_from=tmp_path)[2]["loss"] == pytest.approx(whole[2]["loss"], rel=0.02)


@pytest.mark.parametrize("method", BASELINES)
def test_corrections_between_tasks(shapes, method):
    learner = small_learner(method=method, epochs=12)
    for classes in ([0, 1, 2], [3]):
        learner.learn(*task(shapes, classes))
    learner.drop(1)
    learner.learn(*task(shapes, [0], "test"))
    learner.learn(*task(shapes, [4, 5]))
    images, truth = task(shapes, [4, 5] if method == "finetune" else [0, 2, 3, 4, 5], "test")
    assert (learner.predict(images) == truth).mean() > 0.8


@pytest.mark.parametrize("method", ["icarl", "bic"])
def test_a_method_that_needs_exemplars_refuses_to_go_without(shapes, method):
    learner = small_learner(method=method, epochs=1, memory=0)
    with pytest.raises(ValueError, match=f"{method} .* raise memory"):
        for classes in ([0, 1], [2, 3]):
            learner.learn(*task(shapes, classes))


@pytest.mark.parametrize("method", BASELINES)
def test_moving_all_rows_of_a_class_removes_it(shapes, method):
    learner = small_learner(method=method, epochs=1)
    learner.learn(*task(shapes, [0, 1, 2]))
    learner.move(task(shapes, [1])[0], 2)
    assert learner.classes == [0, 2]
    assert (learner._engine.state.predictor is not None) == (method == "icarl")


@pytest.mark.parametrize("has_images", [True, False])
@pytest.mark.parametrize("settings", [{"method": "finetune"}, {"method": "distill", "memory": 0}])
def test_a_task_with_no_row_to_train_on_leaves_the_model_alone(shapes, settings, has_images):
    x, y = task(shapes, [0, 1])
    if not has_images:
        x, settings = x.reshape(len(x), -1) / 255, settings | {"backbone": None, "augment": False}
    learner = small_learner(**settings, epochs=1, holdout=0.5)
    learner.learn(x[y == 0][1:], 0)
    before = snapshot(learner)
    assert not learner.learn(x[y == 0][:1], 0).losses  # The class's even row is held out.
    assert same_state(before, snapshot(learner))
    assert learner.learn(x[y == 1], 1).classes == [1]
    assert np.isfinite(learner.novelty(x)).all()
