"""A classifier made of statistics alone, which needs no training and forgets nothing."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.cluster.whitening import (
    add_scatters,
    class_moments,
    compute_scatter,
    fit_whitening,
    whitened_directions,
)
from ucl_fast.models.heads import Head
from ucl_fast.ops.inputs import unit_rows

LOGIT_SCALE = 20.0  # gives the softmax a useful range; no decision depends on it


class PrototypeHead(Head):
    """A head whose logits are whitened cosines between the features and each class's mean.

    It needs no training. `blocks` hold the means, and the whitening comes from the scatter within
    the classes.
    """

    scatter: Tensor
    whitening: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scatter", torch.empty(0))
        self.register_buffer("whitening", torch.empty(0))

    def weight_norms(self) -> Tensor:
        return torch.ones_like(super().weight_norms())

    def grow(self, features: Tensor, labels: Tensor, generator: torch.Generator) -> None:
        means, scatter = class_moments(features, labels)
        self._set_scatter(add_scatters(self.scatter, scatter) if self.blocks else scatter)
        self.blocks.append(nn.Parameter(means, requires_grad=False))

    def make_room(self, task_sizes: list[int], like: Tensor) -> None:
        blocks = (like.new_empty(size, like.shape[1]) for size in task_sizes)
        self.blocks.extend(nn.Parameter(block, requires_grad=False) for block in blocks)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in ("scatter", "whitening"):  # their shapes depend on the rows that were learned
            if prefix + name in state:
                setattr(self, name, getattr(self, name).new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(state, prefix, *rest)

    def refit(self, features: Tensor, labels: Tensor) -> None:
        """Computes the means and the whitening anew. A class with no row keeps its mean.

        Args:
            features: The features (n, d).
            labels: Each row's class, as an index into the logits.
        """
        means, scatter = class_moments(features, labels)
        self._set_scatter(scatter)
        self._set_means(self.weight.index_put((labels.unique(),), means))

    def _set_means(self, means: Tensor) -> None:
        for block, values in zip(self.blocks, means.split(self.task_sizes), strict=True):
            block.data = values.clone()

    def _set_scatter(self, scatter: Tensor) -> None:
        self.scatter, self.whitening = scatter, fit_whitening(scatter)

    def embed(self, features: Tensor) -> Tensor:
        """Maps features into the space in which the head takes its cosines.

        Args:
            features: The features (n, d).

        Returns:
            The centred and whitened features (n, d), each of length 1.
        """
        return whitened_directions(unit_rows(features.float()), self.weight, self.whitening)

    def forward(self, features: Tensor) -> Tensor:
        """Computes the logits.

        Args:
            features: The features (n, d).

        Returns:
            The scaled cosines (n, classes).
        """
        means = self.weight
        return (
            LOGIT_SCALE * self.embed(features) @ whitened_directions(means, means, self.whitening).T
        )


def refit_tasks(head: PrototypeHead, tasks: Iterable[tuple[Tensor, Tensor]], moved: Tensor) -> None:
    """Recomputes the whitening, with the very bits that growing task by task would give.

    Args:
        head: The head, which is changed in place.
        tasks: Each task's features, and their classes as indices into the logits.
        moved: True for the classes whose means are also recomputed.
    """
    weight, total = head.weight, None
    for features, labels in tasks:
        if len(labels):
            means, scatter = class_moments(features, labels)
            total = scatter if total is None else add_scatters(total, scatter)
            weight = torch.where(
                moved[:, None], weight.index_put((labels.unique(),), means), weight
            )
    head._set_means(weight)
    if total is not None:
        head._set_scatter(total)


def add_rows(head: PrototypeHead, features: Tensor, labels: Tensor, counts: Tensor) -> None:
    """Updates the means and the scatter for more rows of known classes (Chan et al. 1979).

    Args:
        head: The head, which is changed in place.
        features: The new rows' features (n, d).
        labels: The new rows' classes, as indices into the logits.
        counts: How many rows each class had before.
    """
    means, scatter = class_moments(features, labels)
    classes, added = labels.unique(return_counts=True)
    weight, n_before = head.weight, counts[classes]
    shifts, shares = means - weight[classes], (added / (n_before + added))[:, None]
    between = compute_scatter(shifts * (n_before[:, None] * shares).sqrt())
    head._set_scatter(add_scatters(head.scatter, add_scatters(scatter, between)))
    head._set_means(weight.index_put((classes,), weight[classes] + shifts * shares))
