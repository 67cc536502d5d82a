"""Writes a run's losses, rates and results for TensorBoard."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ucl_fast.training.epochs import Epoch

_ACCURACIES = ("classes", "accuracy", "forgetting", "pseudo_label_accuracy")


def import_writer() -> Any:
    """Returns torch's `SummaryWriter`, or raises an ImportError that says what to install."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ImportError(
            "tensorboard is on, and needs that package: pip install 'ucl-fast[tensorboard]'"
        ) from None
    return SummaryWriter


class TensorboardLog:
    """Writes `training`, by epochs counted over all tasks, and `results`, by task.

    A resumed run repeats the epochs since its checkpoint. TensorBoard drops the earlier points from
    a given step on, in all curves of a folder, so the two axes need a folder each.

    Args:
        folder: The folder of those two.
        steps: The results' entries of the steps that are finished already.
    """

    def __init__(self, folder: Path, steps: Sequence[Mapping[str, Any]]) -> None:
        self._folder = folder
        self._writers: dict[str, Any] = {}
        self._n_steps = self._earlier_epochs = 0
        is_resumed = (folder / "training").exists()
        self._last_epoch = sum(len(step["loss"]) for step in steps) if is_resumed else 0
        self.add_steps(steps)

    def add_epoch(self, epoch: Epoch) -> None:
        """Writes an epoch of the task that follows the finished steps."""
        self._last_epoch = self._earlier_epochs + epoch.epoch
        values = {"loss": epoch.loss, "lr": epoch.lr, "seconds": epoch.seconds, "task": epoch.task}
        self._write("training", self._last_epoch, values)

    def add_steps(self, steps: Sequence[Mapping[str, Any]]) -> None:
        """Writes the results of the new ones of these steps, and any losses not yet written."""
        for step in steps[self._n_steps :]:
            self._n_steps += 1
            for number, loss in enumerate(step["loss"], self._earlier_epochs + 1):
                if number > self._last_epoch:
                    self._write("training", number, {"loss": loss, "task": self._n_steps})
            self._earlier_epochs += len(step["loss"])
            values = {key: step[key] for key in _ACCURACIES}
            for detector, metrics in (step["ood"] or {}).items():
                values |= {f"{metric}/{detector}": value for metric, value in metrics.items()}
            self._write("results", self._n_steps, values)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _write(self, name: str, step: int, values: Mapping[str, float | None]) -> None:
        """Writes one point of each curve. It is on disk before a checkpoint can pass it."""
        if name not in self._writers:
            self._writers[name] = import_writer()(str(self._folder / name), purge_step=step)
        for tag, value in values.items():
            if value is not None:
                self._writers[name].add_scalar(tag, value, step)
        self._writers[name].flush()
