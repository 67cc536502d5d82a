"""Training on more rows of known classes, for which the methods' own losses are not defined."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.training.methods.base import Method, Step, Views

# Most of the rows are exemplars, which the method's full learning rate would overfit.
_RATE = 0.1


@dataclass(frozen=True)
class Revision(Method):
    """Wraps a method for a task with no new class.

    The loss is the method's first-task loss plus the features' drift from the teacher's.
    """

    method: Method

    def make_optimiser(
        self, parameters: list[nn.Parameter], lr: Any, *rest: Any, **named: Any
    ) -> torch.optim.Optimizer:
        return self.method.make_optimiser(parameters, lr * _RATE, *rest, **named)

    def draw_views(
        self, draw: Callable[[], Tensor], targets: Tensor, generator: torch.Generator
    ) -> Views:
        return self.method.draw_views(draw, targets, generator)

    def loss(self, step: Step) -> Tensor:
        same_images = step.features[: len(step.teacher_features)]
        drift = 1 - F.cosine_similarity(same_images, step.teacher_features).mean()
        return self.method.first_loss(step.features, step.head, step.targets) + drift
