"""The exemplar memory is a bounded store of the rows that best represent each class."""

import torch
from torch import Tensor

from ucl_fast.ops.backends import Backend
from ucl_fast.ops.herd import herd_by_class
from ucl_fast.ops.inputs import Array, as_labels, as_rows, as_tensor, check_count


class ExemplarMemory:
    """Keeps up to `capacity // classes` exemplars of each class, chosen by herding.

    The exemplars are copies, so later changes to the input do not reach them.

    Args:
        capacity: How many rows are kept over all classes. With 0, none is kept.
        backend: The backend that herds, as for `herd`.

    Raises:
        ValueError: If `capacity` is negative.

    Examples:
        >>> import numpy as np
        >>> import ucl_fast as uf
        >>> features = np.random.default_rng(0).normal(size=(20, 4))
        >>> memory = uf.ExemplarMemory(4)
        >>> memory.add(features[:10], [0] * 10, features[:10])
        >>> memory.add(features[10:], [1] * 10, features[10:])
        >>> memory.labels.tolist()
        [0, 0, 1, 1]
    """

    def __init__(self, capacity: int = 2000, *, backend: Backend | None = None) -> None:
        self.capacity = check_count(capacity, "capacity", least=0)
        self.backend = backend
        self._rows: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return sum(len(rows) for rows in self._rows.values())

    @property
    def classes(self) -> list[int]:
        """Returns the ids of the classes, in the order in which they are stored."""
        return list(self._rows)

    @property
    def images(self) -> Tensor:
        """Returns all exemplars: class by class, and each class in the order of herding."""
        return torch.cat(list(self._rows.values())) if self._rows else torch.empty(0)

    @property
    def labels(self) -> Tensor:
        """Returns the class id of each row of `images`."""
        labels = [
            torch.full((len(rows),), label, device=rows.device)
            for label, rows in self._rows.items()
        ]
        return torch.cat(labels) if labels else torch.empty(0, dtype=torch.int64)

    def add(self, images: Array, labels: Array, features: Array) -> None:
        """Adds exemplars of new classes. Old classes make room, and keep their earliest picks.

        Args:
            images: The rows to choose from, of any shape. Their shape, type and device must match
                those that are held.
            labels: The class id of each row.
            features: The (n, d) features that the rows are herded by.

        Raises:
            ValueError: If a class is held already, the lengths differ, the rows do not match those
                that are held, or there would be more classes than `capacity`.
        """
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
        """Returns how many exemplars each class may keep.

        Args:
            n_classes: How many classes share the memory.

        Returns:
            The capacity divided by `n_classes`, rounded down.

        Raises:
            ValueError: If the capacity is above 0 and too small for one exemplar of each class.
        """
        if 0 < self.capacity < n_classes:
            raise ValueError(
                f"the memory holds {self.capacity} images; expected at least one for each of the "
                f"{n_classes} classes"
            )
        return self.capacity // max(1, n_classes)

    def holding(self, images: Tensor, labels: Tensor, classes: list[int]) -> "ExemplarMemory":
        """Builds a memory of the same capacity from rows that are chosen already.

        Args:
            images: The exemplars. Those of each class keep their order, and none is left out.
            labels: The class id of each exemplar.
            classes: The classes to hold, in order. A class may have no exemplar.

        Returns:
            The new memory. This one is not changed.
        """
        memory = ExemplarMemory(self.capacity, backend=self.backend)
        present, sizes = labels.unique(return_counts=True)
        groups = images[labels.argsort(stable=True)].split(sizes.tolist()) if len(labels) else ()
        held = dict(zip(present.tolist(), groups, strict=True))
        memory._rows = {label: held.get(label, images[:0]) for label in classes}
        return memory
