"""What lets a run go on after a kill, and end as if there had been none."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ucl_fast.experiment.report import write_report
from ucl_fast.experiment.run_folder import MODEL_CHECKSUM, RunFolder, StepRecord
from ucl_fast.learner.access import ranks_of, restore_checkpoint, restore_saved, to_checkpoint
from ucl_fast.learner.learner import Learner
from ucl_fast.store.files import Bundle, differences, locked, section

INTERVAL = 60.0  # the least seconds between two saves within a task
OWN_OBJECTS = "own_objects"  # in a run's config: the fingerprint of the user's own objects


def stored_config(folder: RunFolder) -> dict[str, Any] | None:
    """Of the run that the folder holds, if any."""
    if (bundle := Bundle(folder.path, "checkpoint")).exists():
        return dict(bundle.read_values()["config"])
    return folder.read_results()["config"] if folder.results_path.exists() else None


class OtherRunError(FileExistsError):
    """The folder holds something other than the run that was asked for."""


class Checkpoint:
    """The finished steps, the learner after them, and the training state of the task in hand.

    All ranks make the same calls, and the first does the reading and writing.
    """

    def __init__(self, folder: RunFolder, learner: Learner, header: dict[str, Any]) -> None:
        self.folder, self.learner, self.header = folder, learner, header
        self.steps: list[dict[str, Any]] = []
        self.finished: dict[str, Any] | None = None
        """The results, if the folder holds this run whole."""
        self.earlier_seconds = 0.0
        """What other processes spent on training the task in hand."""
        self._bundle, self._on_first = (
            Bundle(folder.path, "checkpoint"),
            ranks_of(learner).on_first,
        )
        self._training: dict[str, Tensor] = {}
        self._saved_at = self._started_at = time.monotonic()

    @contextlib.contextmanager
    def opened(self) -> Iterator["Checkpoint"]:
        """Takes the folder, and brings the learner to where the run had come."""
        with contextlib.ExitStack() as stack:
            self.finished, values, tensors = self._on_first(lambda: self._claim(stack))
            self.steps, self._training = values.get("steps", []), section(tensors, "training")
            self.earlier_seconds = values.get("seconds", 0.0)
            if values.get("is_saved"):
                restore_saved(self.learner, self.folder.path)
            elif "catalogue" in values:
                restore_checkpoint(self.learner, values, tensors)
            yield self

    def _claim(self, stack: contextlib.ExitStack) -> tuple[Any, dict[str, Any], dict[str, Tensor]]:
        path = self.folder.path
        stack.enter_context(locked(path))
        saved = Bundle(path, "learner")
        if self._bundle.exists():
            values, tensors = self._bundle.read()
            self._check_config(values["config"])
            if saved.exists() and len(values["steps"]) < values["config"]["tasks"]:
                raise OtherRunError(f"{path} has gained a saved learner; move that out first")
            if other := differences(self.header["machine"], values["machine"]):
                message = f"{path} was started with another {other}, so its last bits may differ"
                warnings.warn(message, stacklevel=2)
            return None, values, tensors
        if self.folder.results_path.exists():
            results = self.folder.read_results()
            self._check_config(results["config"])
            if len(results["steps"]) == results["config"]["tasks"]:
                self._bundle.remove_tensors(but=None)  # a kill in `finish` may have left them
                return results, {"is_saved": saved.exists()}, {}
            raise OtherRunError(f"{path} holds part of this run, but not its checkpoint.json")
        if saved.exists():
            raise OtherRunError(f"{path} holds a saved learner; choose another folder")
        self._write({})
        return None, {}, {}

    def _check_config(self, theirs: dict[str, Any]) -> None:
        ours = self.header["config"]
        unrecorded = {} if OWN_OBJECTS in theirs else {OWN_OBJECTS: None}
        if other := differences(ours | unrecorded, theirs):
            raise OtherRunError(
                f"{self.folder.path} holds a run with another {other}; choose a new folder"
            )
        if unrecorded and OWN_OBJECTS in ours:
            warnings.warn(
                f"{self.folder.path} does not record the attributes of your own objects; if they "
                "have changed since it was started, choose a new folder",
                stacklevel=2,
            )

    def recall(self) -> dict[str, Tensor]:
        self._started_at = time.monotonic()
        return self._training

    def offer(self, state: Callable[[], dict[str, Tensor]]) -> None:
        def save_if_due() -> None:
            if (now := time.monotonic()) - self._saved_at >= INTERVAL:
                self._write(state(), self.earlier_seconds + now - self._started_at)

        self._on_first(save_if_due)

    def add_step(self, step: dict[str, Any], record: StepRecord, model: dict[str, Tensor]) -> None:
        def write() -> dict[str, str]:
            return {
                "checksum": self.folder.write_step(len(self.steps), record),
                MODEL_CHECKSUM: self.folder.write_model(len(self.steps), model),
            }

        self.steps = [*self.steps, step | self._on_first(write)]
        self._training, self.earlier_seconds = {}, 0.0
        self._on_first(lambda: self._write({}))

    def write_results(self, results: dict[str, Any]) -> None:
        self._on_first(lambda: self.folder.write_results(results))

    def finish(self, results: dict[str, Any]) -> None:
        """The checkpoint goes last, so a kill before that brings the next process here again."""
        self.write_results(results)
        self.learner.save(self.folder.path, overwrite=True)
        self._on_first(lambda: write_report([self.folder.path], self.folder.path))
        self._on_first(self._bundle.remove)

    def _write(self, training: dict[str, Tensor], seconds: float = 0.0) -> None:
        values, tensors = to_checkpoint(self.learner) if self.steps else ({}, {})
        values |= {key: self.header[key] for key in ("config", "machine")}
        values |= {"steps": self.steps, "seconds": seconds}
        tensors |= {f"training.{name}": tensor for name, tensor in training.items()}
        self._bundle.write(*self._bundle.prepare(values, tensors))
        self._saved_at = time.monotonic()
