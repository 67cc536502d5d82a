"""The record that training reports after each epoch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, kw_only=True)
class Epoch(Mapping[str, float]):
    """What `on_epoch` is called with. It is also a mapping, so a logger can take it whole."""

    task: int
    """The task's number, counted from 1."""
    epoch: int
    """The epoch's number within the task, counted from 1."""
    loss: float
    """The mean loss of the epoch's steps."""
    lr: float
    """The learning rate of the epoch's last step, in the optimiser's first group."""
    seconds: float
    """How long the epoch took."""

    def __getitem__(self, name: str) -> float:
        value: float = vars(self)[name]
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


OnEpoch: TypeAlias = Callable[[Epoch], object]
