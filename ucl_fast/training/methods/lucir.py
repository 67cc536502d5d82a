"""LUCIR: "Learning a Unified Classifier Incrementally via Rebalancing" (Hou et al. 2019)."""

from dataclasses import dataclass

from torch import Tensor, nn

from ucl_fast.models.heads import CosineHead, Head
from ucl_fast.models.resnet import resnet32
from ucl_fast.training.losses import lucir_loss
from ucl_fast.training.methods.base import Method, Step, register_method


@register_method("lucir")
@dataclass(frozen=True)
class Lucir(Method):
    """Trains a cosine head with `lucir_loss`, on a ResNet-32 without its last ReLU.

    Args:
        base_weight: Weights the features' drift from the teacher's.
        margin: How far an old image's own cosine must lead those of new classes.
        n_rivals: How many of the highest new-class cosines the margin applies to.
    """

    base_weight: float = 5.0
    margin: float = 0.5
    n_rivals: int = 2

    def make_head(self) -> Head:
        return CosineHead()

    def make_resnet(self, channels: int, seed: int, mirrored: bool) -> nn.Module:
        # Without the last ReLU, the cosine head sees features of both signs.
        return resnet32(in_channels=channels, final_relu=False, seed=seed)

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
