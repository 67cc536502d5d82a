"""Implements task confidence, and a variant with aligned weight norms.

The paper is He and Zhu, "Out-Of-Distribution Detection In Unsupervised Continual Learning" (2022):
https://arxiv.org/abs/2204.05462

The formula is reconstructed from the abstract. Each logit is divided by the length of its class's
weights. With s the softmax of the result, and H the normalised entropy within the task that has the
largest entry, the score is:

    -max s / (H + 1e-5)
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.logits import LogitsDetector
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.inputs import Array
from ucl_fast.ops.task_confidence import task_confidence, task_mean_norms


@register("task_confidence")
class TaskConfidence(LogitsDetector):
    """Scores logits by minus their task confidence, as `ucl_fast.task_confidence` computes it.

    A learner's model needs no further argument. Another model needs `task_sizes`, and `head` or
    `weight_norms`.

    The paper is He and Zhu 2022: https://arxiv.org/abs/2204.05462

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        task_sizes: The number of classes in each task, in the order of the logits.
        head: The last layer, whose `weight` is (classes, d) and is read at each call.
        weight_norms: In place of `head`, the length of each class's weights. Give ones for a cosine
            head.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: Both `head` and `weight_norms` are given.
    """

    _needs = Needs.SOFTMAX | Needs.LEVEL  # Each logit is divided by a norm of its own.

    def __init__(
        self,
        model: Model | None,
        *,
        task_sizes: Sequence[int] | None = None,
        head: nn.Module | None = None,
        weight_norms: Array | None = None,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(model, dtype=dtype, backend=backend)
        if head is not None and weight_norms is not None:
            raise ValueError("head and weight_norms were both given; expected one of them")
        self.task_sizes, self.head, self.weight_norms = task_sizes, head, weight_norms

    def score_rows(self, logits: Tensor) -> Tensor:
        head: Any = getattr(self.model, "head", None) if self.head is None else self.head
        sizes = getattr(head, "task_sizes", None) if self.task_sizes is None else self.task_sizes
        if sizes is None:
            raise ValueError("task_sizes is None; expected the number of classes in each task")
        if self.weight_norms is not None:
            norms = self.weight_norms
        elif hasattr(head, "weight_norms"):
            norms = head.weight_norms()
        elif hasattr(head, "weight"):
            norms = torch.linalg.vector_norm(head.weight.detach().float(), dim=1)
        else:
            raise ValueError("head is None; expected the model's last layer, or weight_norms")
        norms = self._divisors(norms, sizes)
        confidence = task_confidence(logits, norms, sizes, dtype=self.dtype, backend=self.backend)
        return torch.neg(confidence)

    def _divisors(self, norms: Array, sizes: Sequence[int]) -> Array:
        """Returns what each logit is divided by, given the length of each class's weights."""
        return norms


@register("aligned_confidence")
class AlignedConfidence(TaskConfidence):
    """Scores as `TaskConfidence` does, but divides each logit by its task's mean weight length.

    That evens out the tasks, and leaves the classes within a task as they are. It has the higher
    AUROC of the two on CIFAR-100.

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        task_sizes: The number of classes in each task, in the order of the logits.
        head: The last layer, whose `weight` is (classes, d) and is read at each call.
        weight_norms: In place of `head`, the length of each class's weights. Give ones for a cosine
            head.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Raises:
        ValueError: Both `head` and `weight_norms` are given.
    """

    def _divisors(self, norms: Array, sizes: Sequence[int]) -> Array:
        return task_mean_norms(norms, sizes)
