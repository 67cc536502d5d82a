"""The training loop that every method uses."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ucl_fast.data.images.augment import CropFlip
from ucl_fast.data.progress import Progress
from ucl_fast.models.network import Network, load_weights
from ucl_fast.store.tensors import select_prefix
from ucl_fast.training.context import global_generators
from ucl_fast.training.cuda_graph import GraphedStep
from ucl_fast.training.epochs import Epoch, OnEpoch
from ucl_fast.training.methods import Method, Step, Views
from ucl_fast.training.ranks import ALONE, Ranks
from ucl_fast.training.schedule import Training
from ucl_fast.training.task_rows import TaskRows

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

    def forward(self, views: Views, batch: TaskRows, epoch: int | Tensor) -> Tensor:
        """Returns the method's loss for these views of the batch."""
        teacher, head = vars(self)["teacher"], self.student.head
        if teacher is None:
            features = self._encode(self.student, views.student)
            return self.method.first_loss(features, head, views.targets)
        if self.method.needs_teacher:
            with torch.no_grad():
                teacher_features = self._encode(teacher, views.teacher)
        features = self._encode(self.student, views.student)
        if not self.method.needs_teacher:
            teacher_features = features.detach()[:0]
        step = Step(
            features=features,
            head=head,
            teacher_features=teacher_features,
            teacher_head=teacher.head,
            targets=views.targets,
            network=self.student,
            ids=batch.ids,
            is_exemplar=batch.is_exemplar,
            fields=batch.fields,
            epoch=epoch,
        )
        return self.method.loss(step)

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
        self._epoch: int | Tensor = 0 if rate is None else torch.tensor(0, device=rate.device)
        self._graphed: GraphedStep | None = None

    def fit(
        self,
        rows: TaskRows,
        progress: Progress | None = None,
        checkpoints: CheckpointSink | None = None,
        on_epoch: OnEpoch | None = None,
    ) -> list[float]:
        """Trains on rows that are on the student's device, and returns each epoch's mean loss."""
        self._graphed = GraphedStep(self.generator) if self.training.cuda_graph else None
        try:
            saved = checkpoints.recall() if checkpoints else {}
            losses = self._restore(saved) if saved else []
            while len(losses) < self.epochs:
                record = self._run_epoch(rows, len(losses) + 1, progress)
                losses.append(record.loss)
                if on_epoch:
                    on_epoch(record)
                if checkpoints:
                    checkpoints.offer(lambda: self._state(losses))
        finally:
            self._graphed = None  # which frees the graph
            self.optimiser.zero_grad()
        for buffer in self.student.buffers():  # each rank saw its own part of the last batch
            buffer.copy_(self.ranks.agree(buffer))
        return losses

    def _run_epoch(self, rows: TaskRows, epoch: int, progress: Progress | None) -> Epoch:
        """Trains for the epoch of this number, counted from 1, and returns its record."""
        start, per_epoch = time.perf_counter(), math.ceil(len(rows) / self.training.batch_size)
        steps, total = self.epochs * per_epoch, torch.zeros((), device=rows.targets.device)
        self._epoch = self._epoch.fill_(epoch) if isinstance(self._epoch, Tensor) else epoch
        for step, index in enumerate(self._batches(len(rows), per_epoch), (epoch - 1) * per_epoch):
            self._set_rate(self.training.rate(step, steps))
            total += self._step(rows, index)
            if progress:
                progress(step + 1, steps)
        loss = float(self.ranks.mean(total)) / per_epoch
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss is {loss} in task {self.task}, epoch {epoch}; try a lower lr"
            )
        lr, seconds = float(self.optimiser.param_groups[0]["lr"]), time.perf_counter() - start
        return Epoch(task=self.task, epoch=epoch, loss=loss, lr=lr, seconds=seconds)

    def _step(self, rows: TaskRows, index: Tensor) -> Tensor:
        """Makes one update on the indexed rows and returns its loss, without waiting for a GPU."""
        mine = slice(self.ranks.rank, None, self.ranks.size)

        def draw_views(batch: TaskRows) -> Views:
            def draw() -> Tensor:
                x = batch.stored.as_inputs()
                return (x if self.augment is None else self.augment(x, self.generator))[mine]

            return self.method.draw_views(draw, batch.targets[mine], self.generator)

        def update(index: Tensor, *drawn: Tensor) -> Tensor:
            batch = rows[index]
            views = Views(*(drawn or draw_views(batch)))
            self.optimiser.zero_grad()
            loss: Tensor = self.objective(views, batch[mine], self._epoch)
            loss.backward()
            self.optimiser.step()
            return loss.detach()

        if self._graphed is None:
            return update(index)
        if self.augment is None or type(self.augment) is CropFlip:
            return self._graphed(update, index)
        # A user's augmentation may draw on the host, and a replay would repeat the first draw.
        return self._graphed(update, index, *draw_views(rows[index]))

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
