"""Fresh rows are known images that a user gave to set the threshold. Nothing is fitted on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ucl_fast.learner.state.ledger import Ledger

MIN_FRESH_ROWS = 19
"""A threshold that accepts 95% of known rows needs this many."""


@dataclass(frozen=True, eq=False)
class FreshRows:
    """This holds the rows that `Learner.calibrate` was given, on the CPU."""

    values: Tensor
    """These are features or images, as in the ledger."""
    keys: Tensor
    """Each row has its id."""
    ids: Tensor
    """Each row has the id of the class that it was given or predicted."""

    def __len__(self) -> int:
        return len(self.keys)

    def still_valid(self, ledger: Ledger, classes: Sequence[int]) -> "FreshRows":
        """Returns the rows that have not been learned since, and whose class still exists."""
        is_known = np.isin(self.ids.numpy(), classes)
        return self._select(is_known & (ledger.labels_of(self.keys.numpy()) < 0))

    def without(self, keys: np.ndarray) -> "FreshRows":
        """Returns the rows that have none of these ids."""
        return self._select(~np.isin(self.keys.numpy(), keys))

    def _select(self, mask: np.ndarray) -> "FreshRows":
        """Returns the rows of the mask, or none if they are too few to set a threshold."""
        if mask.all():
            return self
        if mask.sum() < MIN_FRESH_ROWS:
            return NO_FRESH_ROWS
        kept = torch.from_numpy(mask)
        return FreshRows(self.values[kept], self.keys[kept], self.ids[kept])

    def to_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that a save stores. There are none if there is no row."""
        return dict(vars(self)) if len(self) else {}

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "FreshRows":
        """Returns the rows that `to_tensors` described."""
        if not tensors:
            return NO_FRESH_ROWS
        return FreshRows(tensors["values"].clone(), tensors["keys"].clone(), tensors["ids"].clone())


_NO_IDS = torch.empty(0, dtype=torch.int64)
NO_FRESH_ROWS = FreshRows(torch.empty(0), _NO_IDS, _NO_IDS)
