import io

import numpy as np
import pytest
import torch
from helpers import Classifier, make_detector, tensors
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ucl_fast as uf
from ucl_fast.detectors import RMD, EnergyBased, MaxSoftmax


def itself(scores):
    return scores


def test_worked_case():
    guard = uf.calibrate(itself, torch.arange(9.0), accept=0.8)
    decision = guard(np.array([-1, 7, 7.5, 99, np.nan]))
    assert guard.threshold == 7 and decision.is_novel.tolist() == [False, False, True, True, True]
    np.testing.assert_allclose(decision.p_value, [1, 0.3, 0.2, 0.1, np.nan])


@pytest.mark.parametrize(("n", "accept"), [(19, 0.95), (59, 0.9), (999, 0.5)])
def test_it_accepts_the_stated_share_of_held_out_rows(n, accept):
    rng, detector, trials = np.random.default_rng(0), EnergyBased(None), 400
    shares = [
        1
        - uf.calibrate(detector, rng.normal(size=(n, 5)), accept=accept)(
            rng.normal(size=(200, 5))
        ).is_novel.mean()
        for _ in range(trials)
    ]
    assert abs(np.mean(shares) - accept) < 4 * np.std(shares) / trials**0.5


@pytest.mark.parametrize(("accept", "needed"), [(0.95, 19), (0.99, 99), (0.9, 9), (0.3, 1)])
def test_too_few_rows(accept, needed):
    with pytest.raises(ValueError, match=f"known has {needed - 1} rows.*at least {needed}$"):
        uf.calibrate(itself, torch.arange(needed - 1.0), accept=accept)
    assert uf.calibrate(itself, torch.arange(float(needed)), accept=accept).threshold == needed - 1


def test_loaders_and_datasets_drop_unknown_rows():
    data = TensorDataset(torch.arange(40.0), torch.tensor([0] * 19 + [-1] * 21))
    assert (
        uf.calibrate(itself, data).threshold
        == uf.calibrate(itself, DataLoader(data, 7)).threshold
        == 18
    )


def test_state_dict_restores_the_threshold_the_fit_and_the_model(shapes):
    x, _ = tensors(shapes, "test")
    guard = uf.calibrate(make_detector("RMD", Classifier(), shapes), x[:30], accept=0.8)
    stored = io.BytesIO()
    torch.save(nn.Sequential(guard).state_dict(), stored)
    other = Classifier()
    nn.init.zeros_(other.encoder[0].weight)
    restored = uf.Calibrated(RMD(other.encoder))
    with pytest.raises(ValueError, match="not calibrated"):
        restored.decide(torch.ones(1))
    nn.Sequential(restored).load_state_dict(torch.load(io.BytesIO(stored.getvalue())))
    assert all(map(torch.equal, restored(x), guard(x)))


def test_to_moves_everything_and_half_keeps_the_threshold(shapes):
    model, (x, _) = Classifier(), tensors(shapes, "test")
    guard = uf.calibrate(make_detector("KNN", model, shapes), x)
    before = guard.threshold.item()
    assert guard.half().threshold.item() == before and guard(x.half()).p_value.shape == (60,)
    guard.to("meta")
    assert (
        guard.threshold.is_meta and guard.detector.bank.is_meta and model.encoder[0].weight.is_meta
    )


def test_ties_at_the_threshold_are_reported():
    with pytest.warns(UserWarning, match="100.0% of known is accepted"):
        uf.calibrate(MaxSoftmax(None), torch.arange(30.0, 130)[:, None] * torch.tensor([1, 0]))


def test_bad_input():
    with pytest.raises(ValueError, match="accept is 95"):
        uf.calibrate(itself, torch.ones(30), accept=95)
    with pytest.raises(ValueError, match="row 0 of known has a NaN score"):
        uf.calibrate(itself, torch.arange(30.0) / 0)
    with pytest.raises(TypeError, match="known is a tuple"):
        uf.calibrate(itself, (torch.ones(30), torch.ones(30)))


def test_loading_leaves_the_model_on_its_device():
    model = nn.Linear(2, 2, device="meta")
    state = uf.calibrate(itself, torch.arange(30.0)).state_dict()
    guard = uf.Calibrated(EnergyBased(model))
    guard.float().load_state_dict(state, strict=False, assign=True)
    assert model.weight.is_meta and len(guard.known_scores) == 30
