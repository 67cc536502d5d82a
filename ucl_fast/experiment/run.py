"""He and Zhu's protocol: learn task after task, and before each, try to detect it."""

import dataclasses
import functools
import importlib.metadata
import os
import platform
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ucl_fast.data.base import ArraySource
from ucl_fast.data.datasets import Dataset, DataSource, load_dataset
from ucl_fast.experiment.checkpoint import OWN_OBJECTS, Checkpoint, stored_config
from ucl_fast.experiment.class_order import split_classes
from ucl_fast.experiment.results import (
    PAPER_DETECTORS,
    Detectors,
    average_steps,
    describe_detectors,
    name_detectors,
    ood_by_detector,
)
from ucl_fast.experiment.run_folder import FORMAT, TRUE_LABELS, RunFolder, StepRecord
from ucl_fast.experiment.step_evaluation import StepTest
from ucl_fast.experiment.step_models import StepModels, step_model
from ucl_fast.learner.access import (
    catalogue_of,
    learn_protocol_task,
    ranks_of,
    restore_state,
    settings_of,
    snapshot_of,
)
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.state.refit import quota_of
from ucl_fast.metrics import matched_accuracy
from ucl_fast.ops import backends
from ucl_fast.store.files import sealed
from ucl_fast.store.identity import fingerprint
from ucl_fast.training.context import Clock, training_context

_RESTORED = "restored_from"  # in a step that was not trained here: the checksum of its model


def run(
    learner: Learner,
    data: DataSource,
    *,
    step_size: int = 10,
    first_task: int | None = None,
    tasks: int | None = None,
    order_seed: int = 1993,
    true_labels: bool = False,
    detectors: Detectors | None = None,
    out: str | os.PathLike[str] | None = None,
    start_from: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int, int], None] | None = None,
) -> dict[str, Any]:
    """Takes a new learner through the tasks, and returns what results.json holds.

    By default only the first task's labels reach the learner. After each task but the last, the
    known images are the test images of all tasks so far, and the novel ones those of the next task.

    Args:
        data: "digits", "cifar100", an .npz file, or a mapping of x_train, y_train, x_test, y_test.
        step_size: Classes in each task. The last may have fewer.
        first_task: Classes in the first task, if not `step_size`.
        tasks: Stop after this many tasks.
        order_seed: Fixes the order of the classes.
        true_labels: Learn every task from its true labels, as an upper bound on what pseudo labels
            can reach. The results and the report are marked so.
        detectors: Names or objects, in a list or a dict. The default is the paper's, and the
            learner's own.
        out: A folder for results.json, report.html, each step's model, logits and features, and
            the learner. If it holds this very run, the run goes on from where it had come.
        start_from: Another run's folder. The first tasks that both runs learn in the same way are
            restored from its models, and not trained again.
        progress: Called with the task's number, the steps done in it, and its steps in all.
    """
    if learner.task_sizes:
        raise ValueError("learner has learned already; the protocol needs a new one")
    if not isinstance(true_labels, bool):
        raise TypeError(f"true_labels is {true_labels!r}; expected True or False")
    settings, ranks = settings_of(learner), ranks_of(learner)
    started = None if out is None else ranks.on_first(lambda: stored_config(RunFolder(out)))
    named = name_detectors(
        _default_detectors(learner, started) if detectors is None else detectors, learner.device
    )
    given = detectors.values() if isinstance(detectors, Mapping) else detectors or ()
    own = [
        *settings.own_parts().values(),
        *(d for d in given if not isinstance(d, str)),
    ]
    dataset = load_dataset(data)
    plan = split_classes(len(dataset.class_names), step_size, first_task, tasks, order_seed)
    quota_of(settings, len(catalogue_of(learner).learned) + sum(map(len, plan)))  # or it raises
    config = {
        "data": dataset.name,
        "data_checksum": dataset.checksum(),
        "step_size": int(step_size),
        "first_task": len(plan[0]),
        "tasks": len(plan),
        "order_seed": int(order_seed),
        **({TRUE_LABELS: True} if true_labels else {}),
        "classes": [[dataset.class_names[c] for c in task] for task in plan],
        **learner.config,
        **settings.own_checksums(),
        "device": learner.device.type,
        "ranks": ranks.size,
        "detectors": describe_detectors(named),
        **({OWN_OBJECTS: fingerprint(own)} if own else {}),
    }
    header = {
        "format": FORMAT,
        "config": config,
        "backends": _backends(learner.device),
        "machine": _machine(learner),
    }

    def results(steps: list[dict[str, Any]]) -> dict[str, Any]:
        return sealed(header | {"steps": steps, "average": average_steps(steps)})

    start = None if start_from is None else StepModels(start_from, dataset)
    shared = start.shared_with(config, plan) if start else []
    next_step = _Steps(learner, dataset, plan, true_labels, named, progress, start, shared).take
    if out is None:
        steps: list[dict[str, Any]] = []
        for _ in plan:
            steps.append(next_step(steps, None)[0])
        return results(steps)
    with Checkpoint(RunFolder(out), learner, header).opened() as checkpoint:
        if checkpoint.finished:
            return checkpoint.finished
        while len(checkpoint.steps) < len(plan):
            step, record = next_step(checkpoint.steps, checkpoint)
            checkpoint.add_step(step, record, step_model(learner, dataset))
            checkpoint.write_results(results(checkpoint.steps))
        checkpoint.finish(results(checkpoint.steps))
        return results(checkpoint.steps)


def _default_detectors(learner: Learner, started: dict[str, Any] | None) -> dict[str, Any]:
    """The paper's, and the learner's own. A folder that was started without that goes on so."""
    own, default = settings_of(learner).detector, {name: name for name in PAPER_DETECTORS}
    if isinstance(own, str):
        return default | {own: own}
    if started and OWN_OBJECTS not in started:
        return default
    name = getattr(own, "__name__", type(own).__name__)
    return default | {name + " (own)" * (name in default): own}


@dataclasses.dataclass
class _Steps:
    """Takes a learner through the tasks of one run, a step at a time."""

    learner: Learner
    dataset: Dataset
    plan: list[np.ndarray]
    true_labels: bool
    detectors: dict[str, Any]
    progress: Callable[[int, int, int], None] | None
    start: StepModels | None
    shared: list[str]
    """The checksums of the models in `start` that stand in for training."""

    def take(
        self, earlier: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> tuple[dict[str, Any], StepRecord]:
        """Learns or restores the next task, tests it, and returns its figures and its arrays."""
        index, learner = len(earlier), self.learner
        # A kept model follows from the kept ones before it, and not from ones trained here.
        follows = [step.get(_RESTORED) for step in earlier] == self.shared[:index]
        is_kept = index < len(self.shared) and follows
        learning = self._restore(index) if is_kept else self._learn(index, checkpoint)
        clock = Clock(learner.device)
        with clock("evaluation"), training_context(0, learner.device):
            test = StepTest(
                snapshot_of(learner).state, self.dataset, self.plan, index, ranks_of(learner)
            )
            record = test.record(self.detectors)
        return {
            **test.accuracies(earlier),
            "ood": ood_by_detector(record.scores, record.is_novel),
            **learning,
            "seconds": learning["seconds"] | clock.seconds,
        }, record

    def _restore(self, index: int) -> dict[str, Any]:
        assert self.start is not None
        learner, step = self.learner, self.start.steps[index]
        with training_context(0, learner.device):
            state = self.start.state(index, settings_of(learner), learner.device)
            restore_state(learner, state, self.start.method_state(index))
        figures = {key: step[key] for key in ("pseudo_label_accuracy", "loss", "seconds")}
        return figures | {_RESTORED: self.shared[index]}

    def _learn(self, index: int, checkpoint: Checkpoint | None) -> dict[str, Any]:
        rows = np.isin(self.dataset.y_train, self.plan[index])
        source, truth = ArraySource(self.dataset.x_train[rows]), self.dataset.y_train[rows]
        report = functools.partial(self.progress, index + 1) if self.progress else None
        is_labelled = self.true_labels or index == 0
        labels, n_classes = (truth, None) if is_labelled else (None, len(self.plan[index]))
        learned = learn_protocol_task(
            self.learner,
            source,
            labels=labels,
            n_classes=n_classes,
            progress=report,
            checkpoints=checkpoint,
        )
        seconds = dict(learned.seconds)
        if checkpoint and checkpoint.earlier_seconds:
            seconds["training"] += checkpoint.earlier_seconds
        accuracy = None if is_labelled else matched_accuracy(learned.labels, truth)
        return {"pseudo_label_accuracy": accuracy, "loss": learned.losses, "seconds": seconds}


def _backends(device: torch.device) -> dict[str, str]:
    operations = ("assign", "kmeans", "herd", "scores", "task_confidence")
    return {op: backends.choose_backend(None, device, has_triton=op != "herd") for op in operations}


def _machine(learner: Learner) -> dict[str, Any]:
    on_gpu = learner.device.type == "cuda"
    return {
        "ucl_fast": importlib.metadata.version("ucl-fast"),
        "torch": torch.__version__,
        "processor": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(learner.device) if on_gpu else None,
    }
