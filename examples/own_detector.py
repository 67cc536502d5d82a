"""Defines a detector of your own, which this command scores on a finished run:

ucl-fast evaluate RUN --data DATA --detector examples/own_detector.py:Margin
"""

from torch import Tensor

import ucl_fast as uf


class Margin(uf.detectors.LogitsDetector):
    """An image is novel if its two largest logits are close."""

    def score_rows(self, logits: Tensor) -> Tensor:
        best, second = logits.topk(2).values.unbind(1)
        return second - best
