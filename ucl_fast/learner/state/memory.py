"""A bounded store of the images that stand for each class."""

import torch
from torch import Tensor

from ucl_fast.ops.backends import Backend
from ucl_fast.ops.herd import herd_by_class
from ucl_fast.ops.inputs import Array, as_labels, as_rows, as_tensor, check_count


class ExemplarMemory:
    """Keeps up to `capacity // classes` herded rows of each class, as tensors of their own."""

    def __init__(self, capacity: int = 2000, *, backend: Backend | None = None) -> None:
        self.capacity = check_count(capacity, "capacity", least=0)
        self.backend = backend
        self._rows: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return sum(len(rows) for rows in self._rows.values())

    @property
    def classes(self) -> list[int]:
        return list(self._rows)

    @property
    def images(self) -> Tensor:
        """All exemplars, class by class, each class in the order of its picks."""
        return torch.cat(list(self._rows.values())) if self._rows else torch.empty(0)

    @property
    def labels(self) -> Tensor:
        labels = [
            torch.full((len(rows),), label, device=rows.device)
            for label, rows in self._rows.items()
        ]
        return torch.cat(labels) if labels else torch.empty(0, dtype=torch.int64)

    def add(self, images: Array, labels: Array, features: Array) -> None:
        """Herds new classes by their `features`. Old classes keep their earliest picks."""
        rows = as_tensor(images, "images").detach()
        vectors = as_rows(features, "features")
        if rows.ndim == 0 or len(rows) != len(vectors):
            raise ValueError(
                f"images has shape {tuple(rows.shape)}; expected {len(vectors)} rows, as features"
            )
        ids = as_labels(labels, "labels", len(rows))
        new = ids.unique().tolist()
        if held := [label for label in new if label in self._rows]:
            raise ValueError(f"labels has the classes {held}, which are held; expected new classes")
        if self._rows:
            old = next(iter(self._rows.values()))
            if (old.shape[1:], old.dtype, old.device) != (rows.shape[1:], rows.dtype, rows.device):
                raise ValueError(
                    f"images has rows of {tuple(rows.shape[1:])}, {rows.dtype}, on {rows.device}; "
                    f"expected {tuple(old.shape[1:])}, {old.dtype}, on {old.device}, as before"
                )
        quota = self.quota(len(self._rows) + len(new))
        picks = herd_by_class(vectors, ids, quota, backend=self.backend)
        kept = {label: old[:quota].clone() for label, old in self._rows.items()}
        self._rows = kept | {label: rows[index.to(rows.device)] for label, index in picks.items()}

    def quota(self, n_classes: int) -> int:
        """Each class's share. A capacity of 0 keeps nothing; any other must reach every class."""
        if 0 < self.capacity < n_classes:
            raise ValueError(
                f"the memory holds {self.capacity} images; expected at least one for each of the "
                f"{n_classes} classes"
            )
        return self.capacity // max(1, n_classes)

    def holding(self, images: Tensor, labels: Tensor, classes: list[int]) -> "ExemplarMemory":
        """A new memory of these classes, with their rows in the order given."""
        memory = ExemplarMemory(self.capacity, backend=self.backend)
        present, sizes = labels.unique(return_counts=True)
        groups = images[labels.argsort(stable=True)].split(sizes.tolist()) if len(labels) else ()
        held = dict(zip(present.tolist(), groups, strict=True))
        memory._rows = {label: held.get(label, images[:0]) for label in classes}
        return memory
