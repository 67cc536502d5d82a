"""Stores and restores each step's model, to score detectors on or to start another run from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.datasets import Dataset
from ucl_fast.experiment.class_order import CLASS_ORDER, plan_tasks
from ucl_fast.experiment.migrations import upgrade_config
from ucl_fast.experiment.own_objects import OWN_OBJECTS, OwnObjects, component_key
from ucl_fast.experiment.run_folder import MODEL_CHECKSUM, TRUE_LABELS, RunFolder
from ucl_fast.learner.access import method_state_of, settings_of, snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.persistence.without_images import restore_with_images, strip_images
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.state import State
from ucl_fast.store.documents import describe_differences
from ucl_fast.store.tensors import add_prefix, json_to_tensor, select_prefix, tensor_to_json

# These keys of a config say where the data lay, how it is divided and how the run is tested. They
# do not change how a given task is learned.
_NOT_ABOUT_LEARNING = {
    *("data", "data_checksum", "device", "ranks"),
    *("step_size", "first_task", "tasks", "order_seed", CLASS_ORDER, "classes", TRUE_LABELS),
    *("detector", component_key("detector"), "detectors"),
}
_LEARNING_COMPONENTS = {"backbone", "method", "clusterer", "augment", "schedule"}


def pack_step_model(learner: Learner, dataset: Dataset) -> dict[str, Tensor]:
    """Returns the tensors of a step's model file. A frozen backbone is only in the first step's."""
    state = snapshot_of(learner).state
    tensors = strip_images(state) | add_prefix(method_state_of(learner), "method")
    if state.keeps_features and state.catalogue.n_tasks > 1:
        tensors = {name: t for name, t in tensors.items() if not name.startswith("encoder.")}
    run = {"settings": settings_of(learner).to_json(), "data": dataset.unordered_checksum}
    return tensors | {"run": json_to_tensor(run)}


class StepModels:
    """Restores the models of a run folder. Steps count from 0.

    Args:
        folder: The run's folder.
        results: What its results.json holds.
        dataset: The run's data, with its rows in any order.

    Raises:
        ValueError: If the folder keeps no models, or ran on other data.
    """

    def __init__(self, folder: RunFolder, results: dict[str, Any], dataset: Dataset) -> None:
        self.folder, self.dataset, self._results = folder, dataset, results
        self.config, self.steps = results["config"], results["steps"]
        first = folder.read_model(0, results)
        self._first_encoder = add_prefix(select_prefix(first, "encoder"), "encoder")
        self._last_read = 0, first
        run = tensor_to_json(first["run"])
        self.stored_settings: dict[str, Any] = run["settings"]
        if run["data"] != dataset.unordered_checksum:
            raise ValueError(
                f"{folder.path} ran on {self.config['data']}, and {dataset.name} holds other "
                "images or labels; expected the same ones, of the same type, in any order"
            )
        self.task_classes = plan_tasks(dataset, self.config)

    def read_state(self, step: int, settings: Settings, device: torch.device) -> State:
        """Returns the learner's state after this step."""
        tensors = self._first_encoder | self._read_model(step)
        images, _ = self.dataset.select("train", np.concatenate(self.task_classes[: step + 1]))
        return restore_with_images(tensors, images, settings, device)

    def read_method_state(self, step: int) -> dict[str, Tensor]:
        """Returns the method's state after this step, for `MethodState.restore`."""
        return select_prefix(self._read_model(step), "method")

    def _read_model(self, step: int) -> dict[str, Tensor]:
        """Returns a model file's tensors. The last file is cached, since steps come in order."""
        if self._last_read[0] != step:
            self._last_read = step, self.folder.read_model(step, self._results)
        return self._last_read[1]

    def find_shared(
        self, config: Mapping[str, Any], own_objects: OwnObjects, task_classes: list[np.ndarray]
    ) -> list[str]:
        """Returns the checksums of the first models that another run would train in the same way.

        Args:
            config: The other run's config.
            own_objects: The user's own objects in that run.
            task_classes: The classes of each of its tasks.

        Raises:
            ValueError: If there is no such model.
        """
        ignored = _NOT_ABOUT_LEARNING
        if not _LEARNING_COMPONENTS & own_objects.components.keys():
            ignored = ignored | {OWN_OBJECTS}  # That fingerprint is then of detectors alone.
        ours, theirs = (
            {key: value for key, value in each.items() if key not in ignored}
            for each in (config, upgrade_config(self.config, config, own_objects))
        )
        if other := describe_differences(ours, theirs):
            raise ValueError(f"start_from, {self.folder.path}, holds a run with another {other}")
        # The first task always has its true labels, so it is shared even if the later ones differ.
        same_labels = config.get(TRUE_LABELS) == self.config.get(TRUE_LABELS)
        shared: list[str] = []
        for step, wanted, learned in zip(self.steps, task_classes, self.task_classes, strict=False):
            if {*wanted} != {*learned} or (shared and not same_labels):
                break
            shared.append(step[MODEL_CHECKSUM])
        if not shared:
            seed = self.config["order_seed"]
            raise ValueError(
                f"start_from, {self.folder.path}, holds a run whose first task has other classes; "
                f"it has first_task {self.config['first_task']} and "
                + ("a class_order" if seed is None else f"order_seed {seed}")
            )
        return shared
