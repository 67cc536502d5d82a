"""LUCIR (Hou et al. 2019)."""

from dataclasses import dataclass

from torch import Tensor

from ucl_fast.models.heads import CosineHead, Head
from ucl_fast.training.losses import lucir_loss
from ucl_fast.training.methods.base import Method, Step, register_method


@register_method("lucir")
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
