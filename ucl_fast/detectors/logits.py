"""Detectors that read the logits alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors.core.base import LogitsDetector
from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.models import Model
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.backends import Backend
from ucl_fast.ops.generalised_entropy import generalised_entropy
from ucl_fast.ops.inputs import Array, check_count, check_real
from ucl_fast.ops.scores import energy, max_softmax, score_logits
from ucl_fast.ops.task_confidence import task_confidence, task_means


class _Tempered(LogitsDetector):
    def __init__(
        self,
        model: Model | None,
        t: float = 1.0,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(model, dtype=dtype, backend=backend)
        self.t = check_real(float(t) if isinstance(t, Tensor) else t, "t")

    @classmethod
    def score(cls, logits: Array, t: float = 1.0) -> Array:
        """The outlier scores of `logits`, with no detector to set up."""
        return cls(None, t)._score_once(logits)


@register("max_softmax")
class MaxSoftmax(_Tempered):
    """Minus the largest softmax probability at temperature `t` (Hendrycks and Gimpel 2017)."""

    _needs = Needs.SOFTMAX

    def score_rows(self, logits: Tensor) -> Tensor:
        confidence = max_softmax(logits, temperature=self.t, dtype=self.dtype, backend=self.backend)
        return torch.neg(confidence)


@register("energy", t=1000.0)  # the paper's setting
@register("energy_t1")
class EnergyBased(_Tempered):
    """The energy, -t * logsumexp(logits / t) (Liu et al. 2020)."""

    _needs = Needs.ENERGY

    def score_rows(self, logits: Tensor) -> Tensor:
        scores: Tensor = energy(logits, temperature=self.t, dtype=self.dtype, backend=self.backend)
        return scores


class _Plain(LogitsDetector):
    @classmethod
    def score(cls, logits: Array) -> Array:
        """The outlier scores of `logits`, with no detector to set up."""
        return cls(None)._score_once(logits)

    def _named_score(self, logits: Tensor, name: str) -> Tensor:
        scores: Tensor = score_logits(logits, [name], dtype=self.dtype, backend=self.backend)[name]
        return scores


@register("max_logit")
class MaxLogit(_Plain):
    """Minus the largest logit (Hendrycks et al. 2022)."""

    _needs = Needs.ENERGY

    def score_rows(self, logits: Tensor) -> Tensor:
        return -self._named_score(logits, "max_logit")


@register("entropy")
class Entropy(_Plain):
    """The entropy of the softmax, in nats."""

    _needs = Needs.SOFTMAX

    def score_rows(self, logits: Tensor) -> Tensor:
        return self._named_score(logits, "entropy")


@register("gen")
class GEN(LogitsDetector):
    """Generalised entropy (Liu et al. 2023): the mean of (p (1 - p))^gamma over the `M` largest
    probabilities, or over all. As in pytorch-ood, p is kept within [1e-7, 1 - 1e-7]."""

    hyperparameter_space = {  # noqa: RUF012
        "gamma": [0.01, 0.1, 0.5, 1, 2, 5, 10],
        "M": [10, 50, 100, 200, 500, 1000],
    }
    _needs = Needs.SOFTMAX

    def __init__(
        self,
        model: Model | None,
        gamma: float = 0.1,
        M: int | None = None,
        *,
        dtype: Any = None,
        backend: Backend | None = None,
    ) -> None:
        super().__init__(model, dtype=dtype, backend=backend)
        self.gamma, self.M = check_real(gamma, "gamma"), None if M is None else check_count(M, "M")

    @classmethod
    def score(cls, logits: Array, gamma: float = 0.1, M: int | None = None) -> Array:
        """The outlier scores of `logits`, with no detector to set up."""
        return cls(None, gamma, M)._score_once(logits)

    def score_rows(self, logits: Tensor) -> Tensor:
        scores: Tensor = generalised_entropy(
            logits, gamma=self.gamma, top=self.M, dtype=self.dtype, backend=self.backend
        )
        return scores


@register("task_confidence")
class TaskConfidence(LogitsDetector):
    """Minus He and Zhu's task confidence; see `ucl_fast.task_confidence`.

    A learner's model needs no further argument. For another model:

    Args:
        task_sizes: The number of classes in each task, in the order of the logits.
        head: The last layer, whose `weight` is (classes, d) and is read at each call.
        weight_norms: In place of `head`, the length of each class's weights: ones for a cosine
            head.
    """

    _needs = Needs.SOFTMAX | Needs.LEVEL  # each logit is divided by a norm of its own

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
        return norms


@register("aligned_confidence")
class AlignedConfidence(TaskConfidence):
    """Task confidence with each logit divided by the mean length of its task's weights.

    That evens out the tasks and leaves the classes within one as they are. It takes the arguments
    of `TaskConfidence`, and has the higher AUROC on CIFAR-100.
    """

    def _divisors(self, norms: Array, sizes: Sequence[int]) -> Array:
        return task_means(norms, sizes)
