"""The paper's baseline."""

from dataclasses import dataclass

from torch import Tensor

from ucl_fast.training.losses import distill_loss
from ucl_fast.training.methods.base import Method, Step, register_method


@register_method("distill")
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
