"""The training loop that every method uses."""

import contextlib
import math
from collections.abc import Callable
from typing import Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ucl_fast.data.images.augment import CropFlip
from ucl_fast.data.progress import Progress
from ucl_fast.data.rows import Rows
from ucl_fast.models.network import Network, load_weights
from ucl_fast.store.tensors import select_prefix
from ucl_fast.training.context import global_generators
from ucl_fast.training.cuda_graph import GraphedStep
from ucl_fast.training.methods import Method, Step, Views
from ucl_fast.training.ranks import ALONE, Ranks
from ucl_fast.training.schedule import Training

Augment: TypeAlias = Callable[[Tensor, torch.Generator], Tensor]


class CheckpointSink(Protocol):
    """Holds a task's training state between epochs, so that a later process can go on."""

    def recall(self) -> dict[str, Tensor]:
        """Returns the training state that `offer` last saved for this task, or an empty dict."""

    def offer(self, state: Callable[[], dict[str, Tensor]]) -> None:
        """Is called after each epoch. It calls `state` and saves the result if a save is due."""


class Objective(nn.Module):
    """Maps a batch and its targets to the loss. The first task has no teacher."""

    def __init__(
        self, student: Network, teacher: Network | None, method: Method, mixed_precision: bool
    ) -> None:
        super().__init__()
        self.student, self.method, self.mixed_precision = student.train(), method, mixed_precision
        vars(self)["teacher"] = teacher  # not a submodule: it is neither saved nor synchronised

    def forward(self, student_view: Tensor, targets: Tensor, teacher_view: Tensor) -> Tensor:
        """Returns the loss of the three fields of a `Views`."""
        teacher, head = vars(self)["teacher"], self.student.head
        if teacher is None:
            return self.method.first_loss(self._encode(self.student, student_view), head, targets)
        with torch.no_grad():
            teacher_features = self._encode(teacher, teacher_view)
        features = self._encode(self.student, student_view)
        return self.method.loss(Step(features, head, teacher_features, teacher.head, targets))

    def _encode(self, network: Network, x: Tensor) -> Tensor:
        """Returns the network's features. Only the backbone may run in bfloat16."""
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
            self.parameters,
            training.lr if rate is None else rate,
            training.momentum,
            training.weight_decay,
            self.task,
        )
        self._rate_factors = [
            float(group["lr"]) / training.lr for group in self.optimiser.param_groups
        ]
        self._graphed: GraphedStep | None = None

    def fit(
        self,
        images: Rows,
        targets: Tensor,
        progress: Progress | None,
        checkpoints: CheckpointSink | None = None,
    ) -> list[float]:
        """Trains on tensors that are on the student's device. Returns each epoch's mean loss."""
        self._graphed = GraphedStep(self.generator) if self.training.cuda_graph else None
        try:
            return self._run_epochs(images, targets, progress, checkpoints)
        finally:
            self._graphed = None  # which frees the graph
            self.optimiser.zero_grad()

    def _run_epochs(
        self,
        images: Rows,
        targets: Tensor,
        progress: Progress | None,
        checkpoints: CheckpointSink | None,
    ) -> list[float]:
        per_epoch = math.ceil(len(images) / self.training.batch_size)
        steps = self.epochs * per_epoch
        saved = checkpoints.recall() if checkpoints else {}
        losses = self._restore(saved) if saved else []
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
            if checkpoints:
                checkpoints.offer(lambda: self._state(losses))
        for buffer in self.student.buffers():  # each rank saw its own part of the last batch
            buffer.copy_(self.ranks.agree(buffer))
        return losses

    def step(self, batch: Rows, targets: Tensor) -> Tensor:
        """Makes one update and returns its loss, without waiting for the device."""

        def draw_and_update(values: Tensor, targets: Tensor) -> Tensor:
            return self._update(*self._views(Rows(values, batch.are_features), targets))

        if self._graphed is None:
            return draw_and_update(batch.values, targets)
        if self.augment is None or type(self.augment) is CropFlip:
            return self._graphed(draw_and_update, batch.values, targets)
        # A user's augmentation may draw on the host, and a replay would repeat the first draw.
        return self._graphed(self._update, *self._views(batch, targets))

    def _views(self, batch: Rows, targets: Tensor) -> Views:
        """Returns the method's views of this rank's part of the batch."""
        mine = slice(self.ranks.rank, None, self.ranks.size)

        def draw() -> Tensor:
            x = batch.as_inputs()
            return (x if self.augment is None else self.augment(x, self.generator))[mine]

        return self.method.draw_views(draw, targets[mine], self.generator)

    def _update(self, *views: Tensor) -> Tensor:
        self.optimiser.zero_grad()
        loss: Tensor = self.objective(*views)
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def _set_rate(self, rate: float) -> None:
        for group, share in zip(self.optimiser.param_groups, self._rate_factors, strict=True):
            is_tensor = isinstance(group["lr"], Tensor)
            group["lr"] = group["lr"].fill_(share * rate) if is_tensor else share * rate

    def _batches(self, n_rows: int, count: int) -> Tensor:
        """Returns one epoch's row indices, (count, batch size).

        The last batch is filled up from the first, so that all have one size.
        """
        order = torch.randperm(n_rows, generator=self.generator, device=self.generator.device)
        size = min(self.training.batch_size, n_rows + -n_rows % self.ranks.size)
        return order.repeat(1 + count * size // n_rows)[: count * size].view(count, size)

    def _generators(self) -> list[torch.Generator]:
        """Returns our generator, and the global ones that a user's code may draw from."""
        return [self.generator, *global_generators(self.parameters[0].device)]

    def _state(self, losses: list[float]) -> dict[str, Tensor]:
        """Returns all that a later process needs to go on after this epoch."""
        optimiser_state = {
            # The checkpoint format stores SGD's momenta under a shorter name.
            f"momentum.{index}" if key == "momentum_buffer" else f"optimiser.{index}.{key}": values
            for index, entries in self.optimiser.state_dict()["state"].items()
            for key, values in entries.items()
            if values is not None
        }
        return {
            "losses": torch.tensor(losses, dtype=torch.float64),
            **self.student.state_dict(prefix="student."),
            **{name: torch.as_tensor(values) for name, values in optimiser_state.items()},
            **{f"generator.{i}": source.get_state() for i, source in enumerate(self._generators())},
        }

    def _restore(self, state: dict[str, Tensor]) -> list[float]:
        """Loads what `_state` returned, and returns the losses of the finished epochs."""
        load_weights(self.student, select_prefix(state, "student"))
        parameters = [values for group in self.optimiser.param_groups for values in group["params"]]
        momenta = {
            f"{i}.momentum_buffer": held for i, held in select_prefix(state, "momentum").items()
        }
        optimiser_state: dict[int, dict[str, Tensor]] = {}
        for name, values in (momenta | select_prefix(state, "optimiser")).items():
            index, _, key = name.partition(".")
            if values.shape == (parameter := parameters[int(index)]).shape and key != "step":
                values = torch.empty_like(parameter).copy_(values)  # a fused step needs one layout
            optimiser_state.setdefault(int(index), {})[key] = values
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": optimiser_state})
        for place, source in enumerate(self._generators()):
            source.set_state(state[f"generator.{place}"])
        return state["losses"].tolist()
