"""Offers two of pytorch-ood's detectors to a finished run. It needs `pip install pytorch-ood`.

ucl-fast evaluate RUN --data DATA --detector examples/pytorch_ood_detectors.py:odin
"""

from pytorch_ood.detector import KNN, ODIN
from torch import nn


def odin(model: nn.Module) -> ODIN:
    """Is called with each step's model, which ODIN takes gradients through."""
    return ODIN(model, eps=0.001, temperature=1000)


def knn(model: nn.Module) -> KNN:
    """Returns a detector that needs fitting, so it is fitted on each step's exemplars."""
    return KNN(model.encoder, k=5)
