"""Reads and writes a run's folder: results.json, and each step's arrays and model."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ucl_fast.learner.novelty.detectors import Knowledge
from ucl_fast.models.network import Outputs
from ucl_fast.store.checksums import hash_bytes, verify_checksum
from ucl_fast.store.documents import FORMATS, read_json
from ucl_fast.store.safe_files import write_atomically
from ucl_fast.store.tensors import add_prefix, pack_tensors, read_tensors, select_prefix

TRUE_LABELS = "true_labels"
"""This key is in a run's config only if every task was learned from its true labels."""
MODEL_CHECKSUM = "model_checksum"
"""This key is in the entry of each step whose model the folder keeps."""


@dataclass(frozen=True)
class StepRecord:
    """One step's arrays, for the test images of all tasks so far and of the next one."""

    outputs: Outputs
    labels: Tensor
    """These are the images' true classes."""
    is_novel: Tensor
    """This is true for the images of the next task."""
    knowledge: Knowledge
    """This is what detectors are fitted on."""
    scores: dict[str, Tensor]
    """These are each detector's outlier scores."""
    samples: Tensor
    """These are the first exemplars of the task's classes, uint8 (classes, 8, c, h, w), if any."""


class RunFolder:
    """A run's files, which docs/reference/formats.md describes. Steps count from 0."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.results_path = self.path / "results.json"

    def write_results(self, results: dict[str, Any]) -> None:
        write_atomically(self.results_path, (json.dumps(results, indent=2) + "\n").encode())

    def read_results(self) -> dict[str, Any]:
        """Returns what results.json holds. Its checksum is checked if it has one."""
        if not self.results_path.exists():
            raise FileNotFoundError(f"{self.path} is not a run folder: it has no results.json")
        results = read_json(self.results_path, FORMATS["results"])
        if not {"config", "steps"} <= results.keys():
            raise ValueError(f"{self.results_path} was not written by ucl_fast")
        if "checksum" in results:
            verify_checksum(results, self.results_path)
        return results

    def write_step(self, step: int, record: StepRecord) -> str:
        """Writes a step's arrays, and returns the file's checksum."""
        knowledge = record.knowledge
        tensors = {
            "features": record.outputs.features,
            "logits": record.outputs.logits,
            "labels": record.labels,
            "is_novel": record.is_novel,
            "reference_features": knowledge.features,
            "reference_logits": knowledge.all_logits(),
            "reference_labels": knowledge.labels,
            "weight_norms": knowledge.weight_norms,
            "task_sizes": record.labels.new_tensor(knowledge.task_sizes),
            "samples": record.samples,
            **add_prefix(record.scores, "scores"),
        }
        return _write_tensors(self._tensors_path("step", step), tensors)

    def read_step(self, step: int, results: dict[str, Any] | None = None) -> StepRecord:
        """Returns a step's arrays. Passing the folder's `results` saves reading them again."""
        path, entry = (
            self._tensors_path("step", step),
            (results or self.read_results())["steps"][step],
        )
        if MODEL_CHECKSUM in entry and "checksum" not in entry:
            raise ValueError(
                f"{self.path} holds a run's models without their outputs; give evaluate the run's "
                "data too, as data= or --data"
            )
        tensors = read_tensors(path, entry.get("checksum"))
        try:
            return StepRecord(
                outputs=Outputs(tensors["features"], tensors["logits"]),
                labels=tensors["labels"],
                is_novel=tensors["is_novel"],
                knowledge=Knowledge(
                    features=tensors["reference_features"],
                    labels=tensors["reference_labels"],
                    logits=tensors["reference_logits"],
                    weight_norms=tensors["weight_norms"],
                    task_sizes=tensors["task_sizes"].tolist(),
                ),
                scores=select_prefix(tensors, "scores"),
                samples=tensors["samples"],
            )
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks {error}") from None

    def write_model(self, step: int, tensors: dict[str, Tensor]) -> str:
        """Writes a step's model, and returns the file's checksum."""
        return _write_tensors(self._tensors_path("model", step), tensors)

    def read_model(self, step: int, results: dict[str, Any] | None = None) -> dict[str, Tensor]:
        """Returns a step's model. Passing the folder's `results` saves reading them again."""
        entry = (results or self.read_results())["steps"][step]
        if MODEL_CHECKSUM not in entry:
            raise ValueError(
                f"{self.path} has no model of task {step + 1}, since the version that ran it kept "
                "none; evaluate it without its data, or run it again"
            )
        return read_tensors(self._tensors_path("model", step), entry[MODEL_CHECKSUM])

    def _tensors_path(self, kind: str, step: int) -> Path:
        return self.path / f"{kind}-{step + 1:02}.safetensors"


def _write_tensors(path: Path, tensors: dict[str, Tensor]) -> str:
    content = pack_tensors(tensors)
    write_atomically(path, content)
    return hash_bytes(content)
