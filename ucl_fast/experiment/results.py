"""Names and describes a run's detectors, and computes their metrics for results.json."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ucl_fast.learner.novelty.detectors import resolve_detector
from ucl_fast.metrics import ood_metrics
from ucl_fast.store.fingerprints import describe, name_of

Detectors: TypeAlias = Sequence[Any] | Mapping[str, Any]
PAPER_DETECTORS = ("max_softmax", "odin", "energy", "energy_t1", "task_confidence")


def name_detectors(detectors: Detectors, device: torch.device | None = None) -> dict[str, Any]:
    """Returns the detectors by their keys in the results, with each name resolved to an object.

    In a list, an object's key is the name of its function or class.
    """
    if isinstance(detectors, str) or not isinstance(detectors, Sequence | Mapping):
        raise TypeError(f"detectors is {detectors!r}; expected a list or a dict")
    if not isinstance(detectors, Mapping):
        names = [d if isinstance(d, str) else name_of(d) for d in detectors]
        if len(set(names)) < len(names):
            raise ValueError(
                f"detectors has a name twice in {names}; give a dict of distinct names"
            )
        detectors = dict(zip(names, detectors, strict=True))
    if not detectors:
        raise ValueError("detectors is empty; expected at least one")
    return {str(name): resolve_detector(detector, device) for name, detector in detectors.items()}


def describe_detectors(detectors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns each detector's class and parameters, as a run's config records them."""
    described: dict[str, dict[str, Any]] = {}
    for name, detector in detectors.items():
        described[name] = {"class": describe(detector)}
        for key, value in getattr(detector, "__dict__", {}).items():
            if isinstance(value, int | float | str) and not key.startswith("_"):
                described[name][key] = value
            elif key in ("norm_std", "criterion", "dtype") and value is not None:
                described[name][key] = describe(value) if callable(value) else str(value)
    return described


def compute_ood_metrics(scores: Mapping[str, Tensor], is_novel: Tensor) -> dict[str, Any] | None:
    """Returns each detector's AUROC and other metrics, or None if no image is novel."""
    if not is_novel.any():
        return None
    return {
        name: dataclasses.asdict(ood_metrics(values[~is_novel], values[is_novel]))
        for name, values in scores.items()
    }


def average_steps(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the means over the steps, for the detectors that every scored step has."""
    scored = [step["ood"] for step in steps if step["ood"] is not None]
    unlabelled = [step["accuracy"] for step in steps[1:]]
    ood = {
        name: {key: statistics.fmean(step[name][key] for step in scored) for key in metrics}
        for name, metrics in (scored[0] if scored else {}).items()
        if all(name in step for step in scored)
    }
    return {
        "accuracy": statistics.fmean(step["accuracy"] for step in steps),
        "unlabelled_accuracy": statistics.fmean(unlabelled) if unlabelled else None,
        "forgetting": steps[-1]["forgetting"],
        "ood": ood or None,
    }
