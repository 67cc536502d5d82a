"""What a run leaves on disk: results.json, and each step's arrays and model."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ucl_fast.learner.novelty.detectors import Knowledge
from ucl_fast.models.network import Outputs
from ucl_fast.store.files import (
    check_seal,
    digest,
    pack,
    read_json,
    section,
    unpack,
    write_whole,
)

FORMAT = 1
TRUE_LABELS = "true_labels"  # in the config of a run whose every task had them, and of no other
MODEL_CHECKSUM = "model_checksum"  # in each step whose model is kept


@dataclass(frozen=True)
class StepRecord:
    """The test images of all tasks so far and of the next one, as the learner saw them."""

    outputs: Outputs
    labels: Tensor
    """The true classes."""
    is_novel: Tensor
    knowledge: Knowledge
    scores: dict[str, Tensor]
    samples: Tensor
    """(this task's classes, up to 8, c, h, w) uint8: the first exemplars of each; or empty."""


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.results_path = self.path / "results.json"

    def write_results(self, results: dict[str, Any]) -> None:
        write_whole(self.results_path, (json.dumps(results, indent=2) + "\n").encode())

    def read_results(self) -> dict[str, Any]:
        if not self.results_path.exists():
            raise FileNotFoundError(f"{self.path} is not a run folder: it has no results.json")
        results = read_json(self.results_path, FORMAT)
        if not {"config", "steps"} <= results.keys():
            raise ValueError(f"{self.results_path} was not written by ucl_fast")
        if "checksum" in results:
            check_seal(results, self.results_path)
        return results

    def write_step(self, step: int, record: StepRecord) -> str:
        """Returns the file's checksum."""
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
            **{f"scores.{name}": scores for name, scores in record.scores.items()},
        }
        return _write_tensors(self._file("step", step), tensors)

    def read_step(self, step: int) -> StepRecord:
        path, entry = self._file("step", step), self.read_results()["steps"][step]
        if MODEL_CHECKSUM in entry and "checksum" not in entry:
            raise ValueError(
                f"{self.path} holds a run's models without their outputs; give evaluate the run's "
                "data too, as data= or --data"
            )
        held = unpack(path, entry.get("checksum"))
        try:
            features, labels, logits = (
                held[f"reference_{name}"] for name in ("features", "labels", "logits")
            )
            sizes = held["task_sizes"].tolist()
            return StepRecord(
                Outputs(held["features"], held["logits"]),
                held["labels"],
                held["is_novel"],
                Knowledge(features, labels, logits, held["weight_norms"], sizes),
                section(held, "scores"),
                held["samples"],
            )
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks {error}") from None

    def write_model(self, step: int, tensors: dict[str, Tensor]) -> str:
        """Returns the file's checksum."""
        return _write_tensors(self._file("model", step), tensors)

    def read_model(self, step: int) -> dict[str, Tensor]:
        entry = self.read_results()["steps"][step]
        if MODEL_CHECKSUM not in entry:
            raise ValueError(
                f"{self.path} has no model of task {step + 1}, since the version that ran it kept "
                "none; evaluate it without its data, or run it again"
            )
        return unpack(self._file("model", step), entry[MODEL_CHECKSUM])

    def _file(self, kind: str, step: int) -> Path:
        return self.path / f"{kind}-{step + 1:02}.safetensors"


def _write_tensors(path: Path, tensors: dict[str, Tensor]) -> str:
    content = pack(tensors)
    write_whole(path, content)
    return digest(content)
