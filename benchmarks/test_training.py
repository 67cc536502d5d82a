"""Times the training steps of `distill`, with teacher, augmentation, loss and optimiser."""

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

RATE = 1e-5  # The rate is so small that both loops' losses stay comparable.


@pytest.fixture
def heap():
    """Overrides the warm heap, which is a part of our loop and which a plain loop lacks."""


class PerImageDataset(Dataset):
    """Augments one image at a time through PIL, as a usual training script does."""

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
    """Returns a function that trains one epoch in plain PyTorch, and gives its mean loss."""
    teacher, student = (
        copy.deepcopy(nn.Sequential(network.encoder.backbone, network.head)).to(
            memory_format=torch.contiguous_format
        )
        for network in (old, new)
    )
    teacher.eval(), student.train()
    optimiser = torch.optim.SGD(student.parameters(), RATE, momentum=0.9, weight_decay=5e-4)
    workers = {"num_workers": 4, "persistent_workers": True} if device == "cuda" else {}
    loader = DataLoader(PerImageDataset(images, labels, old.encoder), 128, shuffle=True, **workers)

    # The plain loop runs on torch's own layers, and not on our kernels.
    @mock.patch.dict(os.environ, UCL_FAST_BACKEND="torch")
    def epoch():
        total = 0
        for x, targets in loader:
            x, targets = x.to(device), targets.to(device)
            with torch.no_grad():
                soft = (teacher(x) / 2).softmax(1)
            logits = student(x)
            distillation = F.kl_div(
                (logits[:, :10] / 2).log_softmax(1), soft, reduction="batchmean"
            )
            loss = (distillation + F.cross_entropy(logits, targets)) / 2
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
    training = Training(
        epochs=1,
        first_epochs=1,
        batch_size=128,
        lr=RATE,
        momentum=0.9,
        weight_decay=5e-4,
        schedule="step",
        mixed_precision=on_gpu,
        cuda_graph=on_gpu,
    )
    trainer = Trainer(
        student,
        learner.model.as_teacher(on_gpu),
        uf.Distill(),
        training,
        uf.CropFlip(),
        torch.Generator(device),
    )
    rows = uf.TaskRows(
        stored=Rows(images.permute(0, 3, 1, 2).to(device), False),
        targets=labels.to(device),
        ids=torch.arange(len(labels), device=device),
        is_exemplar=labels.to(device) < 10,
        n_old=10,
    )

    def ours():
        with warm_heap():
            return trainer.fit(rows)[0]

    def agree(mine, theirs):
        assert mine == pytest.approx(theirs, rel=0.05)

    compare("Training", f"{steps} steps of 128 images", ours, {"a plain loop": plain}, agree)


@pytest.mark.large
def test_refine_beside_lucir(benchmark, record, device):
    """Compares the median step of the first task and of a later one, over six turns."""
    images = torch.randint(256, (2, 256, 32, 32, 3), dtype=torch.uint8)

    def step_seconds(method):
        learner = uf.Learner(method=method, epochs=4, memory=0, holdout=0, device=device)
        stamps = []
        for task, x in enumerate(images):
            labels = torch.arange(256) % 2 + 2 * task
            learner.learn(x, labels, progress=lambda *_: stamps.append(time.perf_counter()))
        return np.diff(np.reshape(stamps, (2, -1)))

    turns = benchmark.pedantic(lambda: [*map(step_seconds, ["refine", "lucir"] * 6)])
    refine, lucir = (np.median(np.hstack(turns[start::2]), axis=1) for start in (0, 1))
    for task, ratio in zip(["The first task", "A later task"], refine / lucir, strict=True):
        record(
            "A step of refine beside one of lucir", task, values={"refine / lucir": round(ratio, 2)}
        )
