"""Implements the energy score.

The paper is Liu et al., "Energy-based Out-of-distribution Detection" (NeurIPS 2020):
https://proceedings.neurips.cc/paper/2020/file/f5496252609c43eb8a3d147ab9b9c006-Paper.pdf

For logits z and a temperature t, the score is:

    -t * logsumexp(z / t)
"""

from torch import Tensor

from ucl_fast.detectors.core.logit_checks import Needs
from ucl_fast.detectors.core.logits import TemperatureDetector
from ucl_fast.detectors.core.registry import register
from ucl_fast.ops.scores import energy


@register("energy", t=1000.0)  # Runs use this temperature, as He and Zhu's protocol does.
@register("energy_t1")
class EnergyBased(TemperatureDetector):
    """Scores logits by their energy, -t * logsumexp(logits / t).

    The name "energy_t1" gives the usual energy. The name "energy" gives t = 1000, where the score
    is nearly the mean logit, and close to chance on a learner's heads.

    The paper is Liu et al. 2020:
    https://proceedings.neurips.cc/paper/2020/file/f5496252609c43eb8a3d147ab9b9c006-Paper.pdf

    Args:
        model: Maps inputs to logits. It may be None if only `predict_logits` is called.
        t: The temperature.
        dtype: The dtype of the scores, as for the operations.
        backend: The backend that runs the operations, or None for the default.

    Examples:
        >>> import torch
        >>> from ucl_fast.detectors import EnergyBased
        >>> detector = EnergyBased(None)
        >>> detector.predict_logits(torch.tensor([[3.0, 0.0], [1.0, -1.0]]))
        tensor([-3.0486, -1.1269])
    """

    _needs = Needs.ENERGY

    def score_rows(self, logits: Tensor) -> Tensor:
        scores: Tensor = energy(logits, temperature=self.t, dtype=self.dtype, backend=self.backend)
        return scores
