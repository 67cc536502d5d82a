"""DER++: "Dark Experience for General Continual Learning" (Buzzega et al. 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.models.network import Network
from ucl_fast.ops.inputs import check_real
from ucl_fast.training.methods.base import Method, Step, register_method
from ucl_fast.training.task_rows import TaskRows


@register_method("der")
@dataclass(frozen=True)
class DarkExperienceReplay(Method):
    """Replays each exemplar with its label and with the logits that it had when it was stored.

    The loss is the new rows' mean cross-entropy, plus `alpha` times the exemplars' mean squared
    error against their stored logits, plus `beta` times the exemplars' mean cross-entropy.

    The paper samples its buffer from a stream. Here the exemplars are chosen by herding, as for the
    other methods, and their logits are those of the model at the end of their task. So only the
    classes that were known by then have a stored logit. Exemplars are shuffled in with the new
    rows, and get no batches of their own. Each rank takes the three means over its own part of a
    batch, so the loss depends a little on the number of ranks.

    Args:
        alpha: Weights the squared error against the stored logits.
        beta: Weights the exemplars' cross-entropy.

    Raises:
        ValueError: A weight is negative.
    """

    needs_teacher = False
    alpha: float = 0.1
    beta: float = 1.0

    def __post_init__(self) -> None:
        check_real(self.alpha, "alpha", zero=True)
        check_real(self.beta, "beta", zero=True)

    def exemplar_fields(self, network: Network, exemplars: TaskRows) -> dict[str, Tensor]:
        logits = exemplars.logits(network)
        return {"logits": logits, "has_logit": torch.ones_like(logits, dtype=torch.bool)}

    def loss(self, step: Step) -> Tensor:
        logits = step.head(step.features)
        losses = F.cross_entropy(logits, step.targets, reduction="none")
        total = _mean(losses, ~step.is_exemplar) + self.beta * _mean(losses, step.is_exemplar)
        if not step.fields:  # the learner keeps no exemplars
            return total
        stored = step.fields["logits"]
        errors = (logits[:, : stored.shape[1]] - stored).square()
        return total + self.alpha * _mean(errors, step.fields["has_logit"])


def _mean(values: Tensor, counts: Tensor) -> Tensor:
    """Returns the mean of the values that count, or 0 if none does, without waiting for a GPU."""
    return (values * counts).sum() / counts.sum().clamp_min(1)
