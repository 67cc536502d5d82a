"""Our own method: general features, a wide descriptor, and a head of statistics."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.models.heads import CosineHead, Head
from ucl_fast.models.network import Network
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.ops.inputs import check_real
from ucl_fast.training.methods.base import Method, Step, register_method

_TURNS = 4
_SCALE = 10.0
_IMPRINTED = 32  # images of a class that its training weights start from


@register_method("refine")
@dataclass(frozen=True)
class Refine(Method):
    """Trains the backbone to tell each class and its rotations apart, then refits the head.

    Rotations are labels that are right even where the pseudo labels are not.

    Args:
        turned: Images rotated by 90, 180 or 270 degrees, added to a batch as this share of it.
        base_weight: Of the features' drift from the teacher's, as in `lucir_loss`.
    """

    needs_images = True
    final_relu = False
    wide = True
    later_lr = 0.2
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

    def trainee(
        self, student: Network, images: Tensor, targets: Tensor, generator: torch.Generator
    ) -> Network:
        """The same backbone under a head for this task alone, with four logits a class."""
        encoder, n_logits = student.encoder.narrow(), _TURNS * sum(student.head.task_sizes)
        features = encoder.extract(images[:1])
        head = CosineHead()
        head.grow(features, targets.new_tensor([n_logits - 1]), generator)
        head.scale = nn.Parameter(features.new_tensor(_SCALE), requires_grad=False)
        if len(student.head.task_sizes) > 1:
            weights = head.blocks[0].data.view(-1, _TURNS, features.shape[1])
            for label in targets.unique().tolist():
                own = images[targets == label][:_IMPRINTED]
                features = encoder.extract(torch.cat([_turn(own, k) for k in range(_TURNS)]))
                sums = F.normalize(features).unflatten(0, (_TURNS, -1)).sum(1)
                weights[label] = F.normalize(sums)
        return Network(encoder, head)

    def views(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        count = int(len(x) * self.turned / 3)
        parts = [slice(None), *(slice(k * count, (k + 1) * count) for k in range(3))]
        images = torch.cat([_turn(x[rows], k) for k, rows in enumerate(parts)])
        labels = torch.cat([_TURNS * targets[rows] + k for k, rows in enumerate(parts)])
        return images.contiguous(memory_format=torch.channels_last), labels

    def loss(self, step: Step) -> Tensor:
        n_old = sum(step.teacher_head.task_sizes)
        n_new = sum(step.head.task_sizes) // _TURNS - n_old
        upright = step.features[: len(step.teacher_features)]
        drift = 1 - F.cosine_similarity(upright, step.teacher_features).mean()
        weight = self.base_weight * math.sqrt(n_old / n_new)
        return F.cross_entropy(step.head(step.features), step.targets) + weight * drift

    def conclude(self, head: Head, features: Tensor, targets: Tensor) -> None:
        assert isinstance(head, PrototypeHead)
        head.refit(features, targets)


def _turn(images: Tensor, quarters: int) -> Tensor:
    """An oblong image is stretched back to its shape."""
    turned = images.rot90(quarters, (2, 3)) if quarters else images
    if turned.shape == images.shape:
        return turned
    height, width = images.shape[2:]
    rows, columns = (torch.arange(size, device=images.device) for size in (height, width))
    return turned[:, :, rows * width // height][:, :, :, columns * height // width]
