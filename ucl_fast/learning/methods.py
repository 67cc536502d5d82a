"""A method is a head and a loss. All methods share one training loop."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ucl_fast.learning.heads import CosineHead, Head, LinearHead
from ucl_fast.learning.losses import distill_loss, lucir_loss
from ucl_fast.learning.network import Network
from ucl_fast.learning.prototypes import PrototypeHead


@dataclass(frozen=True)
class Step:
    """One batch of a task after the first. Targets index the student's logits."""

    features: Tensor
    head: Head
    teacher_features: Tensor
    teacher_head: Head
    targets: Tensor


class Method(ABC):
    """Subclass this for a method of your own. The first task always uses plain cross-entropy."""

    final_relu: ClassVar[bool] = True
    """Whether ResNet-32 keeps its last ReLU."""
    wide: ClassVar[bool] = False
    """Whether ResNet-32 gives its wide descriptor, in place of its 64 pooled features."""
    later_lr: ClassVar[float] = 1.0
    """The share of the learning rate that tasks after the first get."""
    clusterer: ClassVar[str] = "kmeans"
    """The learner's default, with this method."""
    detector: ClassVar[str] = "task_confidence"
    """The learner's default, with this method."""

    def make_head(self) -> Head:
        """The head, with no classes yet."""
        return LinearHead()

    def trainee(
        self, student: Network, images: Tensor, targets: Tensor, generator: torch.Generator
    ) -> Network:
        """What is trained on this task: the student, or a network that shares its backbone."""
        return student

    def views(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """What the student sees of an augmented batch. The teacher sees the batch itself."""
        return x, targets

    @abstractmethod
    def loss(self, step: Step) -> Tensor:
        """The loss of a batch."""

    def conclude(self, head: Head, features: Tensor, targets: Tensor) -> None:  # noqa: B027
        """Called after training, with the features of the task's images and the exemplars."""


@dataclass(frozen=True)
class Prototypes:
    """Trains nothing: the backbone stays frozen, and a class is the mean of its features."""

    clusterer: ClassVar[str] = "neighbours"
    detector: ClassVar[str] = "relative_logit"

    def make_head(self) -> Head:
        return PrototypeHead()


@dataclass(frozen=True)
class Distill(Method):
    """The paper's baseline: a linear head and `distill_loss`."""

    temperature: float = 2.0

    def loss(self, step: Step) -> Tensor:
        return distill_loss(
            step.head(step.features),
            step.teacher_head(step.teacher_features),
            step.targets,
            temperature=self.temperature,
        )


@dataclass(frozen=True)
class Lucir(Method):
    """A cosine head and `lucir_loss`."""

    final_relu = False
    base_weight: float = 5.0
    margin: float = 0.5
    n_rivals: int = 2

    def make_head(self) -> Head:
        return CosineHead()

    def loss(self, step: Step) -> Tensor:
        assert isinstance(step.head, CosineHead)
        return lucir_loss(
            step.head.cosines(step.features),
            step.features,
            step.teacher_features,
            step.targets,
            n_old=sum(step.teacher_head.task_sizes),
            scale=step.head.scale,
            base_weight=self.base_weight,
            margin=self.margin,
            n_rivals=self.n_rivals,
        )
