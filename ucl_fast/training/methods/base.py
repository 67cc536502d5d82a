"""What a method can decide. All methods share one training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.models.heads import Head, LinearHead
from ucl_fast.models.network import Network
from ucl_fast.models.resnet import Descriptor, resnet32

METHODS: dict[str, "Method"] = {}
_Kind = TypeVar("_Kind", bound=type)


def register_method(name: str) -> Callable[[_Kind], _Kind]:
    """A decorator that lets `Learner(method=name)` and recipes use a `Method` with its defaults."""

    def register(kind: _Kind) -> _Kind:
        if name in METHODS and type(METHODS[name]).__qualname__ != kind.__qualname__:
            raise ValueError(f"there is a method called {name!r}; choose another name")
        METHODS[name] = kind()
        return kind

    return register


@dataclass(frozen=True)
class Step:
    """One batch of a task after the first. Targets index the student's logits."""

    features: Tensor
    head: Head
    teacher_features: Tensor
    teacher_head: Head
    targets: Tensor


class Views(NamedTuple):
    """What one step is computed from."""

    student: Tensor
    targets: Tensor
    teacher: Tensor


class _Shorthands:
    """Attributes that stand in for overriding a whole method."""

    final_relu: ClassVar[bool] = True
    wide: ClassVar[bool] = False
    later_lr: ClassVar[float] = 1.0


class Method(_Shorthands, ABC):
    """Subclass this for a method of your own. Only `loss` must be written."""

    trains: ClassVar[bool] = True
    """If not, the backbone stays frozen, and features are kept in place of images."""
    uses_labels: ClassVar[bool] = True
    """If not, all targets are -1, and a task is clustered and the head grown after training."""
    needs_images: ClassVar[bool] = False
    """Whether a learner with no backbone must refuse it."""
    clusterer: ClassVar[str] = "kmeans"
    """The learner's default, with this method."""
    detector: ClassVar[str] = "task_confidence"
    """The learner's default, with this method."""

    def make_head(self) -> Head:
        """The head, with no classes yet."""
        return LinearHead()

    def make_resnet(self, channels: int, seed: int, mirrored: bool) -> nn.Module:
        """The backbone "resnet32". `mirrored` says whether the augmentation flips images.

        The attribute `final_relu = False` leaves out its last ReLU, and `wide = True` gives its
        wide descriptor in place of its 64 pooled features.
        """
        resnet = resnet32(in_channels=channels, final_relu=self.final_relu, seed=seed)
        return Descriptor(resnet, mirrored) if self.wide else resnet

    def trainee(
        self, student: Network, images: Tensor, targets: Tensor, generator: torch.Generator
    ) -> Network:
        """What is trained on this task: the student, or a network that shares its backbone."""
        return student

    def make_optimiser(
        self,
        parameters: list[nn.Parameter],
        lr: Any,
        momentum: float,
        weight_decay: float,
        task: int,
    ) -> torch.optim.Optimizer:
        """For the task of this number, from 1. The schedule scales each group's rate.

        The default is SGD, at `later_lr` times the rate after the first task.
        """
        fused = parameters[0].device.type in ("cpu", "cuda")
        rate = lr if task == 1 else lr * self.later_lr
        return torch.optim.SGD(parameters, rate, momentum, weight_decay=weight_decay, fused=fused)

    def draw_views(
        self, draw: Callable[[], Tensor], targets: Tensor, generator: torch.Generator
    ) -> Views:
        """Each call of `draw` augments the batch anew. The default draws once, for `views`."""
        x = draw()
        return Views(*self.views(x, targets), teacher=x)

    def views(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """What the student sees of an augmented batch. The teacher sees the batch itself."""
        return x, targets

    def first_loss(self, features: Tensor, head: Head, targets: Tensor) -> Tensor:
        """The loss of a batch of the first task. The default is the cross-entropy."""
        return F.cross_entropy(head(features), targets)

    @abstractmethod
    def loss(self, step: Step) -> Tensor:
        """The loss of a batch of a later task."""

    def conclude(self, head: Head, features: Tensor, targets: Tensor) -> None:
        """Called after training, with the features of the task's images and the exemplars."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what the method keeps from step to step or from task to task. The default is {}.

        It is saved with checkpoints and learners, and `undo` goes back to it. It may hold tensors,
        arrays, numbers and text, in lists and dicts.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes a copy of what `state_dict` returned. Write it if you write that."""
        if state:
            raise TypeError(f"{type(self).__name__} has a state_dict, and no load_state_dict")
