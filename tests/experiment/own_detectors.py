"""Detectors written as the manual of release 0.1 shows. Their bytecode is in a pinned hash."""

from ucl_fast import detectors


class ToCentre(detectors.FeaturesDetector):
    def fit_rows(self, features, labels):
        self.centre = features.mean(0)

    def score_rows(self, features):
        return (features - self.centre).norm(dim=1)


class Shifted(detectors.LogitsDetector):
    requires_fit = True

    def fit_logits(self, logits, y):
        self.shift = logits.mean(0)
        return self

    def score_rows(self, logits):
        return -(logits - self.shift).amax(1)
