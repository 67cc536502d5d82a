"""Tests a learner after a task: known against novel images, and accuracy on the known ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.datasets import Dataset
from ucl_fast.data.images.pixels import to_float
from ucl_fast.data.rows import Rows
from ucl_fast.experiment.run_folder import StepRecord
from ucl_fast.learner.novelty.scoring import Scorer
from ucl_fast.learner.state.state import State, read_rows
from ucl_fast.metrics import forgetting, matched_hits
from ucl_fast.training.ranks import ALONE, Ranks

_SAMPLES_PER_CLASS = 8  # The report shows this many exemplars of each class.


class StepTest:
    """Runs a learner's model on the test images of the tasks up to `step`, and of the next one."""

    def __init__(
        self,
        state: State,
        dataset: Dataset,
        task_classes: Sequence[np.ndarray],
        step: int,
        ranks: Ranks = ALONE,
    ) -> None:
        self.state, self.ranks, self.learned_tasks = state, ranks, task_classes[: step + 1]
        source, labels = dataset.select("test", np.concatenate(task_classes[: step + 2]))
        batches = [*read_rows(source, state.framing, None)]
        self.images = Rows(torch.cat([batch.values for batch in batches]), batches[0].are_features)
        self.labels = torch.from_numpy(labels)
        self.is_novel = torch.from_numpy(~np.isin(labels, np.concatenate(self.learned_tasks)))
        self.outputs = state.model.outputs(self.images, ranks)
        self.left_out: dict[str, str] = {}
        """This has the reason for each detector that `record` found unsuitable."""

    def score(self, detector: Any) -> Tensor:
        """Returns each image's outlier score. A detector that needs fitting is fitted anew."""
        scorer = Scorer(self.state, detector, refit=True, ranks=self.ranks)
        return scorer(self.images, self.outputs).cpu()

    def accuracies(self, earlier: Sequence[dict[str, Any]], true_labels: bool) -> dict[str, Any]:
        """Returns the figures on the known images.

        After `record`, "left_out" has the reason for each detector that did not suit this step.

        Args:
            earlier: The figures of the steps before, for the forgetting.
            true_labels: Whether every task had its true labels. If so, a prediction must be the
                label itself, since a matching would forgive a forgotten class that is always
                taken for the same other one.
        """
        known = ~self.is_novel
        labels = self.labels[known].numpy()
        if true_labels:
            hits = self.state.predict_ids(self.outputs).cpu()[known].numpy() == labels
        else:
            winners = self.state.class_scores(self.outputs).argmax(1)
            hits = matched_hits(winners.cpu()[known], labels)
        by_task = [float(hits[np.isin(labels, classes)].mean()) for classes in self.learned_tasks]
        return {
            "classes": sum(map(len, self.learned_tasks)),
            "accuracy": float(hits.mean()),
            "task_accuracies": by_task,
            "forgetting": forgetting([*(step["task_accuracies"] for step in earlier), by_task]),
            **({"left_out": self.left_out} if self.left_out else {}),
        }

    def record(self, detectors: dict[str, Any]) -> StepRecord:
        """Returns the arrays that a run folder keeps. The last step has no scores."""
        scores = {}
        for name, detector in detectors.items() if self.is_novel.any() else ():
            try:
                scores[name] = self.score(detector)
            except ValueError as error:  # That is no reason to lose the training.
                self.left_out[name] = str(error)
        return StepRecord(
            outputs=self.outputs,
            labels=self.labels,
            is_novel=self.is_novel,
            knowledge=self.state.knowledge,
            scores=scores,
            samples=_first_exemplars(self.state),
        )


def _first_exemplars(state: State) -> Tensor:
    """Returns a few exemplars of each class of the latest task, padded with black images."""
    images, labels = state.memory.images, state.memory.labels
    if state.keeps_features or not len(images):
        return torch.empty(0, dtype=torch.uint8)
    classes = state.catalogue.learned[-state.model.head.task_sizes[-1] :]
    samples = torch.zeros(len(classes), _SAMPLES_PER_CLASS, *images.shape[1:], dtype=torch.uint8)
    for row, label in zip(samples, classes, strict=True):
        first = images[labels == label][:_SAMPLES_PER_CLASS]
        row[: len(first)] = (to_float(first) * 255).round()
    return samples
