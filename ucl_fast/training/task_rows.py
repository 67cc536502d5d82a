"""The rows that a task trains on, as a method's hooks see them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ucl_fast.data.rows import Rows
from ucl_fast.models.network import INFERENCE_BATCH, Network
from ucl_fast.training.ranks import ALONE, Ranks


@dataclass(frozen=True, kw_only=True)
class TaskRows:
    """A task's own rows and the exemplars, on the training device.

    Indexing it with a mask, a slice or indices gives a `TaskRows` of those rows.
    """

    stored: Rows
    """The images or embeddings, as the learner stores them. `batches` makes model inputs."""
    targets: Tensor
    """Each row's class, as an index into the logits."""
    ids: Tensor
    """Each row's id, which is the `row` of `Learner.records` and is the same in every task."""
    is_exemplar: Tensor
    """Whether each row is an exemplar of an earlier task."""
    n_old: int
    """How many logits the head had before this task."""
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    """What `Method.exemplar_fields` gave for each exemplar. Other rows have zeros."""
    _ranks: Ranks = ALONE

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: Any) -> "TaskRows":
        return replace(
            self,
            stored=self.stored[index],
            targets=self.targets[index],
            ids=self.ids[index],
            is_exemplar=self.is_exemplar[index],
            fields={name: values[index] for name, values in self.fields.items()},
        )

    def batches(self, size: int = INFERENCE_BATCH) -> Iterator[tuple[Tensor, Tensor]]:
        """Goes through the rows in order, with no augmentation.

        Args:
            size: The most rows in a batch.

        Yields:
            Each batch's model inputs and targets.
        """
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            yield self.stored[rows].as_inputs(), self.targets[rows]

    def logits(self, network: Network) -> Tensor:
        """Runs a network on the rows in evaluation mode, with no augmentation and no gradient.

        Args:
            network: The network that the hook was given.

        Returns:
            The logits (n, classes).
        """
        return network.outputs(self.stored, self._ranks).logits

    def split(self, is_held_back: Tensor) -> "tuple[TaskRows, TaskRows]":
        """Divides the rows by what `Method.hold_back` returned.

        Args:
            is_held_back: A boolean for each row.

        Returns:
            The rows to train on, and the rows that are held back.

        Raises:
            ValueError: It is no boolean for each row, or it holds every row back.
        """
        mask = torch.as_tensor(is_held_back, device=self.targets.device)
        if mask.dtype != torch.bool or mask.shape != self.targets.shape:
            raise ValueError(
                f"hold_back returned {mask.dtype} of shape {tuple(mask.shape)}; expected a boolean "
                f"for each of the {len(self)} rows"
            )
        if mask.all():
            raise ValueError("hold_back returned True for every row, which leaves none to train on")
        return self[~mask] if mask.any() else self, self[mask]
