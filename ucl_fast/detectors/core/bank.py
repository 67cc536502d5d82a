"""Provides the nearest-neighbour search that several detectors share."""

import torch
from torch import Tensor

from ucl_fast.detectors.core.features import FeaturesDetector
from ucl_fast.ops.inputs import unit_rows
from ucl_fast.ops.neighbours.search import NeighbourBank, neighbours


class BankDetector(FeaturesDetector):
    """Searches a bank of known rows, which it prepares for searching only once."""

    bank: Tensor
    _searchable: NeighbourBank | None = None

    def _distances(self, queries: Tensor, k: int) -> Tensor:
        """Returns the squared distances (n, k) from each query to its k nearest known rows."""
        return self._nearest(queries, k)[1]

    def _nearest(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Returns the indices of each query's k nearest known rows, and the squared distances."""
        bank: Tensor | NeighbourBank = self.bank
        if not torch.compiler.is_compiling():
            if self._searchable is None or self._searchable.rows is not self.bank:
                self._searchable = NeighbourBank(self.bank)
            bank = self._searchable
        indices, squares = neighbours(queries, k, bank, backend=self.backend)
        return indices, squares


def on_sphere(rows: Tensor, is_query: bool) -> Tensor:
    """Returns unit rows (n, d + 2), whose squared distances are twice the cosine distances.

    A zero row has cosine 0 with every row. So zero queries point along one extra column, and zero
    known rows along the other.
    """
    unit = unit_rows(rows)
    is_zero = (unit == 0).all(1, keepdim=True)
    return torch.cat([unit, is_zero * is_query, is_zero * (not is_query)], dim=1)
