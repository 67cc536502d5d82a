"""ResNet-32 has the paper's shape, and its batch norms can be folded away."""

import torch

import ucl_fast as uf
from ucl_fast.models.resnet import fold_batch_norms


def test_resnet32_has_the_papers_shape():
    network = uf.resnet32()
    assert sum(p.numel() for p in network.parameters()) == 463_504
    assert sum(isinstance(m, torch.nn.Conv2d) for m in network.modules()) == 31
    x = torch.linspace(-1, 1, 2 * 3 * 9 * 7).view(2, 3, 9, 7)
    assert network(x).shape == (2, 64) and network(x).min() >= 0
    assert (uf.resnet32(final_relu=False)(x) != network(x)).any()


def test_folded_batch_norms_give_the_same_features():
    network, x = uf.resnet32(), torch.linspace(-1, 3, 4 * 3 * 64).view(4, 3, 8, 8)
    network(x)
    expected = network.eval()(x)
    fold_batch_norms(network)
    assert not any(isinstance(m, torch.nn.BatchNorm2d) for m in network.modules())
    torch.testing.assert_close(network(x), expected, rtol=1e-3, atol=1e-3)
