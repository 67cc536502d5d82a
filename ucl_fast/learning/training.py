"""The training loop that every method uses."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from ucl_fast.data.augment import CropFlip
from ucl_fast.data.images import to_float
from ucl_fast.learning.context import global_generators
from ucl_fast.learning.cuda_graph import Replayed
from ucl_fast.learning.files import section
from ucl_fast.learning.methods import Method, Step
from ucl_fast.learning.network import Network, load_weights
from ucl_fast.learning.ranks import ALONE, Ranks
from ucl_fast.learning.state import Progress
from ucl_fast.ops.inputs import check_count, check_real

Augment: TypeAlias = Callable[[Tensor, torch.Generator], Tensor]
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

    def check_place(self, device: torch.device, ranks: Ranks) -> None:
        if self.cuda_graph and device.type != "cuda":
            raise ValueError(f"cuda_graph is on, and device is {device}; expected CUDA")
        if self.cuda_graph and ranks.group is not None:
            raise ValueError("cuda_graph is on, and there is a process group; expected only one")
        if self.batch_size % ranks.size:
            raise ValueError(
                f"batch_size is {self.batch_size}; expected a multiple of the {ranks.size} ranks"
            )

    def rate(self, step: int, steps: int) -> float:
        if self.schedule == "step":
            return self.lr * 0.1 ** (4 * step // steps)
        peak, first = 0.15 * steps - 1, self.lr / 25  # torch's OneCycleLR
        if step < peak:
            low, phase = first, 1 - step / peak
        else:
            low, phase = first / 1e4, (step - peak) / (steps - 1 - peak)
        return low + (self.lr - low) * (1 + math.cos(math.pi * phase)) / 2


class Keeper(Protocol):
    """Holds a task's training state between epochs, so that a later process can go on."""

    def recall(self) -> dict[str, Tensor]:
        """What `offer` last kept of this task, or nothing."""

    def offer(self, state: Callable[[], dict[str, Tensor]]) -> None: ...


class Objective(nn.Module):
    """Maps a batch and its targets to the loss. The first task has no teacher."""

    def __init__(
        self, student: Network, teacher: Network | None, method: Method, mixed_precision: bool
    ) -> None:
        super().__init__()
        self.student, self.method, self.mixed_precision = student.train(), method, mixed_precision
        vars(self)["teacher"] = teacher  # not a submodule: it is neither saved nor synchronised

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        teacher, head = vars(self)["teacher"], self.student.head
        seen, targets = self.method.views(x, targets)
        if teacher is None:
            return F.cross_entropy(head(self._encode(self.student, seen)), targets)
        with torch.no_grad():
            teacher_features = self._encode(teacher, x)
        features = self._encode(self.student, seen)
        return self.method.loss(Step(features, head, teacher_features, teacher.head, targets))

    def _encode(self, network: Network, x: Tensor) -> Tensor:
        """Only the backbone runs in bfloat16; heads and losses stay in float32."""
        mixed = self.mixed_precision and torch.autocast(x.device.type, torch.bfloat16, True, False)
        with mixed or contextlib.nullcontext():
            features: Tensor = network.encoder(x)
        return features.float()


class Trainer:
    """Trains the student on one task. Each rank takes an equal part of every batch."""

    def __init__(
        self,
        student: Network,
        teacher: Network | None,
        method: Method,
        training: Training,
        augment: Augment | None,
        generator: torch.Generator,
        ranks: Ranks = ALONE,
    ) -> None:
        self.student, self.training, self.ranks = student, training, ranks
        self.augment, self.generator = augment, generator
        self.epochs = training.first_epochs if teacher is None else training.epochs
        self.share = 1.0 if teacher is None else method.later_lr
        self.task = 1 if teacher is None else len(teacher.head.task_sizes) + 1
        self.objective: nn.Module = Objective(student, teacher, method, training.mixed_precision)
        if ranks.group is not None:
            # Looking for unused parameters also keeps the buckets, and so the order of the sums,
            # the same in a resumed run.
            self.objective = DistributedDataParallel(
                self.objective, process_group=ranks.group, find_unused_parameters=True
            )
        self.parameters = [values for values in student.parameters() if values.requires_grad]
        # A graph would keep a number as it was at capture, and reads a tensor at each replay.
        rate = torch.tensor(training.lr, device=generator.device) if training.cuda_graph else None
        self.optimiser = torch.optim.SGD(
            self.parameters,
            lr=training.lr if rate is None else rate,
            momentum=training.momentum,
            weight_decay=training.weight_decay,
            fused=generator.device.type in ("cpu", "cuda"),
        )
        self._replayed: Replayed | None = None

    def fit(
        self,
        images: Tensor,
        targets: Tensor,
        progress: Progress | None,
        keeper: Keeper | None = None,
    ) -> list[float]:
        """Trains on tensors that are on the student's device. Returns each epoch's mean loss."""
        self._replayed = Replayed(self.generator) if self.training.cuda_graph else None
        try:
            return self._epochs(images, targets, progress, keeper)
        finally:
            self._replayed = None  # which frees the graph
            self.optimiser.zero_grad()

    def _epochs(
        self, images: Tensor, targets: Tensor, progress: Progress | None, keeper: Keeper | None
    ) -> list[float]:
        per_epoch = math.ceil(len(images) / self.training.batch_size)
        steps = self.epochs * per_epoch
        losses = self._restore(kept) if keeper and (kept := keeper.recall()) else []
        for epoch in range(len(losses), self.epochs):
            total = torch.zeros((), device=images.device)
            for step, rows in enumerate(self._batches(len(images), per_epoch), epoch * per_epoch):
                self._set_rate(self.share * self.training.rate(step, steps))
                total += self.step(images[rows], targets[rows])
                if progress:
                    progress(step + 1, steps)
            losses.append(float(self.ranks.mean(total)) / per_epoch)
            if not math.isfinite(losses[-1]):
                raise FloatingPointError(
                    f"the loss is {losses[-1]} in task {self.task}, epoch {epoch + 1}; try a "
                    "lower lr"
                )
            if keeper:
                keeper.offer(lambda: self._state(losses))
        for buffer in self.student.buffers():  # each rank saw its own part of the last batch
            buffer.copy_(self.ranks.agree(buffer))
        return losses

    def step(self, images: Tensor, targets: Tensor) -> Tensor:
        """One update from a batch of stored images. Nothing is read back from the device."""
        if self._replayed is None:
            return self._whole_step(images, targets)
        if self.augment is None or type(self.augment) is CropFlip:
            return self._replayed(self._whole_step, images, targets)
        # A user's own may draw on the host, and a replay would repeat the first draw.
        return self._replayed(self._update, self._augmented(images), targets)

    def _whole_step(self, images: Tensor, targets: Tensor) -> Tensor:
        return self._update(self._augmented(images), targets)

    def _augmented(self, images: Tensor) -> Tensor:
        x = images if images.ndim == 2 else to_float(images)
        return x if self.augment is None else self.augment(x, self.generator)

    def _update(self, x: Tensor, targets: Tensor) -> Tensor:
        own = slice(self.ranks.rank, None, self.ranks.size)
        self.optimiser.zero_grad()
        loss: Tensor = self.objective(x[own], targets[own])
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def _set_rate(self, rate: float) -> None:
        group = self.optimiser.param_groups[0]
        group["lr"] = group["lr"].fill_(rate) if self.training.cuda_graph else rate

    def _batches(self, n_rows: int, count: int) -> Tensor:
        """Rows for one epoch. The last batch is filled up from the first, so all have one size."""
        order = torch.randperm(n_rows, generator=self.generator, device=self.generator.device)
        size = min(self.training.batch_size, n_rows + -n_rows % self.ranks.size)
        return order.repeat(1 + count * size // n_rows)[: count * size].view(count, size)

    def _generators(self) -> list[torch.Generator]:
        """Ours, and the global ones that a user's backbone or augmentation may draw from."""
        return [self.generator, *global_generators(self.parameters[0].device)]

    def _state(self, losses: list[float]) -> dict[str, Tensor]:
        momenta = (
            self.optimiser.state[values].get("momentum_buffer") for values in self.parameters
        )
        return {
            "losses": torch.tensor(losses, dtype=torch.float64),
            **self.student.state_dict(prefix="student."),
            **{f"momentum.{i}": values for i, values in enumerate(momenta) if values is not None},
            **{f"generator.{i}": source.get_state() for i, source in enumerate(self._generators())},
        }

    def _restore(self, state: dict[str, Tensor]) -> list[float]:
        load_weights(self.student, section(state, "student"))
        for index, values in section(state, "momentum").items():
            parameter = self.parameters[int(index)]
            momentum = torch.empty_like(parameter).copy_(values)  # fused SGD needs one layout
            self.optimiser.state[parameter]["momentum_buffer"] = momentum
        for place, source in enumerate(self._generators()):
            source.set_state(state[f"generator.{place}"])
        return state["losses"].tolist()
