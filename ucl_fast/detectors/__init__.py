"""Post-hoc novelty detectors. Higher scores mean more novel."""

from ucl_fast.detectors.base import Detector, FeaturesDetector, LogitsDetector
from ucl_fast.detectors.logits import EnergyBased, Entropy, MaxLogit, MaxSoftmax, TaskConfidence
from ucl_fast.detectors.odin import ODIN
from ucl_fast.detectors.pytorch_ood import NoModelError, NotFittedError

__all__ = [
    "ODIN",
    "Detector",
    "EnergyBased",
    "Entropy",
    "FeaturesDetector",
    "LogitsDetector",
    "MaxLogit",
    "MaxSoftmax",
    "NoModelError",
    "NotFittedError",
    "TaskConfidence",
]
