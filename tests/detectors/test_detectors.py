"""Tests what all detectors have in common."""

import contextlib
import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    DETECTORS,
    FEATURES_DETECTORS,
    HEAD_DETECTORS,
    Classifier,
    assert_exact,
    make_detector,
    same_state,
    tensors,
    unfitted,
)
from torch import nn

from ucl_fast import detectors
from ucl_fast.detectors import KNN, NearestMean, predict_together
from ucl_fast.detectors.core.linear import linear_layer
from ucl_fast.detectors.core.registry import NAMED_DETECTORS

MODES = {
    "plain": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


def test_no_detector_is_missing_from_the_shared_tests():
    def below(kind):
        return {kind}.union(*map(below, kind.__subclasses__()))

    ours = [kind for kind in below(detectors.Detector) if kind.__module__.startswith("ucl_fast.")]
    ours = [kind for kind in ours if not kind.__module__.startswith("ucl_fast.detectors.core.")]
    public = {k.__name__ for k in ours if not inspect.isabstract(k) and k.__name__[0] != "_"}
    assert public == set(DETECTORS) <= set(detectors.__all__)
    assert {named.func.__name__ for named in NAMED_DETECTORS.values()} <= set(DETECTORS)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", DETECTORS)
def test_the_model_is_left_as_it_was_found(shapes, name, mode):
    model, (x, _) = Classifier().eval(), tensors(shapes, "test")
    expected = make_detector(name, model, shapes)(x).detach()
    model.train().encoder[0].eval()
    model.head.bias.grad = torch.ones(6)
    state, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    with MODES[mode]():
        got = make_detector(name, model, shapes)(x.clone())
    assert same_state(model.state_dict(), state) and modes == [m.training for m in model.modules()]
    assert [p.grad is not None for p in model.parameters()][-2:] == [False, True]
    assert (model.head.bias.grad == 1).all() and got.dtype == torch.float32
    if mode == "autocast":  # The model itself then computes in bfloat16.
        assert np.corrcoef(got.detach(), expected)[0, 1] > 0.9
    else:
        assert torch.equal(got, expected)


@pytest.mark.parametrize("wrap", [lambda m: m.features, lambda m: lambda x: m.encoder(x)])
def test_a_method_or_a_function_runs_in_evaluation_mode_too(shapes, wrap):
    model, (x, _) = Classifier(), tensors(shapes, "test")
    got = make_detector("KNN", model, shapes, encoder=wrap(model))(x)
    assert torch.equal(got, make_detector("KNN", Classifier().eval(), shapes)(x))
    assert all(m.training for m in model.modules()) and model.encoder[1].num_batches_tracked == 0


@pytest.mark.parametrize("name", DETECTORS)
def test_every_backend_numpy_and_pickle(backend, shapes, name):
    model, x = Classifier().to(backend.device), tensors(shapes, "test")[0][:5]
    expected = make_detector(name, model, shapes, backend="torch", dtype=torch.float64)(x)
    got = pickle.loads(pickle.dumps(make_detector(name, model, shapes)))(x.numpy())
    assert isinstance(got, np.ndarray) and expected.dtype == torch.float64
    assert_exact(got, expected.numpy(force=True))


@pytest.mark.parametrize("name", [*FEATURES_DETECTORS, *HEAD_DETECTORS])
def test_fitting_drops_unknown_rows_and_keeps_no_view(name):
    z = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
    y, queries = torch.arange(120) % 3 * 5 - 1, z[:9] + 0.1
    head = linear_layer(torch.eye(4) * 2, torch.zeros(4))
    if name in HEAD_DETECTORS:
        y = torch.where(y < 0, y, z.argmax(1))
    expected = (
        unfitted(name, None, head).fit_features(z[y >= 0], y[y >= 0]).predict_features(queries)
    )
    z[0] = torch.nan
    detector = unfitted(name, None, head).fit_features(z, y)
    z.zero_()
    queries[4] = expected[4] = torch.nan
    torch.testing.assert_close(detector.predict_features(queries), expected, equal_nan=True)


@pytest.mark.parametrize("mode", ["plain", "inference_mode"])
@pytest.mark.parametrize("by_method", [False, True])
@pytest.mark.parametrize("with_odin", [False, True])
def test_several_detectors_share_one_forward_pass(shapes, by_method, with_odin, mode):
    model, (x, _) = Classifier(), tensors(shapes, "test")
    names = [name for name in DETECTORS if with_odin or name not in ("ODIN", "AdaSCALE")]
    names.remove("RankFeat")  # Its backbone here is not part of the model.
    encoder = model.features if by_method else None
    all_of_them = {name: make_detector(name, model, shapes, encoder=encoder) for name in names}
    all_of_them["bright"] = lambda images: images.mean((1, 2, 3))
    expected = {name: detector(x).detach() for name, detector in all_of_them.items()}
    passes = []
    model.encoder[0].register_forward_hook(lambda *_: passes.append(1))
    with MODES[mode]():
        got = predict_together(all_of_them, x.clone(), head=model.head if by_method else None)
    assert len(passes) == 1 + 2 * with_odin and same_state(got, expected)


def test_a_part_that_sees_changed_inputs_is_called_by_itself(shapes):
    inner, (x, _) = Classifier(), tensors(shapes, "test")
    pair = {
        "knn": make_detector("KNN", inner, shapes),
        "energy": detectors.EnergyBased(lambda images: inner(images.mul_(2))),
    }
    assert torch.equal(predict_together(pair, x)["knn"], pair["knn"](x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda z: KNN(None).predict_features(z), detectors.NotFittedError, "KNN is not fitted"),
        (lambda z: detectors.Entropy(None)(z), detectors.NoModelError, "Entropy has no model"),
        (lambda z: KNN(None).fit_features(z, [0, 0, 1]), ValueError, "k is 50.*3 known rows"),
        (lambda z: KNN(None, metric="manhattan"), ValueError, "does not support metric='manh"),
        (lambda z: KNN(None).set_hyperparameters(t=1), ValueError, "no hyperparameter t"),
        (lambda z: NearestMean(None).fit_features(z, [-1] * 3), ValueError, "no label of 0"),
        (lambda z: NearestMean(None).fit_features(z / 0, [0] * 3), ValueError, "NaN.*row 0"),
        (
            lambda z: NearestMean(None).fit_features(z, [0] * 3).predict_features(z.T),
            ValueError,
            "z has 3 features; expected 2",
        ),
        (lambda z: detectors.MaxLogit(lambda x: (x, x))(z), TypeError, "returned a tuple"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3, 2))


def test_a_loader_that_reuses_its_buffer_and_gives_float_labels():
    rows, buffer = torch.arange(12.0).view(3, 2, 2), torch.empty(2, 2)
    batches = ((buffer.copy_(batch), torch.zeros(2)) for batch in rows)
    assert torch.equal(KNN(nn.Identity(), 1, normalize=False).fit(batches).bank, rows.view(6, 2))


def test_a_wrapped_method_sees_evaluation_mode():
    model, x = nn.Dropout(), torch.ones(9, 1)
    assert (detectors.MaxLogit(lambda rows: model.forward(rows))(x) == -1).all() and model.training


def test_a_part_that_is_called_with_keywords_is_called_by_itself():
    class Scaled(nn.Module):
        def forward(self, x, scale=1):
            return x * scale

    part, x = Scaled(), torch.eye(3)
    pair = {
        "knn": KNN(part, 1, normalize=False).fit_features(x, labels=[0, 0, 0]),
        "energy": detectors.EnergyBased(lambda rows: part(rows, scale=3)),
    }
    assert predict_together(pair, x)["knn"].tolist() == [0, 0, 0]
