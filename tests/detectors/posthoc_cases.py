"""Builds a small problem, and runs our detectors and pytorch-ood's on it."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ucl_fast import detectors as ours

theirs = pytest.importorskip("pytorch_ood.detector")


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def problem(n_classes=6, width=16, n_rows=240):
    """Known rows, queries that look less like them, and a head that is mostly right."""
    centres, y = noise(n_classes, width), torch.arange(n_rows) % n_classes
    head = nn.Linear(width, n_classes).requires_grad_(False)
    head.weight.copy_(F.normalize(centres) * 2)
    head.bias.copy_(noise(n_classes, seed=1) / 4)
    x, queries = (
        (centres[y] * size + noise(n_rows, width, seed=seed)).relu()
        for size, seed in ((2, 2), (0.7, 3))
    )
    return SimpleNamespace(x=x, y=y, queries=queries, head=head)


def build(name, case, library=ours, **options):
    layer = {"d": 4, "w": case.head.weight, "b": case.head.bias}
    needed = {
        **{key: {"head": case.head} for key in ("fDBD", "NCI", "NNGuide", "PNML", "SHE")},
        "ViM": layer,
        "MCM": {"text_embeddings": case.head.weight},
        "WeightedEBO": {"weights": noise(len(case.head.weight)) + 0.5},
    }
    return getattr(library, name)(None, **needed.get(name, {}) | options)


def fit(detector, case):
    if hasattr(detector, "fit_logits"):
        return detector.fit_logits(case.head(case.x), case.y)
    return detector.fit_features(case.x, case.y)


def score(detector, case, queries=None):
    queries = case.queries if queries is None else queries
    if hasattr(detector, "predict_logits"):
        return detector.predict_logits(case.head(queries)).detach()
    return detector.predict_features(queries)


def assert_close(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got, expected.to(got), rtol=tolerance, atol=tolerance)


def assert_as_theirs(name, case, **options):
    got, expected = (
        score(fit(build(name, case, library, **options), case), case) for library in (ours, theirs)
    )
    # Their Weibull fit stops early, their steps in t round, and their eigenvectors are float32.
    loose = {"OpenMax": 1e-3, "TemperatureScaling": 1e-3, "ViM": 1e-3}
    assert_close(got, expected, loose.get(name, 1e-5))
