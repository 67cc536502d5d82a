"""Novelty detection and unsupervised continual learning on compiled kernels."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Run from a checkout, this folder hides the installed one, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from ucl_fast.ops.assign import assign
from ucl_fast.ops.herd import herd, herd_by_class
from ucl_fast.ops.inputs import InputWarning
from ucl_fast.ops.kmeans import EmptyClustersWarning, KMeansResult, kmeans
from ucl_fast.ops.neighbours import NeighbourBank, neighbours
from ucl_fast.ops.scores import energy, max_softmax, score_logits
from ucl_fast.ops.task_confidence import task_confidence

if TYPE_CHECKING:
    from ucl_fast import detectors
    from ucl_fast.cluster.kmeans import KMeans
    from ucl_fast.data.augment import CropFlip
    from ucl_fast.data.folders import ImageFolder, SkippedFilesWarning
    from ucl_fast.data.source import ImageArray
    from ucl_fast.data.tables import Table
    from ucl_fast.detectors.calibration import Calibrated, calibrate
    from ucl_fast.experiment.evaluation import evaluate
    from ucl_fast.experiment.protocol import run
    from ucl_fast.learning.discovery import Discovery
    from ucl_fast.learning.learner import LearnedTask, Learner
    from ucl_fast.learning.losses import distill_loss, lucir_loss
    from ucl_fast.learning.memory import ExemplarMemory
    from ucl_fast.learning.methods import Distill, Lucir, Method, Prototypes
    from ucl_fast.learning.refine import Refine
    from ucl_fast.learning.resnet import resnet32
    from ucl_fast.learning.scoring import Decisions
    from ucl_fast.metrics import forgetting, matched_accuracy, ood_metrics

# All but the operations loads on first use.
_LAZY = {
    "Calibrated": "detectors.calibration",
    "CropFlip": "data.augment",
    "Decisions": "learning.scoring",
    "Discovery": "learning.discovery",
    "Distill": "learning.methods",
    "ExemplarMemory": "learning.memory",
    "ImageArray": "data.source",
    "ImageFolder": "data.folders",
    "KMeans": "cluster.kmeans",
    "LearnedTask": "learning.learner",
    "Learner": "learning.learner",
    "Lucir": "learning.methods",
    "Method": "learning.methods",
    "Prototypes": "learning.methods",
    "Refine": "learning.refine",
    "SkippedFilesWarning": "data.folders",
    "Table": "data.tables",
    "calibrate": "detectors.calibration",
    "distill_loss": "learning.losses",
    "evaluate": "experiment.evaluation",
    "forgetting": "metrics",
    "lucir_loss": "learning.losses",
    "matched_accuracy": "metrics",
    "ood_metrics": "metrics",
    "resnet32": "learning.resnet",
    "run": "experiment.protocol",
}

__all__ = [
    "Calibrated",
    "CropFlip",
    "Decisions",
    "Discovery",
    "Distill",
    "EmptyClustersWarning",
    "ExemplarMemory",
    "ImageArray",
    "ImageFolder",
    "InputWarning",
    "KMeans",
    "KMeansResult",
    "LearnedTask",
    "Learner",
    "Lucir",
    "Method",
    "NeighbourBank",
    "Prototypes",
    "Refine",
    "SkippedFilesWarning",
    "Table",
    "assign",
    "calibrate",
    "detectors",
    "distill_loss",
    "energy",
    "evaluate",
    "forgetting",
    "herd",
    "herd_by_class",
    "kmeans",
    "lucir_loss",
    "matched_accuracy",
    "max_softmax",
    "neighbours",
    "ood_metrics",
    "resnet32",
    "run",
    "score_logits",
    "task_confidence",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ucl-fast")
    if name == "detectors":
        return importlib.import_module("ucl_fast.detectors")
    if name not in _LAZY:
        raise AttributeError(f"module 'ucl_fast' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"ucl_fast.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
