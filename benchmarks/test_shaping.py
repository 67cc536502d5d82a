"""Times fitting and scoring of the detectors that shape activations, beside pytorch-ood's.

The head is a part of the model. So each detector is timed on its own work, with a head that only
slices off 1,000 values, and again with a linear head, whose matrix product both sides pay for.
"""

import functools
import time

import pytest
import torch
from figure_file import OURS
from peers import optional
from torch import nn

import ucl_fast as uf

pytorch_ood = optional("pytorch_ood.detector")
GROUP = "Detectors at ImageNet scale"
ROWS, FEATURES, CLASSES = 10_000, 2048, 1000
POOLED, MAPS = (ROWS, FEATURES, 1, 1), (200, FEATURES, 7, 7)  # Both hold about as many values.


@functools.cache
def activations(shape, seed):
    """Returns values that are positive, skewed and untied, like a ResNet's pooled features."""
    return (
        torch.randn(shape, generator=torch.Generator().manual_seed(seed)).mul_(0.8).sub_(1).exp_()
    )


def linear_head(device):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Linear(FEATURES, CLASSES).requires_grad_(False).to(device)


def agree(ours, peer):
    # A row with two equal values at the percentile may keep either.
    assert torch.isclose(ours, peer, rtol=1e-4, atol=1e-4).float().mean() >= 0.999


def job(library, name, head, known, z):
    """Returns a call that fits and scores with the library's detector, or None without one."""
    labels = torch.zeros(len(known), dtype=torch.int64)

    def run():
        detector = getattr(library, name)(None, head)
        if name == "LTS":
            return detector.predict_features(z.flatten(1))
        return detector.fit_feature_maps(known, labels).predict_feature_maps(z)

    return library and run


@pytest.mark.parametrize("with_head", [False, True])
@pytest.mark.parametrize("name", ["ASH", "SCALE", "LTS", "ReAct", "VRA", "RankFeat"])
def test_fit_and_score(compare, device, name, with_head):
    shape = MAPS if name == "RankFeat" else POOLED
    known, z = (activations(shape, seed).to(device) for seed in (0, 1))
    if not with_head:
        ours = peer = lambda x: x.flatten(1)[:, :CLASSES]
    elif name == "RankFeat":
        ours = linear_head(device)
        peer = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), ours)
    else:
        ours = linear_head(device)
        peer = ours if name == "LTS" else nn.Sequential(nn.Flatten(), ours)
    compare(
        "Shaping detectors with a linear head" if with_head else GROUP,
        f"{name}, 200 x 2,048 x 7 x 7" if shape == MAPS else name,
        job(uf.detectors, name, ours, known, z),
        {"pytorch-ood": job(pytorch_ood, name, peer, known, z)},
        agree,
    )


def test_dice(benchmark, record, device):
    known, z = (activations(POOLED, seed).flatten(1).to(device) for seed in (0, 1))
    head, labels = linear_head(device), torch.zeros(ROWS, dtype=torch.int64, device=device)

    def timed(library, batch):
        start = time.perf_counter()
        detector = library.DICE(None, head.weight, head.bias, 0.9).to(device)
        detector.fit_features(known, labels)
        scores = torch.cat([detector.predict_features(rows) for rows in z.split(batch)]).cpu()
        return time.perf_counter() - start, scores

    runs = benchmark.pedantic(lambda: [timed(uf.detectors, ROWS) for _ in range(3)])
    seconds, scores = sorted(runs, key=lambda run: run[0])[1]
    peer = None
    if pytorch_ood:
        # It holds rows x classes x features values, 82 GB here, so small batches suit it best.
        peer, expected = timed(pytorch_ood, 1 if device == "cpu" else 256)
        agree(scores, expected)
    record(GROUP, "DICE", seconds={OURS: seconds, "pytorch-ood": peer})
