"""Provides post-hoc novelty detectors, whose scores are higher for more novel inputs.

Each method has a file of its own, with its paper and its formula. What they share is in `core`.
"""

import importlib
import inspect
import pkgutil

from ucl_fast.detectors.adapters.openood import as_openood as as_openood
from ucl_fast.detectors.adapters.pytorch_ood import NoModelError as NoModelError
from ucl_fast.detectors.adapters.pytorch_ood import NotFittedError as NotFittedError
from ucl_fast.detectors.adascale import AdaSCALE as AdaSCALE
from ucl_fast.detectors.ash import ASH as ASH
from ucl_fast.detectors.core.base import Detector as Detector
from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector as FeatureMapsDetector
from ucl_fast.detectors.core.features import FeaturesDetector as FeaturesDetector
from ucl_fast.detectors.core.for_model import ForModel as ForModel
from ucl_fast.detectors.core.logits import LogitsDetector as LogitsDetector
from ucl_fast.detectors.core.registry import register as register
from ucl_fast.detectors.core.shared_pass import predict_together as predict_together
from ucl_fast.detectors.dice import DICE as DICE
from ucl_fast.detectors.energy import EnergyBased as EnergyBased
from ucl_fast.detectors.entropy import Entropy as Entropy
from ucl_fast.detectors.fdbd import fDBD as fDBD
from ucl_fast.detectors.gen import GEN as GEN
from ucl_fast.detectors.gmm import GMM as GMM
from ucl_fast.detectors.kl_matching import KLMatching as KLMatching
from ucl_fast.detectors.knn import KNN as KNN
from ucl_fast.detectors.local_contrast import LocalContrast as LocalContrast
from ucl_fast.detectors.lts import LTS as LTS
from ucl_fast.detectors.mahalanobis import Mahalanobis as Mahalanobis
from ucl_fast.detectors.mahalanobis_pp import MahalanobisPlusPlus as MahalanobisPlusPlus
from ucl_fast.detectors.mahalanobis_pp import RMDPlusPlus as RMDPlusPlus
from ucl_fast.detectors.max_logit import MaxLogit as MaxLogit
from ucl_fast.detectors.max_softmax import MaxSoftmax as MaxSoftmax
from ucl_fast.detectors.mcm import MCM as MCM
from ucl_fast.detectors.mean_and_neighbour import MeanAndNeighbour as MeanAndNeighbour
from ucl_fast.detectors.nci import NCI as NCI
from ucl_fast.detectors.nearest_mean import NearestMean as NearestMean
from ucl_fast.detectors.nnguide import NNGuide as NNGuide
from ucl_fast.detectors.odin import ODIN as ODIN
from ucl_fast.detectors.openmax import OpenMax as OpenMax
from ucl_fast.detectors.pnml import PNML as PNML
from ucl_fast.detectors.rankfeat import RankFeat as RankFeat
from ucl_fast.detectors.react import ReAct as ReAct
from ucl_fast.detectors.relative_logit import RelativeLogit as RelativeLogit
from ucl_fast.detectors.rmd import RMD as RMD
from ucl_fast.detectors.scale import SCALE as SCALE
from ucl_fast.detectors.she import SHE as SHE
from ucl_fast.detectors.task_confidence import AlignedConfidence as AlignedConfidence
from ucl_fast.detectors.task_confidence import TaskConfidence as TaskConfidence
from ucl_fast.detectors.temperature_scaling import TemperatureScaling as TemperatureScaling
from ucl_fast.detectors.vim import ViM as ViM
from ucl_fast.detectors.vra import VRA as VRA
from ucl_fast.detectors.weighted_ebo import WeightedEBO as WeightedEBO

# The imports above are the list of exports.
__all__ = sorted(
    name
    for name, value in globals().items()
    if not name.startswith("_") and not inspect.ismodule(value)
)

# Importing every file runs its `register` decorators, so a new detector has its name at once.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
