"""Tests the bookkeeping that the base classes do around a fit."""

import pytest
import torch

from ucl_fast import detectors

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(40) % 4


class ToCentre(detectors.FeaturesDetector):
    """Raises `error`, if that is set, after it has assigned half of its state."""

    error = None

    def fit_rows(self, features, labels):
        self.centre = features.mean(0)
        if self.error:
            raise self.error
        self.spread = features.std(0)

    def score_rows(self, features):
        return ((features - self.centre) / self.spread).norm(dim=1)


class BelowTheMean(detectors.LogitsDetector):
    requires_fit = True
    error = None

    def fit_logits(self, logits, y):
        self.level = logits.mean()
        if self.error:
            raise self.error
        return self

    def score_rows(self, logits):
        return self.level - logits.amax(1)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("kind", [ToCentre, BelowTheMean])
def test_a_fit_that_fails_changes_nothing(kind, error):
    detector = kind(torch.nn.Identity())

    def fail(rows):
        detector.error = error
        with pytest.raises(error):
            detector.fit([(rows, Y)])
        detector.error = None

    fail(X)
    assert not detector.is_fitted and detector.state_dict() == {}
    expected = detector.fit([(X, Y)])(X)
    fail(X[:, :3] + 5)
    assert detector.is_fitted and torch.equal(detector(X), expected)


def test_a_refused_fit_leaves_a_built_in_detector_as_it_was():
    detector = detectors.NCI(None, torch.nn.Linear(4, 4)).fit_features(X, Y)
    before = dict(vars(detector))
    with pytest.raises(ValueError, match="expected 4, as the head takes"):
        detector.fit_features(X[:, :3], Y)
    assert all(value is before[name] for name, value in vars(detector).items())


@pytest.mark.parametrize(
    ("kind", "names"), [(ToCentre, ["centre", "spread"]), (BelowTheMean, ["level"])]
)
def test_the_state_of_a_subclass_is_its_tensors(kind, names):
    fitted = kind(torch.nn.Identity()).fit([(X, Y)])
    assert list(fitted.state_dict()) == names
    assert not kind(None).load_state_dict({}).is_fitted
    loaded = kind(torch.nn.Identity()).load_state_dict(fitted.state_dict())
    assert loaded.is_fitted and torch.equal(loaded(X), fitted(X))


def test_a_subclass_can_be_traced_as_one_graph():
    detector = ToCentre(None).fit_features(X, Y)
    compiled = torch.compile(detector.predict_features, fullgraph=True, backend="eager")
    assert torch.equal(compiled(X), detector.predict_features(X))
