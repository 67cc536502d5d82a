"""Classifiers that grow by one block of classes a task."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.models.joined_weights import copy_weights, joined_weights


class Head(nn.Module):
    """Maps features (n, d) to the logits of all classes so far, in the order they were learned.

    `blocks` holds one weight matrix for each task. A subclass writes `grow` and `forward`.
    """

    starts_from_features: ClassVar[bool] = True
    """Whether `grow` reads a later task's features. If not, only their width counts."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ParameterList()

    @property
    def task_sizes(self) -> list[int]:
        """How many classes each task added."""
        return [len(block) for block in self.blocks]

    @property
    def weight(self) -> Tensor:
        """The weights (classes, d) themselves: a change to them changes the head."""
        return joined_weights(list(self.blocks))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # `head.weight *= 2` ends in this assignment
            copy_weights(self.weight, value)
        else:
            super().__setattr__(name, value)

    def weight_norms(self) -> Tensor:
        """Computes what task confidence divides each logit by.

        Returns:
            The length of each class's weights, (classes,). A head that normalises them returns
            ones.
        """
        norms: Tensor = torch.linalg.vector_norm(self.weight.detach(), dim=1)
        return norms

    def grow(self, features: Tensor, labels: Tensor, generator: torch.Generator) -> None:
        """Adds one task's classes.

        Args:
            features: The features (n, d) of the task's rows, from the backbone before it trains on
                them.
            labels: Each row's class, counted from 0 within the task.
            generator: A CPU generator for the new weights.
        """
        raise NotImplementedError

    def make_room(self, task_sizes: list[int], like: Tensor) -> None:
        """Gives an empty head the shapes that saved weights are then loaded into.

        Args:
            task_sizes: How many classes each task added.
            like: Features (n, d) of the right width, type and device.
        """
        for size in task_sizes:
            labels = torch.arange(size, device=like.device)
            self.grow(like.new_ones(size, like.shape[1]), labels, torch.Generator())

    def keep(self, kept: Tensor) -> None:
        """Removes classes, and any task that is left with none.

        Args:
            kept: A boolean for each class. Those that are False are removed.
        """
        masks = kept.split(self.task_sizes)
        for name, blocks in self.named_children():
            if isinstance(blocks, nn.ParameterList):
                pairs = zip(blocks, masks, strict=True)
                left = (nn.Parameter(b[mask], b.requires_grad) for b, mask in pairs if mask.any())
                setattr(self, name, nn.ParameterList(left))


def _uniform(shape: tuple[int, ...], features: Tensor, generator: torch.Generator) -> nn.Parameter:
    """Returns a parameter that is initialised as nn.Linear's weights and biases are."""
    values = (2 * torch.rand(shape, generator=generator) - 1) * features.shape[1] ** -0.5
    return nn.Parameter(values.to(features.device))


class LinearHead(Head):
    """A head with weights and a bias for each class."""

    starts_from_features = False

    def __init__(self) -> None:
        super().__init__()
        self.biases = nn.ParameterList()

    def grow(self, features: Tensor, labels: Tensor, generator: torch.Generator) -> None:
        n_new = int(labels.max()) + 1
        self.blocks.append(_uniform((n_new, features.shape[1]), features, generator))
        self.biases.append(_uniform((n_new,), features, generator))

    @torch.no_grad()
    def rescale_latest_task(self, factor: float | Tensor, shift: float) -> None:
        """Changes the weights so that each logit z of the latest task becomes factor * z + shift.

        Args:
            factor: Multiplies the logits.
            shift: Is then added to them.
        """
        self.blocks[-1].mul_(factor)
        self.biases[-1].mul_(factor).add_(shift)

    def forward(self, features: Tensor) -> Tensor:
        """Computes the logits.

        Args:
            features: The features (n, d).

        Returns:
            The logits (n, classes).
        """
        return F.linear(features, torch.cat(list(self.blocks)), torch.cat(list(self.biases)))


class CosineHead(Head):
    """A head whose logits are scale * cos(features, weights), as in LUCIR.

    Growing freezes the earlier classes, and starts each new one at its mean feature.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def weight_norms(self) -> Tensor:
        return torch.ones_like(super().weight_norms())

    def grow(self, features: Tensor, labels: Tensor, generator: torch.Generator) -> None:
        n_new = int(labels.max()) + 1
        if not self.blocks:
            self.blocks.append(_uniform((n_new, features.shape[1]), features, generator))
            return
        sums = F.one_hot(labels, n_new).to(features.dtype).T @ F.normalize(features)
        length = super().weight_norms().mean()
        self.blocks.requires_grad_(False)
        self.blocks.append(nn.Parameter(F.normalize(sums) * length))

    def cosines(self, features: Tensor) -> Tensor:
        """Computes the logits before they are scaled.

        Args:
            features: The features (n, d).

        Returns:
            The cosine between each row and each class's weights, (n, classes).
        """
        return F.linear(F.normalize(features), F.normalize(torch.cat(list(self.blocks))))

    def forward(self, features: Tensor) -> Tensor:
        """Computes the logits.

        Args:
            features: The features (n, d).

        Returns:
            The scaled cosines (n, classes).
        """
        return self.scale * self.cosines(features)
