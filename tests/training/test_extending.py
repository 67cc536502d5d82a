"""Methods, detectors and settings that others add."""

import copy
import dataclasses
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import blob_learner, blobs, same_state, small_learner, snapshot, task
from torch.nn import functional as F

import ucl_fast as uf
from ucl_fast import detectors
from ucl_fast.learner.settings import Settings
from ucl_fast.training.methods import METHODS

pytestmark = pytest.mark.usefixtures("own_names")


@dataclass(frozen=True)
class Contrastive(uf.Method):
    """No labels, two views, its own first loss and its own optimiser."""

    uses_labels = False
    detector = "nearest_mean"
    temperature: float = 0.2

    def make_head(self):
        return uf.PrototypeHead()

    def make_optimiser(self, parameters, lr, momentum, weight_decay, task):
        return torch.optim.AdamW(parameters, lr / 10, weight_decay=weight_decay)

    def draw_views(self, draw, targets, generator):
        assert (targets == -1).all()
        first, second = draw(), draw()
        assert not torch.equal(first, second)
        return uf.Views(torch.cat([first, second]), targets, first)

    def first_loss(self, features, head, targets):
        first, second = F.normalize(features).chunk(2)
        pairs = torch.arange(len(first), device=first.device)
        return F.cross_entropy(first @ second.T / self.temperature, pairs)

    def loss(self, step):
        return self.first_loss(step.features, step.head, step.targets)

    def conclude(self, head, features, targets):
        head.refit(features, targets)


def test_a_method_that_trains_without_labels(shapes):
    learner = small_learner(method=Contrastive(), holdout=0.2)
    first = learner.learn(*task(shapes, [0, 1, 2]))
    x, truth = task(shapes, [3, 4, 5])
    assert first.losses[-1] < first.losses[0]
    assert uf.matched_accuracy(learner.learn(x, n_classes=3).labels, truth) > 0.9
    assert uf.matched_accuracy(learner.predict(shapes["x_test"]), shapes["y_test"]) > 0.9


def test_a_run_resumes_with_another_optimiser(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("ucl_fast.experiment.checkpoint.INTERVAL", 0)
    monkeypatch.setattr("ucl_fast.experiment.checkpoint.write_report", lambda *_: None)

    def run(out, progress=None):
        learner = small_learner(method=Contrastive(), epochs=3)
        uf.run(
            learner,
            shapes,
            step_size=3,
            detectors=["energy"],
            out=tmp_path / out,
            progress=progress,
        )
        return snapshot(learner)

    with pytest.raises(ZeroDivisionError):
        run("resumed", lambda task, done, total: 1 / ((task, done) != (2, total - 1)))
    assert same_state(run("resumed"), run("alone"))


def test_a_registered_method_goes_by_name_and_is_saved_with_its_fields(tmp_path):
    @uf.register_method("warm")
    @dataclass(frozen=True)
    class Warm(uf.Distill):
        temperature: float = 4.0

    assert uf.Learner(method="warm").config["method"] == "warm"
    blob_learner(method=Warm(5.0), epochs=1).save(tmp_path)
    assert "Warm(temperature=5.0)" in uf.Learner.load(tmp_path).config["method"]
    with pytest.raises(ValueError, match="there is a method called 'lucir'"):
        uf.register_method("lucir")(Warm)
    del METHODS["warm"]
    with pytest.raises(ValueError, match="saved with Warm; import its module"):
        uf.Learner.load(tmp_path)


class ToCentre(detectors.FeaturesDetector):
    def fit_rows(self, features, labels):
        self.centre = features.mean(0)

    def score_rows(self, features):
        return (features - self.centre).norm(dim=1)


def test_a_detector_is_two_hooks():
    (x, y), detector = blobs([0, 1], 20), ToCentre(None)
    with pytest.raises(detectors.NotFittedError):
        detector.predict_features(x)
    expected = np.linalg.norm(x - x.mean(0), axis=1)
    np.testing.assert_allclose(detector.fit_features(x, y).predict_features(x), expected, 1e-5)
    loaded = ToCentre(None).load_state_dict(detector.state_dict())
    np.testing.assert_allclose(loaded.predict_features(x), expected, 1e-5)
    with pytest.raises(ValueError, match="expected 32, as in fitting"):
        detector.predict_features(x[:, :5])
    detectors.register("to_centre")(ToCentre)
    learner = blob_learner(detector="to_centre")
    np.testing.assert_allclose(
        learner.decide(x).scores, learner.novelty(x, detector=ToCentre(None)), 1e-5
    )


def test_a_learner_fits_a_logits_detector_that_asks_for_it():
    class Shifted(detectors.LogitsDetector):
        requires_fit = True

        def fit_logits(self, logits, y):
            self.shift = logits.mean(0)
            return self

        def score_rows(self, logits):
            return -(logits - self.shift).amax(1)

    detector, learner = Shifted(None), blob_learner()
    scores = [learner.novelty(blobs([c], 20, 1)[0], detector=detector) for c in (0, 9)]
    assert uf.ood_metrics(*scores).auroc > 0.99 and not detector.is_fitted
    assert detector.fit_logits(torch.ones(2, 5), None).is_fitted


def test_a_setting_at_its_default_is_not_recorded():
    later = {field.name for field in dataclasses.fields(Settings) if field.metadata}
    assert later and not later & uf.Learner().config.keys()
    assert uf.Learner(memory_per_class=7).config["memory_per_class"] == 7


def test_a_learner_that_has_decided_can_be_copied_and_pickled():
    learner, x = blob_learner(), blobs([0, 9], 5)[0]
    expected = learner.decide(x)
    for twin in (copy.deepcopy(learner), pickle.loads(pickle.dumps(learner))):
        np.testing.assert_array_equal(twin.decide(x), expected)
