"""The settings of training, and the learning rate at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch

from ucl_fast.ops.inputs import check_count, check_real
from ucl_fast.training.ranks import Ranks

Schedule: TypeAlias = str | Callable[[float], float]
SCHEDULES = ("one_cycle", "cosine", "step")


@dataclass(frozen=True)
class Training:
    """The settings of SGD and its schedule. `Learner` describes each field."""

    epochs: int
    first_epochs: int
    batch_size: int
    lr: float
    momentum: float
    weight_decay: float
    schedule: Schedule
    mixed_precision: bool = False
    cuda_graph: bool = False

    def __post_init__(self) -> None:
        for name in ("epochs", "first_epochs", "batch_size"):
            object.__setattr__(self, name, check_count(getattr(self, name), name))
        for name in ("lr", "momentum", "weight_decay"):
            object.__setattr__(self, name, check_real(getattr(self, name), name, zero=name != "lr"))
        for name in ("mixed_precision", "cuda_graph"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        if self.momentum >= 1:
            raise ValueError(f"momentum is {self.momentum}; expected less than 1")
        if not callable(self.schedule) and self.schedule not in SCHEDULES:
            raise ValueError(
                f"schedule is {self.schedule!r}; expected {', '.join(SCHEDULES)} or a function"
            )

    def check_place(self, device: torch.device, ranks: Ranks) -> None:
        """Raises a ValueError if these settings cannot run on this device and these ranks."""
        if self.cuda_graph and device.type != "cuda":
            raise ValueError(f"cuda_graph is on, and device is {device}; expected CUDA")
        if self.cuda_graph and ranks.group is not None:
            raise ValueError("cuda_graph is on, and there is a process group; expected only one")
        if self.batch_size % ranks.size:
            raise ValueError(
                f"batch_size is {self.batch_size}; expected a multiple of the {ranks.size} ranks"
            )

    def rate(self, step: int, steps: int) -> float:
        """Returns the learning rate at this step, counted from 0, of a task with `steps` in all."""
        if callable(self.schedule):
            done = step / steps
            return self.lr * check_real(self.schedule(done), f"schedule({done:g})", zero=True)
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * step / steps)) / 2
        if self.schedule == "step":
            return self.lr * 0.1 ** (4 * step // steps)
        peak, first = 0.15 * steps - 1, self.lr / 25  # torch's OneCycleLR
        if step < peak:
            low, phase = first, 1 - step / peak
        else:
            low, phase = first / 1e4, (step - peak) / (steps - 1 - peak)
        return low + (self.lr - low) * (1 + math.cos(math.pi * phase)) / 2
