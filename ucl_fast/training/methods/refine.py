"""A method that trains general features by rotation prediction, under a head of class means."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.models.heads import CosineHead, Head
from ucl_fast.models.network import Network
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.models.resnet import Descriptor, resnet32
from ucl_fast.ops.inputs import check_real
from ucl_fast.training.methods.base import Method, Step, Views, register_method

_ROTATIONS = 4
_SCALE = 10.0  # turns the training head's cosines into logits
_LATER_RATE = 0.2  # the share of the learning rate that tasks after the first use
_IMPRINTED = 32  # how many of a class's images its training weights start from


@register_method("refine")
@dataclass(frozen=True)
class Refine(Method):
    """Trains the backbone to tell each class and its rotations apart, then refits the head.

    Rotations are labels that are right even where the pseudo labels are not. The features are 1,280
    values from three of ResNet-32's blocks, and the head is a `PrototypeHead`.

    Args:
        turned: How many images rotated by 90, 180 or 270 degrees join a batch, as a share of it.
        base_weight: Weights the features' drift from the teacher's, as in `lucir_loss`.

    Raises:
        ValueError: An argument is negative, or `turned` is above 3.
    """

    needs_images = True
    clusterer = "neighbours"
    detector = "mean_and_neighbour"
    turned: float = 0.375
    base_weight: float = 2.0

    def __post_init__(self) -> None:
        check_real(self.base_weight, "base_weight", zero=True)
        if check_real(self.turned, "turned", zero=True) > 3:
            raise ValueError(f"turned is {self.turned}; expected at most 3")

    def make_head(self) -> Head:
        return PrototypeHead()

    def make_resnet(self, channels: int, seed: int, mirrored: bool) -> nn.Module:
        return Descriptor(resnet32(in_channels=channels, final_relu=False, seed=seed), mirrored)

    def make_optimiser(
        self,
        parameters: list[nn.Parameter],
        lr: Any,
        momentum: float,
        weight_decay: float,
        task: int,
    ) -> torch.optim.Optimizer:
        rate = lr if task == 1 else lr * _LATER_RATE
        return super().make_optimiser(parameters, rate, momentum, weight_decay, task)

    def trainee(
        self, student: Network, images: Tensor, targets: Tensor, generator: torch.Generator
    ) -> Network:
        # The backbone trains under a head for this task alone, with a logit for each rotation.
        encoder, n_logits = student.encoder.narrow(), _ROTATIONS * sum(student.head.task_sizes)
        features = encoder.extract(images[:1])
        head = CosineHead()
        head.grow(features, targets.new_tensor([n_logits - 1]), generator)
        head.scale = nn.Parameter(features.new_tensor(_SCALE), requires_grad=False)
        if len(student.head.task_sizes) > 1:
            weights = head.blocks[0].data.view(-1, _ROTATIONS, features.shape[1])
            for label in targets.unique().tolist():
                examples = images[targets == label][:_IMPRINTED]
                features = encoder.extract(
                    torch.cat([_rotate(examples, k) for k in range(_ROTATIONS)])
                )
                sums = F.normalize(features).unflatten(0, (_ROTATIONS, -1)).sum(1)
                weights[label] = F.normalize(sums)
        return Network(encoder, head)

    def draw_views(
        self, draw: Callable[[], Tensor], targets: Tensor, generator: torch.Generator
    ) -> Views:
        x = draw()
        count = int(len(x) * self.turned / 3)
        parts = [slice(None), *(slice(k * count, (k + 1) * count) for k in range(3))]
        images = torch.cat([_rotate(x[rows], k) for k, rows in enumerate(parts)])
        labels = torch.cat([_ROTATIONS * targets[rows] + k for k, rows in enumerate(parts)])
        images = images.contiguous(memory_format=torch.channels_last)
        return Views(student=images, targets=labels, teacher=x)

    def loss(self, step: Step) -> Tensor:
        n_old = sum(step.teacher_head.task_sizes)
        n_new = sum(step.head.task_sizes) // _ROTATIONS - n_old
        upright = step.features[: len(step.teacher_features)]
        drift = 1 - F.cosine_similarity(upright, step.teacher_features).mean()
        weight = self.base_weight * math.sqrt(n_old / n_new)
        return F.cross_entropy(step.head(step.features), step.targets) + weight * drift

    def conclude(self, head: Head, features: Tensor, targets: Tensor) -> None:
        assert isinstance(head, PrototypeHead)
        head.refit(features, targets)


def _rotate(images: Tensor, quarters: int) -> Tensor:
    """Rotates images by quarter turns. An oblong image is stretched back to its shape."""
    turned = images.rot90(quarters, (2, 3)) if quarters else images
    if turned.shape == images.shape:
        return turned
    height, width = images.shape[2:]
    rows, columns = (torch.arange(size, device=images.device) for size in (height, width))
    return turned[:, :, rows * width // height][:, :, :, columns * height // width]
