"""Knowledge distillation with exemplars, the baseline of He and Zhu's paper."""

from dataclasses import dataclass

from torch import Tensor

from ucl_fast.training.losses import distill_loss
from ucl_fast.training.methods.base import Method, Step, register_method


@register_method("distill")
@dataclass(frozen=True)
class Distill(Method):
    """Trains a linear head with `distill_loss`, as He and Zhu's baseline does.

    Args:
        temperature: Softens the teacher's and the student's softmax.
    """

    temperature: float = 2.0

    def loss(self, step: Step) -> Tensor:
        return distill_loss(
            step.head(step.features),
            step.teacher_head(step.teacher_features),
            step.targets,
            temperature=self.temperature,
        )
