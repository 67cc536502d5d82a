"""Novelty detection and unsupervised continual learning on compiled kernels."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Run from a checkout, this folder hides the installed one, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from ucl_fast.ops.assign import assign
from ucl_fast.ops.herd import herd, herd_by_class
from ucl_fast.ops.inputs import InputWarning
from ucl_fast.ops.kmeans.dense import EmptyClustersWarning, KMeansResult, kmeans
from ucl_fast.ops.neighbours.search import NeighbourBank, neighbours
from ucl_fast.ops.scores import energy, max_softmax, score_logits
from ucl_fast.ops.task_confidence import task_confidence

if TYPE_CHECKING:
    from ucl_fast import detectors
    from ucl_fast.cluster.kmeans import KMeans
    from ucl_fast.data.base import ImageArray
    from ucl_fast.data.folders import ImageFolder, SkippedFilesWarning
    from ucl_fast.data.images.augment import CropFlip
    from ucl_fast.data.tables.table import Table
    from ucl_fast.deploy.exporting import Exported, export
    from ucl_fast.detectors.core.calibration import Calibrated, calibrate
    from ucl_fast.experiment.evaluation import evaluate
    from ucl_fast.experiment.run import run
    from ucl_fast.learner.evaluation import Evaluation
    from ucl_fast.learner.learner import LearnedTask, Learner
    from ucl_fast.learner.novelty.discover import Discovery, Group
    from ucl_fast.learner.novelty.scoring import Decisions, Explained
    from ucl_fast.learner.state.history import Change
    from ucl_fast.learner.state.ledger import JUNK
    from ucl_fast.learner.state.memory import ExemplarMemory
    from ucl_fast.metrics import forgetting, matched_accuracy, ood_metrics
    from ucl_fast.models.heads import CosineHead, Head, LinearHead
    from ucl_fast.models.prototypes import PrototypeHead
    from ucl_fast.models.resnet import resnet32
    from ucl_fast.ranking.ranking import Ranking, rank_detectors
    from ucl_fast.training.losses import distill_loss, lucir_loss
    from ucl_fast.training.methods import (
        Distill,
        Lucir,
        Method,
        Prototypes,
        Step,
        Views,
        register_method,
    )
    from ucl_fast.training.methods.refine import Refine
    from ucl_fast.workspace.workspace import Workspace

# All but the operations loads on first use.
_LAZY = {
    "Calibrated": "detectors.core.calibration",
    "Change": "learner.state.history",
    "CosineHead": "models.heads",
    "CropFlip": "data.images.augment",
    "Decisions": "learner.novelty.scoring",
    "Discovery": "learner.novelty.discover",
    "Distill": "training.methods",
    "Evaluation": "learner.evaluation",
    "ExemplarMemory": "learner.state.memory",
    "Explained": "learner.novelty.scoring",
    "Exported": "deploy.exporting",
    "Group": "learner.novelty.discover",
    "Head": "models.heads",
    "ImageArray": "data.base",
    "ImageFolder": "data.folders",
    "JUNK": "learner.state.ledger",
    "KMeans": "cluster.kmeans",
    "LearnedTask": "learner.learner",
    "Learner": "learner.learner",
    "LinearHead": "models.heads",
    "Lucir": "training.methods",
    "Method": "training.methods",
    "PrototypeHead": "models.prototypes",
    "Prototypes": "training.methods",
    "Ranking": "ranking.ranking",
    "Refine": "training.methods.refine",
    "SkippedFilesWarning": "data.folders",
    "Step": "training.methods",
    "Table": "data.tables.table",
    "Views": "training.methods",
    "Workspace": "workspace.workspace",
    "calibrate": "detectors.core.calibration",
    "distill_loss": "training.losses",
    "evaluate": "experiment.evaluation",
    "export": "deploy.exporting",
    "forgetting": "metrics",
    "lucir_loss": "training.losses",
    "matched_accuracy": "metrics",
    "ood_metrics": "metrics",
    "rank_detectors": "ranking.ranking",
    "register_method": "training.methods",
    "resnet32": "models.resnet",
    "run": "experiment.run",
}

__all__ = [
    "JUNK",
    "Calibrated",
    "Change",
    "CosineHead",
    "CropFlip",
    "Decisions",
    "Discovery",
    "Distill",
    "EmptyClustersWarning",
    "Evaluation",
    "ExemplarMemory",
    "Explained",
    "Exported",
    "Group",
    "Head",
    "ImageArray",
    "ImageFolder",
    "InputWarning",
    "KMeans",
    "KMeansResult",
    "LearnedTask",
    "Learner",
    "LinearHead",
    "Lucir",
    "Method",
    "NeighbourBank",
    "PrototypeHead",
    "Prototypes",
    "Ranking",
    "Refine",
    "SkippedFilesWarning",
    "Step",
    "Table",
    "Views",
    "Workspace",
    "assign",
    "calibrate",
    "detectors",
    "distill_loss",
    "energy",
    "evaluate",
    "export",
    "forgetting",
    "herd",
    "herd_by_class",
    "kmeans",
    "lucir_loss",
    "matched_accuracy",
    "max_softmax",
    "neighbours",
    "ood_metrics",
    "rank_detectors",
    "register_method",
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
