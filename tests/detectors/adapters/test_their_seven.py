"""The detectors that stay pytorch-ood's, inside `calibrate` and `run`."""

import numpy as np
import pytest
import torch
from helpers import Classifier, blob_learner, same_state, small_learner, snapshot, task, tensors
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ucl_fast as uf
from ucl_fast.detectors import RMD, ForModel, NoModelError

theirs = pytest.importorskip("pytorch_ood.detector")

AS_MAPS = nn.Unflatten(1, (-1, 1, 1))
SEVEN = {
    "GradNorm": theirs.GradNorm,
    "GradUncertainty": theirs.GradUncertainty,
    "Gram": lambda m: theirs.Gram(m.head, [m.encoder], len(m.head.weight)),
    "MahalanobisODIN": lambda m: theirs.MahalanobisODIN(m.encoder),
    "MCD": lambda m: theirs.MCD(m, samples=3),
    "MultiMahalanobis": lambda m: theirs.MultiMahalanobis([nn.Sequential(m.encoder, AS_MAPS)]),
    "NACUE": lambda m: theirs.NACUE(m, [m.encoder]),
}


@pytest.mark.filterwarnings("ignore:scores tie")
@pytest.mark.parametrize("name", SEVEN)
def test_inside_calibrate(shapes, name):
    x = tensors(shapes, "test")[0]
    train = DataLoader(TensorDataset(*tensors(shapes, "train")), 50)
    detector = SEVEN[name](Classifier().eval()).fit(train)

    def seeded(call):  # The seed fixes MCD's dropout.
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return call()

    expected = seeded(lambda: detector(x)).detach()
    guard = seeded(lambda: uf.calibrate(detector, x, accept=0.8))
    assert guard.threshold == expected.sort().values[int(np.ceil(0.8 * (len(x) + 1))) - 1]
    with torch.no_grad():
        decision = seeded(lambda: guard(x.numpy()))
    np.testing.assert_array_equal(decision.score, expected)
    np.testing.assert_array_equal(decision.is_novel, expected > guard.threshold)


def test_inside_a_run_which_they_leave_as_it_was(shapes):
    made = {name: ForModel(make) for name, make in SEVEN.items()}
    learner, plain = small_learner(epochs=2), small_learner(epochs=2)
    results = uf.run(learner, shapes, step_size=2, detectors=made)
    uf.run(plain, shapes, step_size=2, detectors=["knn"])
    assert same_state(snapshot(learner), snapshot(plain))
    aurocs = {name: figures["auroc"] for name, figures in results["average"]["ood"].items()}
    assert list(aurocs) == list(made) and 0.5 not in aurocs.values()
    x, memory = tensors(shapes, "test")[0], learner.memory
    by_hand = RMD(learner.encoder).fit([(memory.images / 255, memory.labels)])
    got = learner.novelty(x, detector=ForModel(lambda model: RMD(model.encoder)))
    torch.testing.assert_close(got, by_hand(x), rtol=1e-3, atol=1e-3)


def test_on_our_resnet(shapes):
    learner, (x, y) = uf.Learner(epochs=1, device="cpu", holdout=0), task(shapes, [0, 1])
    learner.learn(x[::2], y[::2])
    for name, make in SEVEN.items():
        scores = learner.novelty(x[1:7:2], detector=ForModel(make))
        assert scores.shape == (3,) and np.isfinite(scores).all(), name


def test_what_for_model_refuses(shapes):
    with pytest.raises(NoModelError, match="for a learner, a run or a ranking"):
        ForModel(theirs.GradNorm)(torch.ones(1, 1))
    with pytest.raises(TypeError, match="make returned None"):
        blob_learner().novelty(np.ones((1, 32)), detector=ForModel(lambda model: None))
    frozen, (x, y) = small_learner(method="prototypes"), task(shapes, [0, 1])
    frozen.learn(x, y)
    with pytest.raises(ValueError, match="frozen backbone keeps only features"):
        frozen.novelty(x, detector=ForModel(SEVEN["MultiMahalanobis"]))
