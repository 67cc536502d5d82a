"""The training loop that every method uses."""

import contextlib
import math
from collections.abc import Callable
from typing import Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ucl_fast.data.images.augment import CropFlip
from ucl_fast.data.rows import Progress, Rows
from ucl_fast.models.network import Network, load_weights
from ucl_fast.store.files import section
from ucl_fast.training.context import global_generators
from ucl_fast.training.cuda_graph import Replayed
from ucl_fast.training.methods import Method, Step, Views
from ucl_fast.training.ranks import ALONE, Ranks
from ucl_fast.training.schedule import Training

Augment: TypeAlias = Callable[[Tensor, torch.Generator], Tensor]


class CheckpointSink(Protocol):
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

    def forward(self, seen: Tensor, targets: Tensor, x: Tensor) -> Tensor:
        """Takes the fields of `Views`."""
        teacher, head = vars(self)["teacher"], self.student.head
        if teacher is None:
            return self.method.first_loss(self._encode(self.student, seen), head, targets)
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
        self.method = method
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
        self.optimiser = method.make_optimiser(
            self.parameters, training.lr if rate is None else rate, training.momentum,
            training.weight_decay, self.task,
        )  # fmt: skip
        self._shares = [float(group["lr"]) / training.lr for group in self.optimiser.param_groups]
        self._replayed: Replayed | None = None

    def fit(
        self,
        images: Rows,
        targets: Tensor,
        progress: Progress | None,
        keeper: CheckpointSink | None = None,
    ) -> list[float]:
        """Trains on tensors that are on the student's device. Returns each epoch's mean loss."""
        self._replayed = Replayed(self.generator) if self.training.cuda_graph else None
        try:
            return self._epochs(images, targets, progress, keeper)
        finally:
            self._replayed = None  # which frees the graph
            self.optimiser.zero_grad()

    def _epochs(
        self,
        images: Rows,
        targets: Tensor,
        progress: Progress | None,
        keeper: CheckpointSink | None,
    ) -> list[float]:
        per_epoch = math.ceil(len(images) / self.training.batch_size)
        steps = self.epochs * per_epoch
        losses = self._restore(kept) if keeper and (kept := keeper.recall()) else []
        for epoch in range(len(losses), self.epochs):
            total = torch.zeros((), device=targets.device)
            for step, rows in enumerate(self._batches(len(images), per_epoch), epoch * per_epoch):
                self._set_rate(self.training.rate(step, steps))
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

    def step(self, batch: Rows, targets: Tensor) -> Tensor:
        """One update. Nothing is read back from the device."""

        def whole(values: Tensor, targets: Tensor) -> Tensor:
            return self._update(*self._views(Rows(values, batch.are_features), targets))

        if self._replayed is None:
            return whole(batch.values, targets)
        if self.augment is None or type(self.augment) is CropFlip:
            return self._replayed(whole, batch.values, targets)
        # A user's own may draw on the host, and a replay would repeat the first draw.
        return self._replayed(self._update, *self._views(batch, targets))

    def _views(self, batch: Rows, targets: Tensor) -> Views:
        own = slice(self.ranks.rank, None, self.ranks.size)

        def draw() -> Tensor:
            x = batch.as_inputs()
            return (x if self.augment is None else self.augment(x, self.generator))[own]

        return self.method.draw_views(draw, targets[own], self.generator)

    def _update(self, *views: Tensor) -> Tensor:
        self.optimiser.zero_grad()
        loss: Tensor = self.objective(*views)
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def _set_rate(self, rate: float) -> None:
        for group, share in zip(self.optimiser.param_groups, self._shares, strict=True):
            is_tensor = isinstance(group["lr"], Tensor)
            group["lr"] = group["lr"].fill_(share * rate) if is_tensor else share * rate

    def _batches(self, n_rows: int, count: int) -> Tensor:
        """Rows for one epoch. The last batch is filled up from the first, so all have one size."""
        order = torch.randperm(n_rows, generator=self.generator, device=self.generator.device)
        size = min(self.training.batch_size, n_rows + -n_rows % self.ranks.size)
        return order.repeat(1 + count * size // n_rows)[: count * size].view(count, size)

    def _generators(self) -> list[torch.Generator]:
        """Ours, and the global ones that a user's backbone or augmentation may draw from."""
        return [self.generator, *global_generators(self.parameters[0].device)]

    def _state(self, losses: list[float]) -> dict[str, Tensor]:
        kept = {
            # SGD's momenta keep the names that they have had in checkpoints from the first.
            f"momentum.{index}" if key == "momentum_buffer" else f"optimiser.{index}.{key}": values
            for index, own in self.optimiser.state_dict()["state"].items()
            for key, values in own.items()
            if values is not None
        }
        return {
            "losses": torch.tensor(losses, dtype=torch.float64),
            **self.student.state_dict(prefix="student."),
            **{name: torch.as_tensor(values) for name, values in kept.items()},
            **{f"generator.{i}": source.get_state() for i, source in enumerate(self._generators())},
        }

    def _restore(self, state: dict[str, Tensor]) -> list[float]:
        load_weights(self.student, section(state, "student"))
        parameters = [values for group in self.optimiser.param_groups for values in group["params"]]
        momenta = {f"{i}.momentum_buffer": held for i, held in section(state, "momentum").items()}
        kept: dict[int, dict[str, Tensor]] = {}
        for name, values in (momenta | section(state, "optimiser")).items():
            index, _, key = name.partition(".")
            if values.shape == (parameter := parameters[int(index)]).shape and key != "step":
                values = torch.empty_like(parameter).copy_(values)  # a fused step needs one layout
            kept.setdefault(int(index), {})[key] = values
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": kept})
        for place, source in enumerate(self._generators()):
            source.set_state(state[f"generator.{place}"])
        return state["losses"].tolist()
