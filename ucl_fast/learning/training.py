"""The training loop that every method uses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import lr_scheduler

from ucl_fast.data.images import to_float
from ucl_fast.learning.cuda_graph import Replayed
from ucl_fast.learning.methods import Method, Step
from ucl_fast.learning.network import Network
from ucl_fast.ops.inputs import check_count, check_real

Augment: TypeAlias = Callable[[Tensor, torch.Generator], Tensor]
Progress: TypeAlias = Callable[[int, int], None]  # steps done, and steps in all
SCHEDULES = ("one_cycle", "step")


@dataclass(frozen=True)
class Training:
    """SGD and its schedule; `Learner` describes the fields."""

    epochs: int
    first_epochs: int
    batch_size: int
    lr: float
    momentum: float
    weight_decay: float
    schedule: str
    mixed_precision: bool = False
    cuda_graph: bool = False

    def __post_init__(self) -> None:
        for name in ("epochs", "first_epochs", "batch_size"):
            object.__setattr__(self, name, check_count(getattr(self, name), name))
        for name in ("lr", "momentum", "weight_decay"):
            object.__setattr__(self, name, check_real(getattr(self, name), name, zero=name != "lr"))
        if self.momentum >= 1:
            raise ValueError(f"momentum is {self.momentum}; expected less than 1")
        if self.schedule not in SCHEDULES:
            raise ValueError(f"schedule is {self.schedule!r}; expected {' or '.join(SCHEDULES)}")

    def scheduler(self, optimiser: torch.optim.Optimizer, steps: int) -> lr_scheduler.LRScheduler:
        if self.schedule == "step":
            return lr_scheduler.LambdaLR(optimiser, lambda step: 0.1 ** (4 * step // steps))
        return lr_scheduler.OneCycleLR(
            optimiser, self.lr, total_steps=steps, pct_start=0.15, cycle_momentum=False
        )


class Trainer:
    """Trains the student on one task. The first task has no teacher."""

    def __init__(
        self,
        student: Network,
        teacher: Network | None,
        method: Method,
        training: Training,
        augment: Augment | None,
        generator: torch.Generator,
    ) -> None:
        self.student, self.teacher, self.method = student.train(), teacher, method
        self.training, self.augment, self.generator = training, augment, generator
        self.optimiser = torch.optim.SGD(
            [parameter for parameter in student.parameters() if parameter.requires_grad],
            lr=training.lr,
            momentum=training.momentum,
            weight_decay=training.weight_decay,
            fused=True,
        )
        self._gradients = Replayed(self._backward) if training.cuda_graph else self._backward

    def fit(self, images: Tensor, targets: Tensor, progress: Progress | None) -> list[float]:
        """Trains on tensors that are on the student's device. Returns each epoch's mean loss."""
        epochs = self.training.first_epochs if self.teacher is None else self.training.epochs
        per_epoch = math.ceil(len(images) / self.training.batch_size)
        scheduler = self.training.scheduler(self.optimiser, epochs * per_epoch)
        losses = []
        for epoch in range(epochs):
            total = torch.zeros((), device=images.device)
            for done, rows in enumerate(self._batches(len(images), per_epoch), start=1):
                total += self.step(images[rows], targets[rows])
                scheduler.step()
                if progress:
                    progress(epoch * per_epoch + done, epochs * per_epoch)
            losses.append(float(total) / per_epoch)
            if not math.isfinite(losses[-1]):
                task = len(self.student.head.task_sizes)
                raise FloatingPointError(
                    f"the loss is {losses[-1]} in task {task}, epoch {epoch + 1}; try a lower lr"
                )
        self.optimiser.zero_grad()
        return losses

    def step(self, images: Tensor, targets: Tensor) -> Tensor:
        """One update from a batch of stored images. Nothing is read back from the device."""
        x = to_float(images)
        if self.augment is not None:
            x = self.augment(x, self.generator)
        loss = self._gradients(x, targets)
        self.optimiser.step()
        return loss

    def _backward(self, x: Tensor, targets: Tensor) -> Tensor:
        self.optimiser.zero_grad()
        loss = self._loss(x, targets)
        loss.backward()
        return loss.detach()

    def _loss(self, x: Tensor, targets: Tensor) -> Tensor:
        if self.teacher is None:
            return F.cross_entropy(self.student.head(self._encode(self.student, x)), targets)
        with torch.no_grad():
            teacher_features = self._encode(self.teacher, x)
        features = self._encode(self.student, x)
        return self.method.loss(
            Step(features, self.student.head, teacher_features, self.teacher.head, targets)
        )

    def _encode(self, network: Network, x: Tensor) -> Tensor:
        """Only the backbone runs in bfloat16; heads and losses stay in float32."""
        if not self.training.mixed_precision:
            features: Tensor = network.encoder(x)
            return features
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            features = network.encoder(x)
        return features.float()

    def _batches(self, n_rows: int, count: int) -> Tensor:
        """Rows for one epoch. The last batch is filled up from the first, so all have one size."""
        order = torch.randperm(n_rows, generator=self.generator, device=self.generator.device)
        size = min(self.training.batch_size, n_rows)
        return torch.cat([order, order[: count * size - n_rows]]).view(count, size)
