"""Scores other detectors on the steps that a run has finished, without training again."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ucl_fast.data.datasets import DataSource, load_dataset
from ucl_fast.data.progress import Progress
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.experiment.results import (
    Detectors,
    average_steps,
    compute_ood_metrics,
    describe_detectors,
    name_detectors,
)
from ucl_fast.experiment.run_folder import TRUE_LABELS, RunFolder, StepRecord
from ucl_fast.experiment.step_evaluation import StepTest
from ucl_fast.experiment.step_models import StepModels
from ucl_fast.learner.access import settings_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.detectors import prepare_detector, reads_outputs
from ucl_fast.learner.settings import restore_arguments
from ucl_fast.store.checksums import add_checksum
from ucl_fast.training.context import check_device, training_context

_OWN_OBJECTS = ("backbone", "method", "augment")


class _ScoredStep(NamedTuple):
    """A step that has novel images, ready for detectors to be scored on."""

    entry: dict[str, Any]
    """This is the step's entry in the results, which `evaluate` updates in place."""
    is_novel: Tensor
    score: Callable[[str], Tensor]
    """This returns the scores of the detector with a given name."""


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
        run_folder: What `run` wrote, finished or not, or one of the shipped reference runs.
        detectors: Names or objects, in a list or a dict. The default is every named detector that
            applies; the results' "left_out" then gives the reason for each of the others.
        data: The run's data, as `run` took it, with its rows in any order. Each step's model is
            then restored, and any detector can be scored. Without it, detectors get the stored
            logits or features, which is faster; one that needs the images, as ODIN does, can then
            be given only by a name that the run had. Runs from release 0.1 kept no models, and
            take no data.
        device: Where the restored models run. The default is CUDA where there is a GPU.
        progress: Called with the steps done and the steps in all.
        **own: With `data`, the `backbone`, `method` or `augment` that was an object of your own.

    Returns:
        The run's results, with these detectors in place of its own. With `data`, the accuracies
        too are those that the restored models give.

    Raises:
        FileNotFoundError: If the folder holds no run, or lacks one of its files.
        ValueError: If a file is damaged, `data` is not the run's, an object of your own is missing,
            or a detector that was asked for does not apply.
        TypeError: If `detectors` is no list or dict, or a keyword is unknown.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> import ucl_fast as uf
        >>> y = np.arange(80) % 4
        >>> x = np.eye(4)[y] + np.random.default_rng(0).normal(0, 0.05, (80, 4))
        >>> data = {"x_train": x[:60], "y_train": y[:60], "x_test": x[60:], "y_test": y[60:]}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = uf.run(uf.Learner(backbone=None), data, step_size=2, out=folder)
        ...     results = uf.evaluate(folder, ["knn"])
        >>> round(results["average"]["ood"]["knn"]["auroc"], 2)
        1.0
    """
    folder = RunFolder(run_folder)
    results = folder.read_results()
    asked = list(NAMED_DETECTORS) if detectors is None else detectors
    if data is None and (device is not None or own):
        raise ValueError(f"{next(iter(own), 'device')} is for the run's models; give data too")
    if data is None:
        named = name_detectors(asked)
        steps = _stored_steps(folder, results, named, asked)
    else:
        device = check_device(device)
        named = name_detectors(asked, device)
        models = StepModels(folder, results, load_dataset(data))
        steps = _restored_steps(models, results, named, device, own)
    left_out: dict[str, str] = {}
    scored = []
    for step in steps:
        step.entry["ood"] = {}
        step.entry.pop("left_out", None)
        for name in [name for name in named if name not in left_out]:
            try:
                step.entry["ood"] |= compute_ood_metrics({name: step.score(name)}, step.is_novel)
            except ValueError as error:
                if detectors is not None:
                    raise
                left_out[name] = str(error)
        scored.append(step.entry)
        if progress:
            progress(len(scored), min(len(results["steps"]), results["config"]["tasks"] - 1))
    kept = {name: detector for name, detector in named.items() if name not in left_out}
    for entry in scored:
        entry["ood"] = {name: entry["ood"][name] for name in kept}
    results["config"]["detectors"] = describe_detectors(kept)
    results["average"] = average_steps(results["steps"])
    return add_checksum(results | {"left_out": left_out} if detectors is None else results)


def _stored_steps(
    folder: RunFolder, results: dict[str, Any], named: dict[str, Any], asked: Detectors
) -> Iterator[_ScoredStep]:
    """Yields the steps that have novel images, scored on the logits and features in the folder."""
    descriptions, run_descriptions = describe_detectors(named), results["config"]["detectors"]

    def scorer(record: StepRecord, left_out: dict[str, str]) -> Callable[[str], Tensor]:
        def score(name: str) -> Tensor:
            if reads_outputs(named[name], None):
                return prepare_detector(named[name], record.knowledge, refit=True)(record.outputs)
            # The run's own scores will do only if this is certainly the same detector.
            by_name = isinstance(asked[name], str) if isinstance(asked, Mapping) else name in asked
            if not by_name or descriptions[name] != run_descriptions.get(name):
                raise ValueError(
                    f"{name} needs the model and the images; give evaluate the run's data too, as "
                    "data= or --data"
                )
            if name in left_out:
                raise ValueError(left_out[name])
            return record.scores[name]

        return score

    for index, entry in enumerate(results["steps"]):
        if entry["ood"] is not None:
            record = folder.read_step(index, results)
            yield _ScoredStep(entry, record.is_novel, scorer(record, entry.get("left_out", {})))


def _check_own_objects(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the given objects that a run's settings lack, or says which is missing."""
    needed = dict(given)
    for name in _OWN_OBJECTS:
        record, component = stored[name] if isinstance(stored[name], dict) else {}, given.get(name)
        if component is None and "own" in record:
            option = f" or --{name} FILE.py:NAME" * (name != "augment")
            raise ValueError(
                f"the run was saved with a {name} of your own, {record['own']}, and a folder holds "
                f"no code; give it to evaluate again, as {name}={option}"
            )
        # What is stored by its name or its fields, as a registered method is, is rebuilt from them.
        is_stored = record.get("class") == type(component).__name__ or component == stored[name]
        if component is not None and is_stored and name != "augment":
            del needed[name]
    return needed


def restore_step_tests(models: StepModels, device: torch.device, **own: Any) -> Iterator[StepTest]:
    """Restores each step's model, and yields it with its outputs on that step's test images."""
    if unknown := own.keys() - {*_OWN_OBJECTS}:
        raise TypeError(f"evaluate got an unexpected keyword argument {min(unknown)!r}")
    not_needed = {"clusterer": None, "detector": None, "schedule": "step", "cuda_graph": False}
    stored = models.stored_settings | not_needed
    learner = Learner(**restore_arguments(stored, _check_own_objects(stored, own)), device=device)
    for index in range(len(models.steps)):
        with training_context(0, learner.device):
            state = models.read_state(index, settings_of(learner), learner.device)
            test = StepTest(state, models.dataset, models.task_classes, index)
        yield test


def _restored_steps(
    models: StepModels,
    results: dict[str, Any],
    named: dict[str, Any],
    device: torch.device,
    own: dict[str, Any],
) -> Iterator[_ScoredStep]:
    """Updates each step's accuracies from its model, and yields the steps with novel images."""

    def scorer(test: StepTest) -> Callable[[str], Tensor]:
        def score(name: str) -> Tensor:
            with training_context(0, device):
                return test.score(named[name])

        return score

    for index, test in enumerate(restore_step_tests(models, device, **own)):
        entry = results["steps"][index]
        entry |= test.accuracies(results["steps"][:index], TRUE_LABELS in models.config)
        if test.is_novel.any():
            yield _ScoredStep(entry, test.is_novel, scorer(test))
