"""A run follows the paper's protocol, and keeps to its own folder."""

import json

import numpy as np
import pytest
import torch
from helpers import same_state, small_backbone, small_learner, snapshot, task

import ucl_fast as uf
from ucl_fast.detectors import MaxLogit
from ucl_fast.experiment.class_order import split_classes

ORDER = np.random.RandomState(1993).permutation(6)


def test_the_class_order_is_lucirs():
    plan = split_classes(100, 10, None, None, 1993)
    assert plan[0][:5].tolist() == [68, 56, 78, 8, 23] and len(plan) == 10
    assert [len(classes) for classes in split_classes(10, 3, 5, None, 0)] == [5, 3, 2]


@pytest.mark.parametrize("method", ["distill", "lucir", "refine"])
def test_true_labels_of_later_tasks_cannot_reach_the_learner(shapes, method):
    def state_after(shuffled_tasks):
        labels = shapes["y_train"].copy()
        for classes in shuffled_tasks:
            rows = np.isin(labels, classes)
            labels[rows] = np.random.default_rng(0).permutation(labels[rows])
        learner = small_learner(method=method, epochs=2, device="cpu")
        uf.run(learner, {**shapes, "y_train": labels}, step_size=2)
        return snapshot(learner)

    first, *later = ORDER.reshape(3, 2)
    plain = state_after([])
    assert same_state(plain, state_after(later))
    assert not same_state(plain, state_after([first]))


def test_the_upper_bound_learns_from_true_labels_and_says_so(shapes, tmp_path):
    learner, plain = small_learner(epochs=2), small_learner(epochs=2)
    results = uf.run(learner, shapes, step_size=2, true_labels=True, out=tmp_path)
    for classes in ORDER.reshape(3, 2):
        rows = np.isin(shapes["y_train"], classes)
        plain.learn(shapes["x_train"][rows], shapes["y_train"][rows])
    assert same_state(snapshot(learner), snapshot(plain)) and results["config"]["true_labels"]
    assert [step["pseudo_label_accuracy"] for step in results["steps"]] == [None] * 3
    assert "(true labels): Every task" in (tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(FileExistsError, match="another true_labels"):
        uf.run(small_learner(epochs=2), shapes, step_size=2, out=tmp_path)
    with pytest.raises(TypeError, match="true_labels is 'no'"):
        uf.run(small_learner(), shapes, true_labels="no")


def test_with_true_labels_a_forgotten_class_is_not_matched_to_the_class_that_took_it(shapes):
    learner = small_learner(method="finetune", epochs=8)
    results = uf.run(learner, shapes, step_size=2, true_labels=True, detectors=["energy"])
    predicted, labels = learner.predict(shapes["x_test"]), shapes["y_test"]
    assert results["steps"][-1]["accuracy"] == (predicted == labels).mean()
    assert results["steps"][-1]["task_accuracies"][0] == 0


def test_results_follow_the_protocol(shapes, tmp_path):
    results = uf.run(small_learner(device="cpu"), shapes, first_task=3, step_size=2, out=tmp_path)
    assert json.loads((tmp_path / "results.json").read_text()) == results
    steps = results["steps"]
    assert results["format"] == 1 and set(results["backends"].values()) == {"native"}
    assert [step["classes"] for step in steps] == [3, 5, 6] and steps[-1]["ood"] is None
    assert list(steps[0]["ood"]) == [
        "max_softmax",
        "odin",
        "energy",
        "energy_t1",
        "task_confidence",
    ]
    detectors = results["config"]["detectors"]
    assert (detectors["energy"]["t"], detectors["odin"]["eps"]) == (1000, 0.001)
    aurocs = [step["ood"]["odin"]["auroc"] for step in steps[:2]]
    assert results["average"]["ood"]["odin"]["auroc"] == pytest.approx(np.mean(aurocs))
    assert results["average"]["accuracy"] == pytest.approx(np.mean([s["accuracy"] for s in steps]))

    by_hand = small_learner(device="cpu")
    by_hand.learn(*task(shapes, ORDER[:3]))
    by_hand.learn(task(shapes, ORDER[3:5])[0], n_classes=2)
    (known, truth), (novel, _) = task(shapes, ORDER[:5], "test"), task(shapes, ORDER[5:], "test")
    assert steps[1]["accuracy"] == uf.matched_accuracy(by_hand.predict(known), truth)
    expected = uf.ood_metrics(by_hand.novelty(known), by_hand.novelty(novel))
    assert steps[1]["ood"]["task_confidence"] == pytest.approx(vars(expected))


def test_detectors_of_ones_own(shapes):
    detectors = {
        "named": "max_logit",
        "made": MaxLogit(None),
        "bright": lambda x: x.mean((1, 2, 3)),
    }
    tensors = {key: torch.from_numpy(value) for key, value in shapes.items()}
    ood = uf.run(small_learner(epochs=1), tensors, step_size=3, detectors=detectors)["average"][
        "ood"
    ]
    known, novel = (
        task(shapes, classes, "test")[0].mean((1, 2, 3)) for classes in ORDER.reshape(2, 3)
    )
    assert ood["named"] == ood["made"]
    assert ood["bright"]["auroc"] == pytest.approx(uf.ood_metrics(known, novel).auroc)


def test_another_runs_folder_is_not_overwritten(shapes, tmp_path):
    uf.run(small_learner(epochs=1, memory=0), shapes, step_size=3, out=tmp_path)
    before = (tmp_path / "results.json").read_bytes()
    with pytest.raises(FileExistsError, match=r"another seed \(0 there, 1 here\);"):
        uf.run(small_learner(epochs=1, memory=0, seed=1), shapes, step_size=3, out=tmp_path)
    assert (tmp_path / "results.json").read_bytes() == before


def test_another_backbone_of_the_same_name_is_another_run(shapes, tmp_path):
    options = {"step_size": 6, "tasks": 1, "out": tmp_path}
    uf.run(small_learner(epochs=1), shapes, **options)
    other = small_backbone()
    other[2] = torch.nn.Tanh()
    with pytest.raises(FileExistsError, match="another backbone_checksum"):
        uf.run(small_learner(epochs=1, backbone=other), shapes, **options)
