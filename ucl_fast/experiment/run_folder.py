"""What a run leaves on disk: results.json, and each step's arrays."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from ucl_fast.learning.network import Outputs
from ucl_fast.learning.novelty import Knowledge

FORMAT = 1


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
    """(this task's classes, up to 8, c, h, w) uint8: the first exemplars of each."""


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.results_path = self.path / "results.json"

    def claim(self, config: dict[str, Any]) -> dict[str, Any] | None:
        """Makes the folder. It may hold a run of this configuration, whose results are returned."""
        earlier = self.read_results() if self.results_path.exists() else None
        if earlier:
            theirs = earlier["config"]
            ours = json.loads(json.dumps(config))
            if keys := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
                raise FileExistsError(
                    f"{self.path} holds a run with another {', '.join(keys)}; choose a new folder"
                )
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise PermissionError(f"{self.path} is not writable")
        return earlier

    def write(self, name: str, content: bytes) -> None:
        """A reader, or a kill, sees the whole old file or the whole new one."""
        partial = self.path / f".{name}.partial"
        partial.write_bytes(content)
        partial.replace(self.path / name)

    def write_results(self, results: dict[str, Any]) -> None:
        self.write(self.results_path.name, (json.dumps(results, indent=2) + "\n").encode())

    def read_results(self) -> dict[str, Any]:
        if not self.results_path.is_file():
            raise FileNotFoundError(f"{self.path} is not a run folder: it has no results.json")
        try:
            results = json.loads(self.results_path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{self.results_path} is not valid JSON: {error}") from None
        if not isinstance(results, dict) or not {"format", "config", "steps"} <= results.keys():
            raise ValueError(f"{self.results_path} was not written by ucl_fast")
        if results["format"] != FORMAT:
            raise ValueError(
                f"{self.results_path} has format {results['format']}; this version reads {FORMAT}"
            )
        return results

    def write_step(self, step: int, record: StepRecord) -> None:
        knowledge = record.knowledge
        tensors = {
            "features": record.outputs.features,
            "logits": record.outputs.logits,
            "labels": record.labels,
            "is_novel": record.is_novel,
            "reference_features": knowledge.reference.features,
            "reference_logits": knowledge.reference.logits,
            "reference_labels": knowledge.reference_labels,
            "weight_norms": knowledge.weight_norms,
            "task_sizes": record.labels.new_tensor(knowledge.task_sizes),
            "samples": record.samples,
            **{f"scores.{name}": scores for name, scores in record.scores.items()},
        }
        packed = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        self.write(_step_name(step), safetensors.torch.save(packed))

    def read_step(self, step: int) -> StepRecord:
        path = self.path / _step_name(step)
        try:
            held = safetensors.torch.load(path.read_bytes())
            reference = Outputs(held["reference_features"], held["reference_logits"])
            sizes = held["task_sizes"].tolist()
            return StepRecord(
                Outputs(held["features"], held["logits"]),
                held["labels"],
                held["is_novel"],
                Knowledge(reference, held["reference_labels"], held["weight_norms"], sizes),
                {k.removeprefix("scores."): v for k, v in held.items() if k.startswith("scores.")},
                held["samples"],
            )
        except (safetensors.SafetensorError, KeyError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None


def _step_name(step: int) -> str:
    return f"step-{step + 1:02}.safetensors"
