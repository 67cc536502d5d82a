"""iCaRL: "Incremental Classifier and Representation Learning" (Rebuffi et al. 2017)."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.models.heads import Head
from ucl_fast.training.methods.base import Method, Predictor, Step, register_method


@register_method("icarl")
@dataclass(frozen=True)
class ICaRL(Method):
    """Trains one sigmoid a class, and predicts the class with the nearest mean of exemplars.

    The target of an old class's sigmoid is the teacher's output, and that of a new class's is 1 for
    its own rows and 0 for others. The binary cross-entropies are summed over the classes.
    So in a task with new classes, a row of an old class is trained without its label.

    The head only trains the features and feeds the detectors, so `learner.predict` may differ from
    the largest logit of `learner.model`. Every class needs an exemplar.
    """

    def first_loss(self, features: Tensor, head: Head, targets: Tensor) -> Tensor:
        logits = head(features)
        return _sigmoid_loss(logits, logits[:, :0], targets)

    def loss(self, step: Step) -> Tensor:
        teacher_logits = step.teacher_head(step.teacher_features)
        return _sigmoid_loss(step.head(step.features), teacher_logits, step.targets)

    def make_predictor(self, features: Tensor, targets: Tensor, n_classes: int) -> Predictor:
        if len(targets.unique()) < n_classes:
            raise ValueError(
                "icarl predicts by each class's exemplars, and a class would have none; raise "
                "memory, or drop that class"
            )
        sums = F.one_hot(targets, n_classes).to(features.dtype).T @ F.normalize(features)
        return functools.partial(_cosines, F.normalize(sums))


def _sigmoid_loss(logits: Tensor, teacher_logits: Tensor, targets: Tensor) -> Tensor:
    """Returns the mean over rows of the binary cross-entropies' sum over classes."""
    new_classes = torch.arange(teacher_logits.shape[1], logits.shape[1], device=logits.device)
    is_own = (targets[:, None] == new_classes).to(logits.dtype)
    wanted = torch.cat([teacher_logits.detach().sigmoid(), is_own], dim=1)
    return F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum") / len(logits)


def _cosines(unit_means: Tensor, features: Tensor) -> Tensor:
    """Returns each row's cosine with each mean. The largest marks the nearest unit vector."""
    return F.normalize(features) @ unit_means.T
