"""Incremental steps of `distill`: student, teacher, augmentation, loss and optimiser."""

import copy
import os
import time
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import ucl_fast as uf
from ucl_fast.data.rows import Rows
from ucl_fast.training.allocator import warm_heap
from ucl_fast.training.schedule import Training
from ucl_fast.training.trainer import Trainer

RATE = 1e-5  # so small that both loops' losses stay comparable


@pytest.fixture
def heap():
    """The warm heap is a part of our loop, and a plain one does not have it."""


class PerImage(Dataset):
    def __init__(self, images, labels, encoder):
        self.images, self.labels = images, labels
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(
                    encoder.mean.flatten().tolist(), encoder.std.flatten().tolist()
                ),
            ]
        )

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def plain_loop(old, new, images, labels, device):
    teacher, student = (
        copy.deepcopy(nn.Sequential(network.encoder.backbone, network.head)).to(
            memory_format=torch.contiguous_format
        )
        for network in (old, new)
    )
    teacher.eval(), student.train()
    optimiser = torch.optim.SGD(student.parameters(), RATE, momentum=0.9, weight_decay=5e-4)
    workers = {"num_workers": 4, "persistent_workers": True} if device == "cuda" else {}
    loader = DataLoader(PerImage(images, labels, old.encoder), 128, shuffle=True, **workers)

    @mock.patch.dict(os.environ, UCL_FAST_BACKEND="torch")  # torch's own layers, not our kernels
    def epoch():
        total = 0
        for x, targets in loader:
            x, targets = x.to(device), targets.to(device)
            with torch.no_grad():
                soft = (teacher(x) / 2).softmax(1)
            logits = student(x)
            kept = F.kl_div((logits[:, :10] / 2).log_softmax(1), soft, reduction="batchmean")
            loss = (kept + F.cross_entropy(logits, targets)) / 2
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        return total / len(loader)

    return epoch


def test_incremental_steps(compare, device):
    steps, generator = (220 if device == "cuda" else 15), torch.Generator().manual_seed(0)
    images = torch.randint(256, (128 * steps, 32, 32, 3), generator=generator, dtype=torch.uint8)
    labels = torch.arange(len(images)) % 20
    learner = uf.Learner(epochs=1, batch_size=4, lr=RATE, device=device)
    learner.learn(images[:160], labels[:160] % 10)
    student = copy.deepcopy(learner.model)
    student.head.grow(torch.ones(1, 64, device=device), torch.tensor([9]), generator)
    plain = plain_loop(learner.model, student, images.numpy(), labels, device)

    on_gpu = device == "cuda"
    training = Training(1, 1, 128, RATE, 0.9, 5e-4, "step", on_gpu, on_gpu)
    trainer = Trainer(
        student,
        learner.model.as_teacher(on_gpu),
        uf.Distill(),
        training,
        uf.CropFlip(),
        torch.Generator(device),
    )
    stored = Rows(images.permute(0, 3, 1, 2).to(device), False), labels.to(device)

    def ours():
        with warm_heap():
            return trainer.fit(*stored, None)[0]

    def agree(mine, theirs):
        assert mine == pytest.approx(theirs, rel=0.05)

    compare(
        f"Training, {device}", f"{steps} steps of 128 images", ours, {"a plain loop": plain}, agree
    )


@pytest.mark.large
def test_refine_beside_lucir(benchmark, note, device):
    """The median step of the first task and of a later one, in six turns."""
    images = torch.randint(256, (2, 256, 32, 32, 3), dtype=torch.uint8)

    def steps(method):
        learner, stamps = (
            uf.Learner(method=method, epochs=4, memory=0, holdout=0, device=device),
            [],
        )
        for task, x in enumerate(images):
            labels = torch.arange(256) % 2 + 2 * task
            learner.learn(x, labels, progress=lambda *_: stamps.append(time.perf_counter()))
        return np.diff(np.reshape(stamps, (2, -1)))

    turns = benchmark.pedantic(lambda: [*map(steps, ["refine", "lucir"] * 6)])
    ours, theirs = (np.median(np.hstack(turns[start::2]), axis=1) for start in (0, 1))
    first, later = ours / theirs
    note(f"A step of refine over one of lucir, {device}: {first:.2f} at first, {later:.2f} later.")
