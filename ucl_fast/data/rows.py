"""Holds a batch of rows together with whether they are images or features."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ucl_fast.data.images.pixels import to_float


@dataclass(frozen=True)
class Rows:
    """A batch of images, or of the features that a backbone gave for them."""

    values: Tensor
    """The features (n, d), or the images (n, c, h, w) as uint8 or floats."""
    are_features: bool

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> "Rows":
        return Rows(self.values[index], self.are_features)

    def to(self, device: torch.device) -> "Rows":
        return Rows(self.values.to(device), self.are_features)

    def as_inputs(self) -> Tensor:
        """Returns the rows as a model takes them: features as they are, and images as floats."""
        return self.values if self.are_features else to_float(self.values)
