"""The learner's parts, as a user's own script would use them."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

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


def test_distillation_slices_before_the_softmax():
    teacher = torch.tensor([[2.0, 0]], requires_grad=True)
    student = torch.tensor([[0.0, 0, 7]], requires_grad=True)
    loss = uf.distill_loss(student, teacher)
    loss.backward()
    assert loss.item() == pytest.approx(0.110944, abs=1e-6)
    assert student.grad[0, 2] == 0 and teacher.grad is None
    target = torch.tensor([2])
    expected = 2 / 3 * loss + 1 / 3 * F.cross_entropy(student, target)
    torch.testing.assert_close(uf.distill_loss(student, teacher, target), expected)
    with pytest.raises(ValueError, match="teacher_logits"):
        uf.distill_loss(teacher, student)


def test_lucirs_weight():
    cosines, target = torch.zeros(1, 60), torch.tensor([55])
    same, across = torch.tensor([[1.0, 0]]), torch.tensor([[0, 1.0]])
    losses = [uf.lucir_loss(cosines, same, f, target, n_old=50, scale=1) for f in (same, across)]
    assert losses[0].item() == pytest.approx(np.log(60))  # a new image has no ranking term
    assert (losses[1] - losses[0]).item() == pytest.approx(11.180340)


def test_lucirs_ranking_takes_the_two_nearest_new_classes_before_the_scale():
    cosines = torch.tensor([[0.6, 0.9, 0.4, 0.0, 0.2], [0.0, 0.0, 0.9, 0.9, 0.9]])
    targets, features = torch.tensor([0, 3]), torch.ones(2, 2)
    loss = uf.lucir_loss(cosines, features, features, targets, n_old=2, scale=7)
    assert (loss - F.cross_entropy(7 * cosines, targets)).item() == pytest.approx(0.2, abs=1e-5)


def test_memory_keeps_the_earliest_picks_of_old_classes():
    features = np.random.default_rng(0).normal(size=(40, 5))
    images, labels = np.arange(40), np.repeat([30, 7, 12, 5], [15, 15, 9, 1])
    memory = uf.ExemplarMemory(12)
    memory.add(images[:30], labels[:30], features[:30])
    assert memory.images[memory.labels == 30].tolist() == uf.herd(features[:15], 6).tolist()
    memory.add(images[30:], labels[30:], features[30:])
    assert memory.images[memory.labels == 30].tolist() == uf.herd(features[:15], 3).tolist()
    assert len(memory) == 10 and labels[memory.images].tolist() == memory.labels.tolist()
    with pytest.raises(ValueError, match=r"\[5\], which are held"):
        memory.add(images[39:], labels[39:], features[39:])
    with pytest.raises(ValueError, match="at least one for each of the 44 classes"):
        memory.add(images, images + 100, features)
    assert len(memory) == 10


def test_crop_flip_gives_every_shift_and_mirror_and_nothing_else():
    image = torch.arange(1.0, 25).view(2, 3, 4)
    padded = F.pad(image, (1, 1, 1, 1))
    crops = [padded[:, top : top + 3, left : left + 4] for top in range(3) for left in range(3)]

    def distinct(images):
        return {tuple(one.flatten().tolist()) for one in images}

    batch, generator = image.expand(500, -1, -1, -1), torch.Generator().manual_seed(0)
    assert distinct(uf.CropFlip(1, flip=False)(batch, generator)) == distinct(crops)
    assert distinct(uf.CropFlip(1)(batch, generator)) == distinct(
        crops + [c.flip(2) for c in crops]
    )
