"""BiC: "Large Scale Incremental Learning" (Wu et al. 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.models.heads import LinearHead
from ucl_fast.models.network import Network
from ucl_fast.ops.inputs import check_real
from ucl_fast.training.methods.base import register_method
from ucl_fast.training.methods.distill import Distill
from ucl_fast.training.task_rows import TaskRows

# PyCIL's weight decay on the correction. It keeps the fit finite where the rows are separable.
_DECAY = 2e-4


@register_method("bic")
@dataclass(frozen=True)
class BiasCorrection(Distill):
    """Trains as `Distill` does, then fits alpha * z + beta for the new classes' logits z.

    The two numbers minimise the cross-entropy on rows that were held back from training, equally
    many of each class. They are then folded into the head's weights, so the model stays linear.
    An old class holds back at most half of its exemplars, so with only a few the fit is unsteady.

    Args:
        temperature: Softens the teacher's and the student's softmax.
        validation: The share of an old class's exemplars that is held back, and at least one row.

    Raises:
        ValueError: `validation` is not between 0 and 1.
    """

    validation: float = 0.1

    def __post_init__(self) -> None:
        if check_real(self.validation, "validation") >= 1:
            raise ValueError(f"validation is {self.validation}; expected a share between 0 and 1")

    def hold_back(self, rows: TaskRows, generator: torch.Generator) -> Tensor:
        targets, n_old = rows.targets.cpu(), rows.n_old
        is_held, sizes = torch.zeros(len(rows), dtype=torch.bool), targets.bincount()
        if not 0 < n_old < len(sizes):
            return is_held
        count = max(1, int(self.validation * int(rows.is_exemplar.sum()) / n_old))
        order = torch.randperm(len(rows), generator=generator)
        for label, size in enumerate(sizes.tolist()):
            is_held[order[targets[order] == label][: min(count, size // 2)]] = True
        if len((targets[is_held] < n_old).unique()) < 2:
            raise ValueError(
                "bic holds back rows of old and of new classes, and needs two rows of a class for "
                "that; raise memory, or give more rows"
            )
        return is_held

    def second_stage(self, network: Network, trained: TaskRows, held_back: TaskRows) -> None:
        assert isinstance(network.head, LinearHead)
        if len(held_back):
            logits, targets = held_back.logits(network).cpu(), held_back.targets.cpu()
            network.head.rescale_latest_task(*fit_correction(logits, targets, held_back.n_old))


def fit_correction(logits: Tensor, targets: Tensor, n_old: int) -> tuple[float, float]:
    """Returns the alpha and beta for the logits from `n_old` on that minimise the cross-entropy.

    Alpha is fitted as a logarithm, so that it cannot turn the order of the new classes round.
    """
    old, new = logits[:, :n_old].double(), logits[:, n_old:].double()
    unknowns = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([unknowns], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        corrected = torch.cat([old, unknowns[0].exp() * new + unknowns[1]], dim=1)
        total = F.cross_entropy(corrected, targets) + _DECAY / 2 * unknowns.square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    log_alpha, beta = unknowns.detach()
    return float(log_alpha.exp()), float(beta)
