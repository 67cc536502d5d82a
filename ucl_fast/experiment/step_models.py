"""The model that a run keeps after each task, to score detectors on or to go on from."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.base import ArraySource
from ucl_fast.data.datasets import Dataset
from ucl_fast.experiment.checkpoint import OWN_OBJECTS
from ucl_fast.experiment.class_order import split_classes
from ucl_fast.experiment.run_folder import MODEL_CHECKSUM, TRUE_LABELS, RunFolder
from ucl_fast.learner.access import method_state_of, settings_of, snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.persistence.without_images import with_images, without_images
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.state import State
from ucl_fast.store.files import differences, section
from ucl_fast.store.parts import as_bytes, from_bytes

# These say where a run's data lay, how it is divided and how it is tested, not how it learns.
_NOT_OF_LEARNING = {
    *("data", "data_checksum", "device", "ranks"),
    *("step_size", "first_task", "tasks", "order_seed", "classes", TRUE_LABELS),
    *("detector", "detector_checksum", "detectors"),
}
_OWN_PARTS = {f"{part}_checksum" for part in ("backbone", "method", "clusterer", "augment")}


def step_model(learner: Learner, dataset: Dataset) -> dict[str, Tensor]:
    """Returns the tensors of a step's model file. A frozen backbone is only in the first step's."""
    state, method = snapshot_of(learner).state, method_state_of(learner)
    tensors = without_images(state) | {f"method.{name}": t for name, t in method.items()}
    if state.keeps_features and state.catalogue.n_tasks > 1:
        tensors = {name: t for name, t in tensors.items() if not name.startswith("encoder.")}
    run = {"settings": settings_of(learner).stored(), "data": dataset.unordered_checksum}
    return tensors | {"run": as_bytes(run)}


class StepModels:
    """Restores the models of a run folder, given its data set with the rows in any order."""

    def __init__(self, path: str | os.PathLike[str], dataset: Dataset) -> None:
        self.folder, self.dataset = RunFolder(path), dataset
        results = self.folder.read_results()
        self.config, self.steps = results["config"], results["steps"]
        self._first = self.folder.read_model(0)
        run = from_bytes(self._first["run"])
        self.stored_settings: dict[str, Any] = run["settings"]
        if run["data"] != dataset.unordered_checksum:
            raise ValueError(
                f"{self.folder.path} ran on {self.config['data']}, and {dataset.name} holds other "
                "images or labels; expected the same ones, of the same type, in any order"
            )
        keys = "step_size", "first_task", "tasks", "order_seed"
        self.plan = split_classes(len(dataset.class_names), *(self.config[key] for key in keys))

    def state(self, step: int, settings: Settings, device: torch.device) -> State:
        """Returns the learner's state after this step, counted from 0."""
        encoder = {f"encoder.{name}": t for name, t in section(self._first, "encoder").items()}
        tensors = encoder | self.folder.read_model(step)
        rows = np.isin(self.dataset.y_train, np.concatenate(self.plan[: step + 1]))
        return with_images(tensors, ArraySource(self.dataset.x_train[rows]), settings, device)

    def method_state(self, step: int) -> dict[str, Tensor]:
        """Returns what the method had kept after this step, for `MethodState.restore`."""
        return section(self.folder.read_model(step), "method")

    def shared_with(self, config: Mapping[str, Any], plan: list[np.ndarray]) -> list[str]:
        """Returns the checksums of the first models that another run would train in the same way.

        Raises:
            ValueError: If there is none.
        """
        # With no part of the user's own in the learner, the fingerprint is of detectors alone.
        ignored = _NOT_OF_LEARNING | (set() if _OWN_PARTS & config.keys() else {OWN_OBJECTS})
        ours, theirs = (
            {key: value for key, value in each.items() if key not in ignored}
            for each in (config, self.config)
        )
        if other := differences(ours, theirs):
            raise ValueError(f"start_from, {self.folder.path}, holds a run with another {other}")
        same_labels = config.get(TRUE_LABELS) == self.config.get(TRUE_LABELS)
        shared: list[str] = []
        for step, wanted, learned in zip(self.steps, plan, self.plan, strict=False):
            if {*wanted} != {*learned} or (shared and not same_labels):
                break
            shared.append(step[MODEL_CHECKSUM])
        if not shared:
            raise ValueError(
                f"start_from, {self.folder.path}, holds a run whose first task has other classes; "
                f"it has first_task {self.config['first_task']} and order_seed "
                f"{self.config['order_seed']}"
            )
        return shared
