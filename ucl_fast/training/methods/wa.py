"""WA: "Maintaining Discrimination and Fairness in Class Incremental Learning" (Zhao et al.)."""

from dataclasses import dataclass

from ucl_fast.models.heads import LinearHead
from ucl_fast.models.network import Network
from ucl_fast.training.methods.base import register_method
from ucl_fast.training.methods.distill import Distill
from ucl_fast.training.task_rows import TaskRows


@register_method("wa")
@dataclass(frozen=True)
class WeightAligning(Distill):
    """Trains as `Distill` does, then scales the new classes' logits to the old ones' level.

    The factor is the mean norm of the old classes' weights over that of the new classes'. As in
    PyCIL, and unlike in the paper, the weights are not clipped at zero during training.

    After brief training or a task of few classes, the new weights may be the shorter ones. The
    factor is then above 1, which favours the new classes, and accuracy may fall below `Distill`'s.

    Args:
        temperature: Softens the teacher's and the student's softmax.
    """

    def second_stage(self, network: Network, trained: TaskRows, held_back: TaskRows) -> None:
        head, n_old = network.head, trained.n_old
        assert isinstance(head, LinearHead)
        if 0 < n_old < len(norms := head.weight_norms()):
            head.rescale_latest_task(norms[:n_old].mean() / norms[n_old:].mean(), 0.0)
