"""A user's model under a detector: shared among threads, or with its logits in an object."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from helpers import Classifier, same_state, tensors

import ucl_fast as uf


@pytest.mark.parametrize("as_function", [False, True])
def test_a_call_that_ends_first_leaves_the_model_in_evaluation_mode_for_another(
    shapes, as_function
):
    model, x = Classifier().train(), tensors(shapes, "test")[0]
    before, expected = copy.deepcopy(model.state_dict()), uf.detectors.MaxLogit(model)(x)
    entered = [threading.Event(), threading.Event()]
    first_ended = threading.Event()

    def hold(*_):
        turn = entered[0].is_set()
        entered[turn].set()
        assert (first_ended if turn else entered[1]).wait(60)

    model.encoder[0].register_forward_pre_hook(hold)  # The hook runs just before the batch norm.
    detector = uf.detectors.MaxLogit((lambda x: model(x)) if as_function else model)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(detector, x)
        assert entered[0].wait(60)
        second = pool.submit(detector, x)
        assert torch.equal(first.result(), expected)
        first_ended.set()
        assert torch.equal(second.result(), expected)
    assert same_state(model.state_dict(), before) and all(m.training for m in model.modules())


class Wrapped(Classifier):
    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x))


def test_a_model_may_return_an_object_with_logits(shapes):
    x, y = tensors(shapes, "train")

    def scores(model):
        detectors = {
            "odin": uf.detectors.ODIN(model),
            "energy": uf.detectors.EnergyBased(model),
            "kl": uf.detectors.KLMatching(model).fit([(x, y)]),
            "knn": uf.detectors.KNN(model.encoder, k=2).fit([(x, y)]),
        }
        return [d(x) for d in detectors.values()], uf.detectors.predict_together(detectors, x)

    torch.testing.assert_close(scores(Wrapped()), scores(Classifier()))
