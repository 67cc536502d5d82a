"""Checkpoints, which let a run go on after a kill and end as if there had been none."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ucl_fast.experiment.migrations import upgrade_config
from ucl_fast.experiment.own_objects import OwnObjects
from ucl_fast.experiment.report import write_report
from ucl_fast.experiment.run_folder import MODEL_CHECKSUM, RunFolder, StepRecord
from ucl_fast.learner.access import ranks_of, restore_checkpoint, restore_saved, to_checkpoint
from ucl_fast.learner.learner import Learner
from ucl_fast.store.documents import describe_differences
from ucl_fast.store.lock import lock_folder
from ucl_fast.store.store import Contents, Store
from ucl_fast.store.tensors import add_prefix, select_prefix

INTERVAL = 60.0
"""Within a task, at least this many seconds pass between two checkpoints."""


class OtherRunError(FileExistsError):
    """The folder holds something other than the run that was asked for."""


class _Found(NamedTuple):
    """What a run's folder held when it was opened. A new folder has none of these."""

    checkpoint: Contents | None = None
    finished_results: dict[str, Any] | None = None
    has_saved_learner: bool = False


class Checkpoint:
    """A run's finished steps, the learner after them, and the training state of the current task.

    It is the trainer's checkpoint sink. All ranks make the same calls, and the first rank does the
    reading and writing.

    Args:
        folder: The run's folder.
        learner: The run's learner, which has not learned yet.
        header: The entries of results.json that come before the steps, such as "config".
        own_objects: The user's own objects that the config identifies.
    """

    def __init__(
        self, folder: RunFolder, learner: Learner, header: dict[str, Any], own_objects: OwnObjects
    ) -> None:
        self.steps: list[dict[str, Any]] = []
        """These are the finished steps' entries in the results."""
        self.finished_results: dict[str, Any] | None = None
        """These are the results if the folder holds the whole run, and None otherwise."""
        self.earlier_seconds = 0.0
        """This is how long earlier processes spent on training the current task."""
        self._folder, self._learner = folder, learner
        self._header, self._own_objects = header, own_objects
        self._store = Store(folder.path, "checkpoint")
        self._on_first_rank = ranks_of(learner).on_first
        self._training_state: dict[str, Tensor] = {}
        self._saved_at = self._started_at = time.monotonic()

    @contextlib.contextmanager
    def open(self) -> Iterator["Checkpoint"]:
        """Locks the folder, and restores the learner to the point that the run had reached.

        Raises:
            OtherRunError: If the folder holds another run, or a learner of no run.
        """
        with contextlib.ExitStack() as stack:
            found = self._on_first_rank(lambda: self._lock_and_read(stack))
            self.finished_results = found.finished_results
            if found.has_saved_learner:
                restore_saved(self._learner, self._folder.path)
            if found.checkpoint:
                values, tensors = found.checkpoint.values, found.checkpoint.tensors
                self.steps, self.earlier_seconds = values["steps"], values["seconds"]
                self._training_state = select_prefix(tensors, "training")
                if "catalogue" in values:  # There is no learner before the first step ends.
                    restore_checkpoint(self._learner, values, tensors)
            yield self

    def _lock_and_read(self, stack: contextlib.ExitStack) -> _Found:
        """Returns what the folder holds of this run. A new folder gets an empty checkpoint."""
        path = self._folder.path
        stack.enter_context(lock_folder(path))
        has_learner = Store(path, "learner").exists()
        if self._store.exists():
            checkpoint = self._store.read()
            values = checkpoint.values
            self._check_config(values["config"])
            if has_learner and len(values["steps"]) < values["config"]["tasks"]:
                raise OtherRunError(f"{path} has gained a saved learner; move that out first")
            if other := describe_differences(self._header["machine"], values["machine"]):
                message = f"{path} was started with another {other}, so its last bits may differ"
                warnings.warn(message, stacklevel=2)
            return _Found(checkpoint=checkpoint)
        if self._folder.results_path.exists():
            results = self._folder.read_results()
            self._check_config(results["config"])
            if len(results["steps"]) != results["config"]["tasks"]:
                raise OtherRunError(f"{path} holds part of this run, but not its checkpoint.json")
            self._store.remove()  # A kill in `finish` may have left the checkpoint's tensors.
            return _Found(finished_results=results, has_saved_learner=has_learner)
        if has_learner:
            raise OtherRunError(f"{path} holds a saved learner; choose another folder")
        self._write({})
        return _Found()

    def _check_config(self, stored: dict[str, Any]) -> None:
        config = self._header["config"]
        if other := describe_differences(config, upgrade_config(stored, config, self._own_objects)):
            raise OtherRunError(
                f"{self._folder.path} holds a run with another {other}; choose a new folder"
            )

    def recall(self) -> dict[str, Tensor]:
        """Returns the current task's saved training state, which is empty if there is none."""
        self._started_at = time.monotonic()
        return self._training_state

    def offer(self, state: Callable[[], dict[str, Tensor]]) -> None:
        """Saves the training state that `state` returns, if the last save is `INTERVAL` ago."""

        def save_if_due() -> None:
            if (now := time.monotonic()) - self._saved_at >= INTERVAL:
                self._write(state(), self.earlier_seconds + now - self._started_at)

        self._on_first_rank(save_if_due)

    def add_step(self, step: dict[str, Any], record: StepRecord, model: dict[str, Tensor]) -> None:
        """Writes a finished step's arrays and model, and then a checkpoint that includes it."""

        def write_files() -> dict[str, str]:
            return {
                "checksum": self._folder.write_step(len(self.steps), record),
                MODEL_CHECKSUM: self._folder.write_model(len(self.steps), model),
            }

        self.steps = [*self.steps, step | self._on_first_rank(write_files)]
        self._training_state, self.earlier_seconds = {}, 0.0
        self._on_first_rank(lambda: self._write({}))

    def write_results(self, results: dict[str, Any]) -> None:
        self._on_first_rank(lambda: self._folder.write_results(results))

    def finish(self, results: dict[str, Any]) -> None:
        """Writes the results, the learner and the report, and then removes the checkpoint.

        After a kill at any point before that, the next process does all of this again.
        """
        self.write_results(results)
        self._learner.save(self._folder.path, overwrite=True)
        self._on_first_rank(lambda: write_report([self._folder.path], self._folder.path))
        self._on_first_rank(self._store.remove)

    def _write(self, training_state: dict[str, Tensor], seconds: float = 0.0) -> None:
        values, tensors = to_checkpoint(self._learner) if self.steps else ({}, {})
        values |= {key: self._header[key] for key in ("config", "machine")}
        values |= {"steps": self.steps, "seconds": seconds}
        self._store.write(values, tensors | add_prefix(training_state, "training"))
        self._saved_at = time.monotonic()
