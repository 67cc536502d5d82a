"""Post-hoc novelty detectors. Higher scores mean more novel."""

import importlib
import pkgutil

from ucl_fast.detectors.adapters.openood import as_openood
from ucl_fast.detectors.adapters.pytorch_ood import NoModelError, NotFittedError
from ucl_fast.detectors.adascale import AdaSCALE
from ucl_fast.detectors.boundaries import NCI, SHE, fDBD
from ucl_fast.detectors.clipping import VRA, ReAct
from ucl_fast.detectors.core.base import Detector, FeaturesDetector, LogitsDetector
from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector
from ucl_fast.detectors.core.for_model import ForModel
from ucl_fast.detectors.core.registry import register
from ucl_fast.detectors.core.shared_pass import predict_together
from ucl_fast.detectors.dice import DICE
from ucl_fast.detectors.fitted_logits import KLMatching, TemperatureScaling, WeightedEBO
from ucl_fast.detectors.gaussian import RMD, Mahalanobis, MahalanobisPlusPlus, RMDPlusPlus
from ucl_fast.detectors.local import LocalContrast
from ucl_fast.detectors.logits import (
    GEN,
    AlignedConfidence,
    EnergyBased,
    Entropy,
    MaxLogit,
    MaxSoftmax,
    TaskConfidence,
)
from ucl_fast.detectors.mixture import GMM
from ucl_fast.detectors.neighbours import KNN, NearestMean
from ucl_fast.detectors.odin import ODIN
from ucl_fast.detectors.openmax import OpenMax
from ucl_fast.detectors.rankfeat import RankFeat
from ucl_fast.detectors.relative import RelativeLogit
from ucl_fast.detectors.scaling import ASH, LTS, SCALE
from ucl_fast.detectors.similarities import MCM, NNGuide
from ucl_fast.detectors.subspaces import PNML, ViM
from ucl_fast.detectors.whitened import MeanAndNeighbour

__all__ = [
    "ASH",
    "DICE",
    "GEN",
    "GMM",
    "KNN",
    "LTS",
    "MCM",
    "NCI",
    "ODIN",
    "PNML",
    "RMD",
    "SCALE",
    "SHE",
    "VRA",
    "AdaSCALE",
    "AlignedConfidence",
    "Detector",
    "EnergyBased",
    "Entropy",
    "FeatureMapsDetector",
    "FeaturesDetector",
    "ForModel",
    "KLMatching",
    "LocalContrast",
    "LogitsDetector",
    "Mahalanobis",
    "MahalanobisPlusPlus",
    "MaxLogit",
    "MaxSoftmax",
    "MeanAndNeighbour",
    "NNGuide",
    "NearestMean",
    "NoModelError",
    "NotFittedError",
    "OpenMax",
    "RMDPlusPlus",
    "RankFeat",
    "ReAct",
    "RelativeLogit",
    "TaskConfidence",
    "TemperatureScaling",
    "ViM",
    "WeightedEBO",
    "as_openood",
    "fDBD",
    "predict_together",
    "register",
]

for _module in pkgutil.iter_modules(__path__):  # so that a new file's names are registered
    importlib.import_module(f"{__name__}.{_module.name}")
