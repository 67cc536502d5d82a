"""The parts of results.json that describe and summarise detectors."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ucl_fast.learner.novelty.detectors import resolve_detector
from ucl_fast.learner.settings import describe
from ucl_fast.metrics import ood_metrics

Detectors: TypeAlias = Sequence[Any] | Mapping[str, Any]
PAPER_DETECTORS = ("max_softmax", "odin", "energy", "energy_t1", "task_confidence")


def name_detectors(detectors: Detectors, device: torch.device | None = None) -> dict[str, Any]:
    """{key in the results: detector}. In a list, an object goes by the name of its class."""
    if isinstance(detectors, str) or not isinstance(detectors, Sequence | Mapping):
        raise TypeError(f"detectors is {detectors!r}; expected a list or a dict")
    if not isinstance(detectors, Mapping):
        names = [
            d if isinstance(d, str) else getattr(d, "__name__", type(d).__name__) for d in detectors
        ]
        if len(set(names)) < len(names):
            raise ValueError(
                f"detectors has a name twice in {names}; give a dict of distinct names"
            )
        detectors = dict(zip(names, detectors, strict=True))
    if not detectors:
        raise ValueError("detectors is empty; expected at least one")
    return {str(name): resolve_detector(detector, device) for name, detector in detectors.items()}


def describe_detectors(detectors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each detector's class and its parameters."""
    described: dict[str, dict[str, Any]] = {}
    for name, detector in detectors.items():
        described[name] = {"class": describe(detector)}
        for key, value in getattr(detector, "__dict__", {}).items():
            if isinstance(value, int | float | str) and not key.startswith("_"):
                described[name][key] = value
            elif key in ("norm_std", "criterion", "dtype") and value is not None:
                described[name][key] = describe(value) if callable(value) else str(value)
    return described


def ood_by_detector(scores: Mapping[str, Tensor], is_novel: Tensor) -> dict[str, Any] | None:
    if not is_novel.any():
        return None
    return {
        name: dataclasses.asdict(ood_metrics(values[~is_novel], values[is_novel]))
        for name, values in scores.items()
    }


def average_steps(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the means over the steps, for the detectors that every scored step has."""
    scored = [step["ood"] for step in steps if step["ood"] is not None]
    later = [step["accuracy"] for step in steps[1:]]
    ood = {
        name: {key: statistics.fmean(step[name][key] for step in scored) for key in metrics}
        for name, metrics in (scored[0] if scored else {}).items()
        if all(name in step for step in scored)
    }
    return {
        "accuracy": statistics.fmean(step["accuracy"] for step in steps),
        "unlabelled_accuracy": statistics.fmean(later) if later else None,
        "forgetting": steps[-1]["forgetting"],
        "ood": ood or None,
    }
