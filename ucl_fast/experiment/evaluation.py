"""New detectors on the steps that a run has finished."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ucl_fast.data.datasets import DataSource, load_dataset
from ucl_fast.data.rows import Progress
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.experiment.results import (
    Detectors,
    average_steps,
    describe_detectors,
    name_detectors,
    ood_by_detector,
)
from ucl_fast.experiment.run_folder import RunFolder, StepRecord
from ucl_fast.experiment.step_evaluation import StepTest
from ucl_fast.experiment.step_models import StepModels
from ucl_fast.learner.access import settings_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.detectors import prepared, reads_outputs
from ucl_fast.learner.settings import restored
from ucl_fast.store.files import sealed
from ucl_fast.training.context import check_device, training_context


class _ScoredStep(NamedTuple):
    figures: dict[str, Any]
    """The step's entry in the results."""
    is_novel: Tensor
    score: Callable[[str], Tensor]
    """Maps a detector's name to its scores."""


def evaluate(
    run_folder: str | os.PathLike[str],
    detectors: Detectors | None = None,
    *,
    data: "DataSource | None" = None,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    **own: Any,
) -> dict[str, Any]:
    """Scores detectors on a run's finished steps, with no training. The folder is not changed.

    A detector that needs fitting is fitted anew at each step, on the exemplars and that task's
    images, with the learner's own labels.

    Args:
        run_folder: What `run` wrote, or one of the shipped reference runs.
        detectors: Names or objects, in a list or a dict. The default is every named detector that
            applies; the results' "left_out" then gives the reason for each of the others.
        data: The run's data, with its rows in any order. Each step's model is then restored, and
            any detector can be scored. Without it, detectors get the stored logits or features, and
            one that needs the images, as ODIN does, can be given only by a name that the run had.
        device: Where the restored models run. The default is CUDA where there is a GPU.
        progress: Called with the steps done and the steps in all.
        own: With `data`, the `backbone`, `method` or `augment` that was an object of your own.

    Returns:
        The run's results, with these detectors in place of its own. With `data`, the accuracies
        too are those that the restored models give.

    Raises:
        ValueError: If `data` is not the run's, or a detector that was asked for does not apply.
    """
    folder = RunFolder(run_folder)
    results = folder.read_results()
    given = list(NAMED_DETECTORS) if detectors is None else detectors
    if data is None and (device is not None or own):
        raise ValueError(f"{next(iter(own), 'device')} is for the run's models; give data too")
    if data is None:
        named = name_detectors(given)
        steps = _stored_steps(folder, results, named, given)
    else:
        named = name_detectors(given, check_device(device))
        models = StepModels(run_folder, load_dataset(data))
        steps = _restored_steps(models, results, named, device, own)
    left_out: dict[str, str] = {}
    scored = []
    for step in steps:
        step.figures["ood"] = {}
        step.figures.pop("left_out", None)
        for name in [name for name in named if name not in left_out]:
            try:
                step.figures["ood"] |= ood_by_detector({name: step.score(name)}, step.is_novel)
            except ValueError as error:
                if detectors is not None:
                    raise
                left_out[name] = str(error)
        scored.append(step.figures)
        if progress:
            progress(len(scored), min(len(results["steps"]), results["config"]["tasks"] - 1))
    kept = {name: detector for name, detector in named.items() if name not in left_out}
    for figures in scored:
        figures["ood"] = {name: figures["ood"][name] for name in kept}
    results["config"]["detectors"] = describe_detectors(kept)
    results["average"] = average_steps(results["steps"])
    return sealed(results | {"left_out": left_out} if detectors is None else results)


def _stored_steps(
    folder: RunFolder, results: dict[str, Any], named: dict[str, Any], given: Detectors
) -> Iterator[_ScoredStep]:
    """Yields the steps that have novel images, scored on the logits and features in the folder."""
    described, theirs = describe_detectors(named), results["config"]["detectors"]

    def scorer(record: StepRecord, left_out: dict[str, str]) -> Callable[[str], Tensor]:
        def score(name: str) -> Tensor:
            if reads_outputs(named[name], None):
                return prepared(named[name], record.knowledge, refit=True)(record.outputs)
            by_name = isinstance(given[name], str) if isinstance(given, Mapping) else name in given
            if not by_name or described[name] != theirs.get(name):
                raise ValueError(
                    f"{name} needs the model and the images; give evaluate the run's data too, as "
                    "data= or --data"
                )
            if name in left_out:
                raise ValueError(left_out[name])
            return record.scores[name]

        return score

    for index, figures in enumerate(results["steps"]):
        if figures["ood"] is not None:
            record = folder.read_step(index)
            yield _ScoredStep(figures, record.is_novel, scorer(record, figures.get("left_out", {})))


def _restored_steps(
    models: StepModels,
    results: dict[str, Any],
    named: dict[str, Any],
    device: str | torch.device | None,
    own: dict[str, Any],
) -> Iterator[_ScoredStep]:
    """Renews each step's accuracies from its model, and yields those that have novel images."""
    if unknown := own.keys() - {"backbone", "method", "augment"}:
        raise TypeError(f"evaluate got an unexpected keyword argument {min(unknown)!r}")
    unused = {"clusterer": None, "detector": None, "cuda_graph": False}
    learner = Learner(**restored(models.stored_settings | unused, own), device=device)

    def scorer(test: StepTest) -> Callable[[str], Tensor]:
        def score(name: str) -> Tensor:
            with training_context(0, learner.device):
                return test.score(named[name])

        return score

    for index, figures in enumerate(results["steps"]):
        with training_context(0, learner.device):
            state = models.state(index, settings_of(learner), learner.device)
            test = StepTest(state, models.dataset, models.plan, index)
        figures |= test.accuracies(results["steps"][:index])
        if test.is_novel.any():
            yield _ScoredStep(figures, test.is_novel, scorer(test))
