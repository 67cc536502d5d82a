"""Fine-tuning on each task alone, the lower bound of continual learning."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.training.methods.base import Method, Step, register_method
from ucl_fast.training.task_rows import TaskRows


@register_method("finetune")
@dataclass(frozen=True)
class Finetune(Method):
    """Trains on the task's own rows with the cross-entropy, and does nothing against forgetting.

    The learner still keeps exemplars, so that detectors are fitted as for any other method.
    """

    needs_teacher = False

    def hold_back(self, rows: TaskRows, generator: torch.Generator) -> Tensor:
        return rows.is_exemplar

    def loss(self, step: Step) -> Tensor:
        return F.cross_entropy(step.head(step.features), step.targets)
