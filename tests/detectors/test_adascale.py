"""Tests AdaSCALE."""

import pytest
import torch
from shaping_cases import Net, images

from ucl_fast.detectors import AdaSCALE


@pytest.mark.parametrize("variant", ["adascale-a", "adascale-l"])
def test_adascale_against_its_formulas(variant):
    net = Net().double()

    def measure(image):
        image = image[None].double().requires_grad_()
        slope = torch.autograd.grad(net(image).max(), image)[0].flatten()
        step = 0.5 * slope.sign() * (slope.abs().argsort().argsort() < int(0.3 * len(slope)))
        a, moved = net.features(image)[0], net.features(image + step.view(image.shape))[0]
        order = a.argsort(descending=True)
        return a, moved[order[:8]].relu().sum() + 10 * (moved - a)[order[:4]].abs().sum()

    known, expected = torch.stack([measure(image)[1] for image in images(0)[1:]]), []
    for a, shift in map(measure, images(1, 8)):
        percentile = 0.6 + 0.35 * (known > shift).double().mean().item()
        r = a.sum() / a.topk(40 - round(40 * percentile)).values.sum()
        logits = net.fc(a * r.exp()) if variant == "adascale-a" else net.fc(a) * r**2
        expected.append(-logits.logsumexp(0))
    detector = AdaSCALE(net.features, net.fc, variant, (0.6, 0.95), k1=0.2, k2=0.1, o=0.3)
    with torch.inference_mode():
        scores = detector.fit([(images(0).double(), torch.arange(30) - 1)])(images(1, 8).double())
    torch.testing.assert_close(scores, torch.stack(expected))
    assert net.fc.weight.grad is None
