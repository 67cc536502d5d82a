"""Compares the learner, the detectors and the operations on the stand-in device with the CPU."""

import numpy as np
import pytest
import stand_in
import torch
from helpers import DETECTORS, Classifier, blobs, make_detector, small_learner, task, tensors

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.detectors.core.registry import NAMED_DETECTORS

DEVICE = stand_in.DEVICE


def test_the_stand_in_refuses_what_a_real_device_would():
    with pytest.raises(RuntimeError, match="on the CPU and on the stand-in"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    with pytest.raises(TypeError, match="no float64"):
        torch.ones(2, device=DEVICE).double()


@pytest.mark.parametrize("method", ["distill", "lucir", "refine"])
def test_training(shapes, method, tmp_path):
    x, answers = shapes["x_test"], []
    for device in ("cpu", DEVICE):
        learner = small_learner(method=method, device=device, holdout=0.3, epochs=2)
        first = learner.learn(*task(shapes, [0, 1, 2]))
        learner.learn(task(shapes, [3, 4])[0], n_classes=2)
        answers.append((first.losses, learner.decide(x, accept=0.9).labels))
    np.testing.assert_allclose(answers[1][0], answers[0][0], rtol=1e-3)
    assert (answers[0][1] == answers[1][1]).mean() > 0.9
    assert learner.novelty(torch.from_numpy(x).to(DEVICE), detector="odin").device == DEVICE
    learner.save(tmp_path)
    own = {"backbone": learner.encoder.backbone.module, "device": DEVICE}
    np.testing.assert_array_equal(uf.Learner.load(tmp_path, **own).predict(x), answers[1][1])


def test_discovery_and_every_named_detector():
    batch, found = blobs(range(8), 30, seed=1)[0], []
    for device in ("cpu", DEVICE):
        learner = uf.Learner(backbone=None, device=device)
        linear = uf.Learner(backbone=None, device=device, method="distill", epochs=3)
        for each in (learner, linear):
            each.learn(*blobs(range(5), 80))
        scores = {
            name: (linear if hasattr(named.func, "needs_head") else learner).novelty(
                batch, detector=name
            )
            for name, named in NAMED_DETECTORS.items()
        }
        found.append((learner.observe(batch).labels, scores))
        learner.drop(1)
        assert learner.classes == [0, 2, 3, 4, 5, 6, 7]
    np.testing.assert_array_equal(found[0][0], found[1][0])
    for name in NAMED_DETECTORS:
        np.testing.assert_allclose(found[1][1][name], found[0][1][name], 2e-3, 1e-4, err_msg=name)


@pytest.mark.parametrize("name", DETECTORS)
def test_a_calibrated_detector_moves_and_fits_there(shapes, name):
    x = tensors(shapes, "test")[0]
    guard = uf.calibrate(make_detector(name, Classifier(), shapes), x)
    expected = guard(x).score
    fitted_there = uf.calibrate(make_detector(name, Classifier().to(DEVICE), shapes), x)
    for module in (guard.to(DEVICE), fitted_there):
        decision = module(x.to(DEVICE))
        assert {field.device for field in decision} == {DEVICE}
        torch.testing.assert_close(decision.score.cpu(), expected, rtol=2e-3, atol=1e-4)


def test_the_commands(tmp_path, capsys):
    assert (
        main(
            ["run", "--device", "standin", "--tasks", "2", "--epochs", "1", "--out", str(tmp_path)]
        )
        == 0
    )
    main(["check", "--device", "standin"])
    assert "FAILED" not in (printed := capsys.readouterr().out) and "| standin:0 |" in printed
