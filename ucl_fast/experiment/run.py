"""Runs He and Zhu's protocol: learn task after task, and before each one try to detect it."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
import platform
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ucl_fast.data.datasets import Dataset, DataSource, load_dataset
from ucl_fast.experiment.checkpoint import Checkpoint
from ucl_fast.experiment.class_order import choose_order, plan_tasks
from ucl_fast.experiment.own_objects import OwnObjects
from ucl_fast.experiment.results import (
    PAPER_DETECTORS,
    Detectors,
    average_steps,
    compute_ood_metrics,
    describe_detectors,
    name_detectors,
)
from ucl_fast.experiment.run_folder import TRUE_LABELS, RunFolder, StepRecord
from ucl_fast.experiment.step_evaluation import StepTest
from ucl_fast.experiment.step_models import StepModels, pack_step_model
from ucl_fast.experiment.tensorboard_log import TensorboardLog, import_writer
from ucl_fast.learner.access import (
    catalogue_of,
    learn_protocol_task,
    ranks_of,
    restore_state,
    settings_of,
    snapshot_of,
)
from ucl_fast.learner.backbones import choose_framing
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.refit import compute_quota
from ucl_fast.metrics import matched_accuracy
from ucl_fast.ops import backends
from ucl_fast.store.checksums import add_checksum
from ucl_fast.store.documents import FORMATS
from ucl_fast.store.fingerprints import name_of
from ucl_fast.training.context import Clock, training_context
from ucl_fast.training.epochs import Epoch, OnEpoch

_RESTORED = "restored_from"
"""In a step that was not trained here, this key holds the checksum of the model that it took."""


def run(
    learner: Learner,
    data: DataSource,
    *,
    step_size: int = 10,
    first_task: int | None = None,
    tasks: int | None = None,
    order_seed: int | None = None,
    class_order: Iterable[int | str] | None = None,
    true_labels: bool = False,
    detectors: Detectors | None = None,
    out: str | os.PathLike[str] | None = None,
    start_from: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int, int], None] | None = None,
    on_epoch: OnEpoch | None = None,
    tensorboard: bool = False,
) -> dict[str, Any]:
    """Takes a new learner through a data set's classes task by task, and tests it after each.

    By default only the first task's labels reach the learner. After each task but the last, the
    known images are the test images of all tasks so far, and the novel ones those of the next task.

    With `out`, the run saves its state after each task, and within a task about once a minute, at
    the end of an epoch. The same call then goes on from there, or returns a finished run's results.
    On the same machine and thread count it ends with the same bits as a run that was left alone.
    It must have the same data, settings and number of ranks, and objects of your own must have the
    same code, attributes and closures.

    Args:
        learner: A learner that has not learned yet. It has learned every task afterwards.
        data: "digits" or "cifar100"; a folder with train/ and test/; an .npz file or a mapping of
            x_train, y_train, x_test, y_test; or a pair (train, test). Each side of a pair is a
            labelled input that `Learner.learn` takes, or a pair (x, y). Classes are matched by
            name, and the first task's training images alone decide how images are framed.
        step_size: The number of classes in each task. The last may have fewer.
        first_task: The number of classes in the first task, if not `step_size`.
        tasks: The number of tasks after which to stop. The default is all.
        order_seed: The seed of the order of the classes. The default is 1993, as in the paper.
        class_order: Every class once, by its name or its training label, in place of `order_seed`.
        true_labels: Whether to learn every task from its true labels, as an upper bound on what
            pseudo labels can reach. The results and the report are marked so.
        detectors: Names or objects, in a list or a dict. The default is the paper's, and the
            learner's own. One that does not suit a step is left out of it, with the reason.
        out: A folder for results.json, report.html, each step's model, logits and features, and
            the final learner.
        start_from: The folder of a run with the same data, in any order, and the same settings for
            learning. Its models replace training up to the first task that has other classes or
            another kind of labels. Each such step is tested again.
        progress: Called with the task's number, the steps done in it, and its steps in all.
        on_epoch: Called on every rank with an `Epoch`, after each epoch that is trained here.
        tensorboard: Whether to write the loss, the rate and each step's results for TensorBoard,
            in the folder `tensorboard` under `out`.

    Returns:
        What results.json holds: the "config", the accuracies and detector metrics of each of the
        "steps", and their "average". docs/reference/formats.md lists every key.

    Raises:
        ValueError: If the learner has learned already, the two splits or `class_order` disagree on
            the classes, the classes cannot be divided so, a detector is unknown, a file is damaged,
            or `start_from` shares no task with this run.
        TypeError: If an argument has the wrong type.
        ImportError: If `tensorboard` is on, and that package is not installed.
        FileExistsError: If `out` holds another run or a saved learner.
        BlockingIOError: If another process is writing to `out`.

    Examples:
        >>> import numpy as np
        >>> import ucl_fast as uf
        >>> y = np.arange(80) % 4
        >>> x = np.eye(4)[y] + np.random.default_rng(0).normal(0, 0.05, (80, 4))
        >>> data = {"x_train": x[:60], "y_train": y[:60], "x_test": x[60:], "y_test": y[60:]}
        >>> results = uf.run(uf.Learner(backbone=None), data, step_size=2, detectors=["knn"])
        >>> [(step["classes"], step["accuracy"]) for step in results["steps"]]
        [(2, 1.0), (4, 1.0)]
    """
    if learner.task_sizes:
        raise ValueError("learner has learned already; the protocol needs a new one")
    for name, flag in (("true_labels", true_labels), ("tensorboard", tensorboard)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}; expected True or False")
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch is {on_epoch!r}; expected a function that takes an Epoch")
    if tensorboard:
        if out is None:
            raise ValueError("tensorboard is on, and out is None; expected a folder to write to")
        import_writer()
    settings, ranks = settings_of(learner), ranks_of(learner)
    named = name_detectors(
        _default_detectors(settings.detector) if detectors is None else detectors, learner.device
    )
    own_objects = OwnObjects.collect(settings, detectors)
    dataset = load_dataset(data)
    order = choose_order(dataset, order_seed, class_order)
    division = {"step_size": step_size, "first_task": first_task, "tasks": tasks}
    task_classes = plan_tasks(dataset, division | order)
    _check_test_rows_fit(settings, dataset, task_classes[0])
    # This raises now, and not at the last task, if the memory is too small for all the classes.
    compute_quota(settings, len(catalogue_of(learner).learned) + sum(map(len, task_classes)))
    config = {
        "data": dataset.name,
        "data_checksum": dataset.checksum(),
        "step_size": int(step_size),
        "first_task": len(task_classes[0]),
        "tasks": len(task_classes),
        **order,
        **({TRUE_LABELS: True} if true_labels else {}),
        "classes": [[dataset.class_names[c] for c in task] for task in task_classes],
        **learner.config,
        **own_objects.config_entries(),
        "device": learner.device.type,
        "ranks": ranks.size,
        "detectors": describe_detectors(named),
    }
    header = {
        "format": FORMATS["results"],
        "config": config,
        "backends": _describe_backends(learner.device),
        "machine": _describe_machine(learner),
    }

    def make_results(steps: list[dict[str, Any]]) -> dict[str, Any]:
        return add_checksum(header | {"steps": steps, "average": average_steps(steps)})

    start, shared = None, []
    if start_from is not None:
        start_folder = RunFolder(start_from)
        start = StepModels(start_folder, start_folder.read_results(), dataset)
        shared = start.find_shared(config, own_objects, task_classes)
    runner = _StepRunner(
        learner=learner,
        dataset=dataset,
        task_classes=task_classes,
        true_labels=true_labels,
        detectors=named,
        progress=progress,
        on_epoch=[on_epoch] if on_epoch else [],
        start=start,
        shared=shared,
    )
    if out is None:
        steps: list[dict[str, Any]] = []
        for _ in task_classes:
            steps.append(runner.run_next(steps, None)[0])
        return make_results(steps)
    folder = RunFolder(out)
    with contextlib.ExitStack() as stack:
        checkpoint = stack.enter_context(Checkpoint(folder, learner, header, own_objects).open())
        finished, log = checkpoint.finished_results, None
        if tensorboard and ranks.rank == 0:
            earlier = finished["steps"] if finished else checkpoint.steps
            log = TensorboardLog(folder.path / "tensorboard", earlier)
            stack.callback(log.close)
            runner.on_epoch.insert(0, log.add_epoch)
        if finished:
            return finished
        while len(checkpoint.steps) < len(task_classes):
            step, record = runner.run_next(checkpoint.steps, checkpoint)
            checkpoint.add_step(step, record, pack_step_model(learner, dataset))
            checkpoint.write_results(make_results(checkpoint.steps))
            if log:
                log.add_steps(checkpoint.steps)
        checkpoint.finish(make_results(checkpoint.steps))
        return make_results(checkpoint.steps)


def _check_test_rows_fit(settings: Settings, dataset: Dataset, classes: np.ndarray) -> None:
    """Raises now, and not after training, if the first task's framing would refuse the test set."""
    if not settings.is_pretrained:  # Such a backbone scales images of any size.
        framing = choose_framing(settings, dataset.select("train", classes)[0])
        lenient = framing and dataclasses.replace(framing, is_strict=False)
        dataset.select("test", classes)[0].read(slice(1), lenient)


def _default_detectors(learners_detector: Any) -> dict[str, Any]:
    """Returns the paper's detectors and the learner's own, by their keys in the results."""
    name = learners_detector
    if not isinstance(learners_detector, str):
        name = name_of(learners_detector)
        name += " (own)" if name in PAPER_DETECTORS else ""
    return {paper: paper for paper in PAPER_DETECTORS} | {name: learners_detector}


@dataclasses.dataclass
class _StepRunner:
    """Takes a learner through the tasks of one run, a step at a time."""

    learner: Learner
    dataset: Dataset
    task_classes: list[np.ndarray]
    true_labels: bool
    detectors: dict[str, Any]
    progress: Callable[[int, int, int], None] | None
    on_epoch: list[OnEpoch]
    start: StepModels | None
    """These are the models of the run that `start_from` names."""
    shared: list[str]
    """These are the checksums of the models in `start` that replace training."""

    def run_next(
        self, earlier: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> tuple[dict[str, Any], StepRecord]:
        """Learns or restores the next task, tests it, and returns its entry and its arrays."""
        index, learner = len(earlier), self.learner
        # A stored model can follow only the stored ones before it, and none that was trained here.
        follows = [step.get(_RESTORED) for step in earlier] == self.shared[:index]
        is_shared = index < len(self.shared) and follows
        learning = self._restore(index) if is_shared else self._learn(index, checkpoint)
        clock = Clock(learner.device)
        with clock("evaluation"), training_context(0, learner.device):
            test = StepTest(
                snapshot_of(learner).state,
                self.dataset,
                self.task_classes,
                index,
                ranks_of(learner),
            )
            record = test.record(self.detectors)
        return {
            **test.accuracies(earlier, self.true_labels),
            "ood": compute_ood_metrics(record.scores, record.is_novel),
            **learning,
            "seconds": learning["seconds"] | clock.seconds,
        }, record

    def _restore(self, index: int) -> dict[str, Any]:
        """Gives the learner the other run's model, and returns that run's training figures."""
        assert self.start is not None
        learner, step = self.learner, self.start.steps[index]
        with training_context(0, learner.device):
            state = self.start.read_state(index, settings_of(learner), learner.device)
            restore_state(learner, state, self.start.read_method_state(index))
        figures = {key: step[key] for key in ("pseudo_label_accuracy", "loss", "seconds")}
        return figures | {_RESTORED: self.shared[index]}

    def _learn(self, index: int, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """Trains the learner on a task, and returns the figures of that training."""
        source, truth = self.dataset.select("train", self.task_classes[index])
        report = functools.partial(self.progress, index + 1) if self.progress else None
        is_labelled = self.true_labels or index == 0
        labels, n_classes = (truth, None) if is_labelled else (None, len(self.task_classes[index]))
        learned = learn_protocol_task(
            self.learner,
            source,
            labels=labels,
            n_classes=n_classes,
            progress=report,
            checkpoints=checkpoint,
            on_epoch=self._report_epoch,
        )
        seconds = dict(learned.seconds)
        if checkpoint and checkpoint.earlier_seconds:
            seconds["training"] += checkpoint.earlier_seconds
        accuracy = None if is_labelled else matched_accuracy(learned.labels, truth)
        return {"pseudo_label_accuracy": accuracy, "loss": learned.losses, "seconds": seconds}

    def _report_epoch(self, epoch: Epoch) -> None:
        for listener in self.on_epoch:
            listener(epoch)


def _describe_backends(device: torch.device) -> dict[str, str]:
    """Returns the backend that each operation uses on this device."""
    operations = ("assign", "kmeans", "herd", "scores", "task_confidence")
    return {op: backends.choose_backend(None, device, has_triton=op != "herd") for op in operations}


def _describe_machine(learner: Learner) -> dict[str, Any]:
    """Returns the versions and the hardware that can change the last bits of a result."""
    on_gpu = learner.device.type == "cuda"
    return {
        "ucl_fast": importlib.metadata.version("ucl-fast"),
        "torch": torch.__version__,
        "processor": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(learner.device) if on_gpu else None,
    }
