"""The packages above `learner/` read and drive a learner through these calls.

The engine itself never leaves this package. What these calls return cannot change a learner, and
each call that does change one is a single, complete change.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ucl_fast.data.base import Source
from ucl_fast.data.progress import Progress
from ucl_fast.learner.edits.accept import accept_exactly, pool_batch
from ucl_fast.learner.edits.learn import learn_source
from ucl_fast.learner.engine import Outcome
from ucl_fast.learner.labels.spelling import Label
from ucl_fast.learner.learner import LearnedTask, Learner, report_task
from ucl_fast.learner.novelty.discovery import Discovery
from ucl_fast.learner.novelty.scoring import Scorer
from ucl_fast.learner.persistence import storage
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.snapshot import Snapshot
from ucl_fast.learner.state.state import State
from ucl_fast.ops.inputs import Array
from ucl_fast.training.epochs import OnEpoch
from ucl_fast.training.ranks import Ranks
from ucl_fast.training.trainer import CheckpointSink


def snapshot_of(learner: Learner) -> Snapshot:
    """Returns the learner's state and history as they are now. Later changes leave it alone."""
    return learner._engine.snapshot


def settings_of(learner: Learner) -> Settings:
    """Returns the settings that the learner was made with."""
    return learner._engine.settings


def catalogue_of(learner: Learner) -> Catalogue:
    """Returns the learner's classes. Before it has learned, those are its classifier's, or none."""
    return learner._engine.catalogue


def ranks_of(learner: Learner) -> Ranks:
    """Returns the processes that share the learner's work."""
    return learner._engine.ranks


def scorer_of(learner: Learner, detector: Any = None) -> Scorer:
    """Returns this detector, or the learner's own, fitted on what the learner knows now."""
    return learner._engine.scorer(detector)


def method_state_of(learner: Learner) -> Mapping[str, Tensor]:
    """Returns the method's state as it was when the last task ended."""
    return learner._engine.captured_method()


def remember_batch(learner: Learner, found: Discovery) -> None:
    """Adds the rows of a discovery to the learner's pool, and learns none of its classes."""
    engine = learner._engine
    engine.change(lambda: pool_batch(engine, found))


def accept_reviewed(
    learner: Learner, found: Discovery, labels: Mapping[int, Label], names: Mapping[int, str]
) -> None:
    """Gives each listed row exactly its label. No other row of the discovery is learned."""
    engine = learner._engine
    engine.change(lambda: accept_exactly(engine, found, labels, names))


def learn_protocol_task(
    learner: Learner,
    source: Source,
    *,
    labels: Array | None,
    n_classes: int | None,
    progress: Progress | None,
    checkpoints: CheckpointSink | None,
    on_epoch: OnEpoch | None = None,
) -> LearnedTask:
    """Learns one task of an experiment: with checkpoints during training, and with no undo step."""
    engine = learner._engine

    def learn_without_history() -> Outcome:
        outcome = learn_source(engine, source, labels, n_classes, progress, checkpoints, on_epoch)
        return outcome._replace(what=None)

    return report_task(engine.change(learn_without_history), None)


def restore_state(learner: Learner, state: State, method_state: Mapping[str, Tensor]) -> None:
    """Replaces all that the learner has learned with this state, and empties its history."""
    learner._engine.start_from(Snapshot(state), method_state)


def restore_saved(learner: Learner, folder: Path) -> None:
    """Replaces all that the learner has learned with the learner that is saved in this folder."""
    storage.SavedLearner.read(folder).restore(learner._engine)


def to_checkpoint(learner: Learner) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the learner's state and its method's, as JSON values and tensors."""
    return storage.pack_checkpoint(learner._engine)


def restore_checkpoint(
    learner: Learner, values: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Gives the learner what `to_checkpoint` returned, in this release or an earlier one."""
    storage.unpack_checkpoint(learner._engine, values, tensors)
