"""Rows that know whether they are images or features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ucl_fast.data.images.pixels import to_float

Progress: TypeAlias = Callable[[int, int], None]  # how much is done, and how much there is


def between(progress: Progress | None, start: float, end: float) -> Progress:
    """For a stage that takes this part of the whole, which counts to 1,000."""

    def report(done: int, total: int) -> None:
        if progress:
            progress(int(1000 * (start + (end - start) * done / total)), 1000)

    return report


@dataclass(frozen=True)
class Rows:
    values: Tensor
    """Features (n, d), or images (n, c, h, w) as uint8 or floats."""
    are_features: bool

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> "Rows":
        return Rows(self.values[index], self.are_features)

    def to(self, device: torch.device) -> "Rows":
        return Rows(self.values.to(device), self.are_features)

    def as_inputs(self) -> Tensor:
        """What a model takes."""
        return self.values if self.are_features else to_float(self.values)
