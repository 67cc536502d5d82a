"""The hooks through which a method steers the one training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.models.heads import Head, LinearHead
from ucl_fast.models.network import Network
from ucl_fast.models.resnet import resnet32
from ucl_fast.training.task_rows import TaskRows

Predictor: TypeAlias = Callable[[Tensor], Tensor]  # from features (n, d) to scores (n, classes)
METHODS: dict[str, "Method"] = {}
# Names that look like hooks, each with the real one. Ignoring them would train another method.
_NOT_HOOKS = (
    ("views", "draw_views"),
    ("final_relu", "make_resnet"),
    ("wide", "make_resnet"),
    ("later_lr", "make_optimiser"),
)
_UNSET: Any = None  # training sets these fields of a Step; a test of a loss may leave them out
_Kind = TypeVar("_Kind", bound=type)


def register_method(name: str) -> Callable[[_Kind], _Kind]:
    """Registers a `Method` class under a name, for `Learner(method=name)` and for recipes.

    Args:
        name: The name. It stands for an instance that is made with no arguments.

    Returns:
        A class decorator, which returns the class unchanged.

    Raises:
        ValueError: Another class is registered under this name.
    """

    def register(kind: _Kind) -> _Kind:
        if name in METHODS and type(METHODS[name]).__qualname__ != kind.__qualname__:
            raise ValueError(f"there is a method called {name!r}; choose another name")
        METHODS[name] = kind()
        return kind

    return register


@dataclass(frozen=True)
class Step:
    """What a method computes its loss from, for one batch of a task after the first.

    The student is the network in training. The teacher is a frozen copy from before the task.
    `ids`, `is_exemplar` and `fields` follow the batch as `draw` returns it, whatever views are made
    of it.
    """

    features: Tensor
    """The student's features (n, d) of the batch."""
    head: Head
    """The student's head, which has the old classes and the new ones."""
    teacher_features: Tensor
    """The teacher's features of the batch. They carry no gradient."""
    teacher_head: Head
    """The teacher's head, which is frozen and has only the old classes."""
    targets: Tensor
    """Each row's class, as an index into the student's logits."""
    _: KW_ONLY
    network: Network = _UNSET
    """The network in training, for a loss on its parameters."""
    ids: Tensor = _UNSET
    """The id of each row of the batch, as in `Learner.records`."""
    is_exemplar: Tensor = _UNSET
    """Whether each row of the batch is an exemplar of an earlier task."""
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    """What `Method.exemplar_fields` gave for each row of the batch. Other rows have zeros."""
    epoch: int | Tensor = 1
    """The epoch of this task, counted from 1. With `cuda_graph=True` it is a tensor."""


class Views(NamedTuple):
    """The inputs of one training step, as `Method.draw_views` returns them."""

    student: Tensor
    """The images that the student sees."""
    targets: Tensor
    """One target for each of the student's images."""
    teacher: Tensor
    """The images that the teacher sees."""


class Method(ABC):
    """The base class of continual-learning methods. A subclass must write only `loss`.

    With `cuda_graph=True`, a method must draw from the given `generator` alone, read nothing back
    from the GPU, and use an optimiser that can be captured.

    Examples:
        >>> import torch
        >>> import torch.nn.functional as F
        >>> import ucl_fast as uf
        >>> class Anchored(uf.Method):
        ...     def loss(self, step):
        ...         drift = F.mse_loss(step.features, step.teacher_features)
        ...         return F.cross_entropy(step.head(step.features), step.targets) + drift
        >>> learner = uf.Learner(method=Anchored(), epochs=1, device="cpu")
        >>> images = torch.randint(256, (16, 8, 8, 3), dtype=torch.uint8)
        >>> learner.learn(images[:8], [0, 1] * 4).classes
        [0, 1]
        >>> learner.learn(images[8:], [2, 3] * 4).classes
        [2, 3]
    """

    trains: ClassVar[bool] = True
    """Whether it trains. If not, the backbone is frozen and the learner keeps only features."""
    uses_labels: ClassVar[bool] = True
    """Whether training needs labels. If not, targets are -1 and clustering follows training."""
    needs_teacher: ClassVar[bool] = True
    """Whether the loss reads `teacher_features`. If not, they have no rows, and cost nothing."""
    needs_images: ClassVar[bool] = False
    """Whether a learner with no backbone must refuse it."""
    clusterer: ClassVar[str] = "kmeans"
    """The clusterer that a learner with this method uses by default."""
    detector: ClassVar[str] = "task_confidence"
    """The detector that a learner with this method uses by default."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, hook in _NOT_HOOKS:
            if name in vars(cls) and getattr(cls, hook).__module__.startswith("ucl_fast."):
                raise TypeError(
                    f"{cls.__name__} defines {name}, which training does not read; override {hook}"
                )

    def make_head(self) -> Head:
        """Builds the model's last layer.

        Returns:
            A head with no classes yet. The default is a `LinearHead`.
        """
        return LinearHead()

    def make_resnet(self, channels: int, seed: int, mirrored: bool) -> nn.Module:
        """Builds the backbone for `Learner(backbone="resnet32")`.

        Args:
            channels: The number of colour channels.
            seed: Fixes the initial weights.
            mirrored: Whether the augmentation flips images from left to right.

        Returns:
            A module from normalised images to features. The default is `resnet32`.
        """
        return resnet32(in_channels=channels, seed=seed)

    def trainee(
        self, student: Network, images: Tensor, targets: Tensor, generator: torch.Generator
    ) -> Network:
        """Chooses the network that is trained on a task.

        Args:
            student: The learner's network, whose head already has the task's classes.
            images: The task's images and the exemplars, as the learner stores them.
            targets: Each image's class, as an index into the student's logits.
            generator: A CPU generator for any new weights.

        Returns:
            The student, which is the default, or a network that shares its backbone, such as one
            with a projection head.
        """
        return student

    def exemplar_fields(self, network: Network, exemplars: TaskRows) -> dict[str, Tensor]:
        """Computes extra values to store with exemplars, which later come back in `Step.fields`.

        It is called before a task trains, for the exemplars that have no fields yet. Fields are
        saved with the learner, and leave with their exemplar. An exemplar that moves to another
        class gets new ones, and so do all exemplars once a class is dropped.

        Args:
            network: The learner's model before this task. It must not be changed.
            exemplars: The exemplars that need fields.

        Returns:
            Tensors by name, each with one row an exemplar. Where rows of different tasks differ in
            size, the smaller are padded with zeros. The default is `{}`.
        """
        return {}

    def hold_back(self, rows: TaskRows, generator: torch.Generator) -> Tensor:
        """Chooses rows that the training loop does not see, and `second_stage` does.

        Args:
            rows: The task's rows and the exemplars.
            generator: A CPU generator for a random choice.

        Returns:
            A boolean for each row. By default no row is held back.
        """
        return torch.zeros_like(rows.is_exemplar)

    def make_optimiser(
        self,
        parameters: list[nn.Parameter],
        lr: Any,
        momentum: float,
        weight_decay: float,
        task: int,
    ) -> torch.optim.Optimizer:
        """Builds the optimiser of a task. Checkpoints keep its state.

        Args:
            parameters: The parameters to train.
            lr: The peak learning rate: a float, or a tensor with `cuda_graph=True`. The schedule
                scales each group's rate from step to step.
            momentum: The learner's `momentum`.
            weight_decay: The learner's `weight_decay`.
            task: The task's number, counted from 1.

        Returns:
            The optimiser. The default is SGD.
        """
        fused = parameters[0].device.type in ("cpu", "cuda")
        return torch.optim.SGD(parameters, lr, momentum, weight_decay=weight_decay, fused=fused)

    def draw_views(
        self, draw: Callable[[], Tensor], targets: Tensor, generator: torch.Generator
    ) -> Views:
        """Chooses what the student and the teacher see of a batch.

        Args:
            draw: Returns a new augmentation of the batch each time that it is called.
            targets: Each row's class, as an index into the student's logits.
            generator: The source of any other randomness, on the training device.

        Returns:
            The views. By default both networks see the same single augmentation.
        """
        x = draw()
        return Views(student=x, targets=targets, teacher=x)

    def first_loss(self, features: Tensor, head: Head, targets: Tensor) -> Tensor:
        """Computes the loss of a batch of the first task, which has no teacher.

        Args:
            features: The student's features (n, d).
            head: The student's head.
            targets: Each row's class, as an index into the logits.

        Returns:
            A scalar. The default is the cross-entropy.
        """
        return F.cross_entropy(head(features), targets)

    @abstractmethod
    def loss(self, step: Step) -> Tensor:
        """Computes the loss of a batch of a task after the first.

        A task with no new class, such as a correction, does not call it. That task trains on
        `first_loss` and the features' drift from the teacher's, at a tenth of the learning rate.

        Args:
            step: The features, heads and targets of the batch.

        Returns:
            A scalar to minimise.
        """

    def second_stage(self, network: Network, trained: TaskRows, held_back: TaskRows) -> None:  # noqa: B027
        """Goes on after the training loop of each task. The default does nothing.

        It may correct the head on held-back rows, or measure the trained network, as EWC does.
        Gradients are on, and the network is in evaluation mode.

        Args:
            network: The student, which may be changed in place.
            trained: The rows that the loop trained on.
            held_back: The rows that `hold_back` chose.
        """

    def conclude(self, head: Head, features: Tensor, targets: Tensor) -> None:  # noqa: B027
        """Adjusts the head to the final features, after `second_stage`. The default does nothing.

        Args:
            head: The student's head, which may be changed in place.
            features: The trained backbone's features of the task's images and the exemplars.
            targets: Each row's class, as an index into the logits.
        """

    def make_predictor(self, features: Tensor, targets: Tensor, n_classes: int) -> Predictor | None:
        """Builds the rule by which the learner predicts, whenever the learner has changed.

        The rule serves `predict`, `decide`, `evaluate`, a run's accuracy and `export`. Detectors
        still get the head's logits.

        Args:
            features: The exemplars' features (n, d) under the current backbone.
            targets: Each exemplar's class, as an index into the logits.
            n_classes: How many logits there are.

        Returns:
            A function from features (n, d) to a score for each logit, of which the highest wins.
            The default is None, for the logits themselves.
        """
        return None

    def state_dict(self) -> dict[str, Any]:
        """Collects what the method keeps from step to step or from task to task.

        The state is saved with checkpoints and learners, and `undo` goes back to it.

        Returns:
            Tensors, arrays, numbers and text, in plain lists and dicts. The default is `{}`.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the method's state. A method that writes `state_dict` must write this too.

        Args:
            state: A copy of what `state_dict` returned.

        Raises:
            TypeError: There is a state, and the subclass has not written this method.
        """
        if state:
            raise TypeError(f"{type(self).__name__} has a state_dict, and no load_state_dict")
