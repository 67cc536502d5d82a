"""A classifier that learns task after task, with labels or without."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ucl_fast.data.open import Inputs, open_source
from ucl_fast.data.rows import Progress, between
from ucl_fast.learner import evaluation as evaluating
from ucl_fast.learner.edits import accept as accepting
from ucl_fast.learner.edits import classes as editing
from ucl_fast.learner.edits import learn as teaching
from ucl_fast.learner.edits import rebuild
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.evaluation import Evaluation
from ucl_fast.learner.novelty import discover as discovering
from ucl_fast.learner.novelty import scoring
from ucl_fast.learner.novelty.discover import Discovery
from ucl_fast.learner.novelty.scoring import Decisions, Explained
from ucl_fast.learner.persistence import storage
from ucl_fast.learner.settings import Settings, make_settings, restored
from ucl_fast.learner.state.history import Change
from ucl_fast.learner.state.memory import ExemplarMemory
from ucl_fast.learner.state.records import records_of
from ucl_fast.learner.state.state import State, read_rows
from ucl_fast.models.heads import Head
from ucl_fast.models.network import Encoder, Network
from ucl_fast.ops.devices import moved, no_autocast
from ucl_fast.ops.inputs import Array, check_count, check_real, like
from ucl_fast.training.context import check_device
from ucl_fast.training.methods import Method
from ucl_fast.training.ranks import ALONE, Ranks
from ucl_fast.training.trainer import Augment

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class LearnedTask:
    """What one call of `learn` or `accept` did."""

    classes: list[int]
    """The ids of the new classes."""
    labels: Array
    """The id that each image was given."""
    losses: list[float]
    """Each epoch's mean loss."""
    seconds: dict[str, float]
    """The time spent on features, clustering, training and herding."""
    copies: int = 0
    """How many images were copies or near-copies of others, and so counted once with them."""


class Learner:
    """Learns new classes from labelled, unlabelled or mixed images, and keeps the old ones.

    Wherever it takes images, it takes an array, a folder, a table, a dataset, a list of images or
    paths, or one image. Arrays are uint8 (n, h, w, c) or (n, h, w), or float (n, c, h, w) in
    [0, 1]; with no backbone, embeddings (n, d). A call that raises leaves the
    learner as it was, and threads may share one. `progress` is called with the work done and the
    work in all.

    Args:
        backbone: "resnet32", trained from scratch; a pretrained "dinov2-small", "timm:NAME" or
            "torchvision:NAME"; a module from normalised images to features, which is copied; or
            None for embeddings. To keep a trained model's answers, give it as `classifier`.
        classifier: Your module or function, from a batch of images or embeddings to logits. It is
            never changed, and answers for each row that no later class takes. The backbone, which
            is frozen, supplies novelty and those classes.
        class_names: One for each of the classifier's logits, whose class i has the id i.
        classifier_transform: Makes the classifier's input from a PIL image of its original size.
            With none, it gets floats (n, c, h, w) in [0, 1], neither scaled nor normalised.
        method: "distill", "lucir", "refine", a `Method`, or "prototypes", which leaves the backbone
            frozen. The default is "prototypes" for a pretrained backbone or none, else "distill".
        memory: How many exemplars are kept, over all classes. The default is 2,000 images, or
            10,000 rows of features.
        memory_per_class: The memory grows to keep this many of each class. The default is 20 images
            or 30 rows of features, or 0 if `memory` is given.
        pool: How many rows that were seen and not learned are kept for later discoveries. The
            default is 5,000 rows of features, or 2,000 images.
        undo_depth: How many changes `undo` can take back.
        seed: Fixes the weights, the batches, the augmentation and the clustering.
        clusterer: "kmeans" (10 restarts), "cosine", "neighbours", a scikit-learn estimator with
            `n_clusters`, or a function of (features, n_clusters). The default is the method's.
        detector: A name or a detector, for `novelty`, `decide` and `discover`. The default is the
            method's.
        device: Any of torch's. The default is CUDA where there is a GPU, else the CPU.
        holdout: The share of each class, up to 50 images, that is kept out of training to set the
            threshold between known and novel.
        image_size: The side that images are scaled and cropped to. The default is a pretrained
            backbone's own; for others the first image's, or 32 for a folder and ResNet-32.
        value_range: Black and white in grey image files of more than 8 bits. The default is a scale
            that fits the first task; later images that do not fit it are refused.
        epochs: For each task. `first_epochs` sets the first task's apart.
        schedule: "one_cycle" rises to `lr` over 15% of the steps and falls along a cosine. "step"
            starts at `lr` and divides it by 10 after each quarter.
        augment: True for `CropFlip()`, False for none, a function of a float batch and a
            `torch.Generator`, or a transform of one image, such as torchvision's.
        mixed_precision: Trains the backbone in bfloat16.
        cuda_graph: Replays each step, with its augmentation and SGD, as one CUDA graph.
        process_group: Shares `learn`, `observe` and `accept` among its ranks. All make the same
            calls.
    """

    def __init__(
        self,
        *,
        backbone: str | nn.Module | None = "resnet32",
        classifier: Callable[[Tensor], Any] | None = None,
        class_names: Sequence[str] | None = None,
        classifier_transform: Callable[[Any], Any] | None = None,
        method: str | Method | None = None,
        memory: int | None = None,
        seed: int = 0,
        clusterer: Any = None,
        detector: Any = None,
        device: str | torch.device | None = None,
        holdout: float = 0.1,
        image_size: int | None = None,
        value_range: tuple[float, float] | None = None,
        memory_per_class: int | None = None,
        pool: int | None = None,
        undo_depth: int = 20,
        epochs: int = 20,
        first_epochs: int | None = None,
        batch_size: int = 128,
        lr: float = 0.1,
        momentum: float = 0.9,
        weight_decay: float = 5e-4,
        schedule: str = "one_cycle",
        augment: bool | Augment = True,
        mixed_precision: bool = False,
        cuda_graph: bool = False,
        process_group: Any = None,
    ) -> None:
        settings = make_settings(locals())
        self.device, ranks = check_device(device), Ranks(process_group)
        settings.training.check_place(self.device, ranks)
        self._engine = Engine(settings, self.device, ranks)

    @property
    def _state(self) -> State:
        return self._engine.state

    @property
    def _learned(self) -> State | None:
        state = self._engine.learned
        return state if state and state.catalogue.learned else None

    @property
    def model(self) -> Network:
        """Maps float images (n, c, h, w) in [0, 1] to logits, in the order of `classes`.

        It stays the same object, and has the latest weights after each change.
        """
        return self._engine.live_model

    @property
    def encoder(self) -> Encoder:
        """The model without its last layer."""
        return self.model.encoder

    @property
    def head(self) -> Head:
        """The model's last layer."""
        return self.model.head

    @property
    def memory(self) -> ExemplarMemory:
        """The exemplars: images, or features where the backbone is frozen."""
        state = self._learned
        return state.memory if state else ExemplarMemory(self._engine.settings.memory)

    @property
    def task_sizes(self) -> list[int]:
        """How many logits each task added."""
        return state.model.head.task_sizes if (state := self._learned) else []

    @property
    def classes(self) -> list[int]:
        """The class id of each logit. A merged class has several."""
        return list(state.catalogue.answers) if (state := self._learned) else []

    @property
    def names(self) -> dict[int, str]:
        """The name of each class that has one."""
        return {number: name for name, number in self._engine.catalogue.ids_by_name.items()}

    @property
    def config(self) -> dict[str, Any]:
        """The settings, as plain values. An object of the user's own appears by its name."""
        revision = (state := self._learned) and state.model.encoder.revision
        noted = {"backbone_revision": revision} if revision else {}
        return self._engine.settings.described() | noted | {"device": str(self.device)}

    def learn(
        self,
        images: Inputs,
        labels: Array | None = None,
        *,
        n_classes: int | None = None,
        progress: Progress | None = None,
    ) -> LearnedTask:
        """Learns the classes of `labels`, new or known, or `n_classes` found by clustering.

        With neither, the labels are the input's own: a folder's subfolders, a Dataset's second
        fields, or an .npz file's. They are whole numbers, which become the ids, or names. The
        first task needs labels if the backbone trains. An image that it holds under another label
        is moved, and a class that so loses all its images goes. A single label is every image's.
        Around a `classifier`, images with no labels take the learner's predictions.
        """
        source = open_source(images, labelled="train")
        outcome = self._change(teaching.learn, source, labels, n_classes, progress)
        return report_task(outcome, images)

    def _change(self, work: Callable[..., Outcome], *arguments: Any) -> Outcome:
        return self._engine.change(lambda: work(self._engine, *arguments))

    def predict(self, images: Inputs, *, progress: Progress | None = None) -> Array:
        """The class id of each image."""
        with no_autocast(self.device):
            state = self._state
            parts = scoring.passes(state, open_source(images), progress)
            return _like(torch.cat([state.ids_of(outputs) for _, outputs in parts]), images)

    def novelty(
        self, images: Inputs, *, detector: Any = None, progress: Progress | None = None
    ) -> Array:
        """Each image's outlier score: higher means more novel.

        A detector that has this learner's model or none gets its logits or features. If it needs
        fitting, a copy is fitted on the exemplars and the latest task's images.
        """
        with no_autocast(self.device):
            scorer = self._engine.scorer(detector)
            parts = read_rows(open_source(images), scorer.state.framing, None, progress)
            return _like(torch.cat([scorer(rows) for rows in parts]), images)

    def decide(
        self, images: Inputs, *, accept: float = 0.95, progress: Progress | None = None
    ) -> Decisions:
        """Each image's class, its outlier score and whether it is novel, from one pass.

        Args:
            accept: The share of known images that the threshold lets through.
        """
        with no_autocast(self.device):
            scorer = self._engine.scorer()
            fields = scoring.decide(scorer, open_source(images), accept, progress)
        return Decisions(*(_like(field, images) for field in fields))

    def explain(
        self, images: Inputs, *, accept: float = 0.95, progress: Progress | None = None
    ) -> Explained:
        """`decide`, with each image's p-value and its second nearest class."""
        with no_autocast(self.device):
            fields = scoring.explain(self._engine.scorer(), open_source(images), accept, progress)
        return Explained(*(None if field is None else _like(field, images) for field in fields))

    def embed(self, images: Inputs, *, progress: Progress | None = None) -> Array:
        """Each image's features."""
        with no_autocast(self.device):
            state = self._engine.begun
            parts = read_rows(open_source(images), state.framing, None, progress)
            return _like(torch.cat([state.features_of(rows) for rows in parts]), images)

    def evaluate(
        self,
        images: Inputs,
        labels: Array | None = None,
        *,
        accept: float = 0.95,
        progress: Progress | None = None,
    ) -> Evaluation:
        """Accuracy and false alarms by class, and the main confusions, on labelled images."""
        source = open_source(images, labelled="test")
        with no_autocast(self.device):
            return evaluating.evaluate(self._engine.scorer(), source, labels, accept, progress)

    def discover(
        self,
        batch: Inputs,
        *,
        accept: float = 0.95,
        min_size: int = 15,
        fineness: float = 0.0,
        progress: Progress | None = None,
    ) -> Discovery:
        """Proposes new classes in a mixed batch and the pool. It changes nothing.

        Args:
            accept: The share of known images that the threshold lets through.
            min_size: The fewest images that make a class.
            fineness: From -2 for coarser classes to 2 for finer ones. At 0 they are about as wide
                as the known ones.
        """
        return self._discover(batch, (accept, min_size, fineness), progress, ALONE)

    def _discover(
        self,
        batch: Inputs,
        given: tuple[float, int, float],
        progress: Progress | None,
        ranks: Ranks,
    ) -> Discovery:
        if (accept := check_real(given[0], "accept")) >= 1:
            raise ValueError(f"accept is {given[0]}; expected a share between 0 and 1")
        min_size, settings = check_count(given[1], "min_size", least=3), self._engine.settings
        options = discovering.Options(
            accept, min_size, _fineness(given[2]), settings.seed, settings.pool_size
        )
        n_changes = self._engine.now.n_changes
        with no_autocast(self.device):
            found = accepting.discover(self._engine, open_source(batch), options, progress, ranks)
        arrays = ("labels", "is_novel", "scores", "p_values", "runners_up")
        found = replace(found, **{name: _like(getattr(found, name), batch) for name in arrays})
        return replace(found, _n_changes=n_changes)

    def regroup(self, found: Discovery, fineness: float) -> Discovery:
        """The same batch in coarser or finer classes, with no new search and without its edits."""
        state = self._engine.begun
        accepting.check_discovery(found, state)
        if found._fingerprint != state.fingerprint() or not found._search:
            raise ValueError(
                "a part of this discovery was learned or removed, or an earlier version made it; "
                "undo that, or discover again"
            )
        with no_autocast(self.device):
            made = discovering.regrouped(found, state, _fineness(fineness), between(None, 0, 1))
        labels, is_novel = _like(made.labels, found.scores), _like(made.is_novel, found.scores)
        return replace(made, labels=labels, is_novel=is_novel)

    def accept(
        self,
        found: Discovery,
        *,
        classes: Iterable[int] | None = None,
        labels: Array | None = None,
        corrections: Mapping[int, int | str] | None = None,
        names: Mapping[int, str] | None = None,
        progress: Progress | None = None,
    ) -> LearnedTask:
        """Learns the proposed classes, or the chosen ones. The batch's other rows go to the pool.

        A label is a known id or name, a proposed id, a new name, `JUNK`, or -1 for a row that is
        not to be learned. A proposal with -1 for most of its rows is rejected. The result's
        `labels` have -1 for the classes that were left out, which a later call may still accept.

        Args:
            labels: One for each row of the batch.
            corrections: Labels for some rows, by their ids: of the batch, the pool or a class.
            names: For proposed ids.
        """
        edits = classes, labels, corrections or {}, names or {}
        return report_task(self._change(accepting.accept, found, *edits, progress), found.labels)

    def reject(self, found: Discovery, classes: Iterable[int], *, junk: bool = False) -> None:
        """These proposed classes are not proposed again. The batch's other rows go to the pool.

        Args:
            junk: Record their rows as junk, in place of rejected.
        """
        self._change(accepting.reject, found, classes, junk)

    def observe(
        self,
        batch: Inputs,
        *,
        accept: float = 0.95,
        min_size: int = 15,
        fineness: float = 0.0,
        progress: Progress | None = None,
    ) -> Discovery:
        """`discover`, and then `accept` of all that it proposed. Ranks share the work of both."""
        with self._engine.turn:
            options, ranks = (accept, min_size, fineness), self._engine.ranks
            self.accept(found := self._discover(batch, options, progress, ranks), progress=progress)
        return found

    def rename(self, label: int | str, name: str) -> None:
        """Names a class. Here and below, a class is given by its id or its name."""
        self._change(editing.rename, label, name)

    def merge(self, label: int | str, *others: int | str) -> None:
        """Makes the others answer with this class's id. Each keeps its logit and its exemplars."""
        self._change(editing.merge, label, others)

    def drop(self, *labels: int | str) -> None:
        """Removes classes with all their rows. With a frozen backbone they leave no trace."""
        self._change(editing.drop, labels)

    def split(
        self, label: int | str, n_classes: int = 2, *, progress: Progress | None = None
    ) -> LearnedTask:
        """Clusters a class's rows into this many classes. The largest keeps its id and name."""
        return report_task(self._change(editing.split, label, n_classes, progress), None)

    def move(self, rows: Inputs, label: int | str, *, progress: Progress | None = None) -> None:
        """Puts images, or rows given by their ids, in a class: a known one, or one of a new name.

        A class that is left with no row goes.
        """
        self._change(editing.move, rows, label, progress)

    def remove(self, rows: Inputs, *, junk: bool = False) -> None:
        """Forgets images that it holds, or rows given by their ids.

        Args:
            junk: Keep them as junk, so that groups of such images are not proposed.
        """
        self._change(editing.remove, rows, junk)

    def records(self) -> "pandas.DataFrame":
        """Every row that it holds: its id, `file`, class `label`, `status` and `batch`.

        They come class by class, the exemplars first, in the order of their picks.
        """
        return records_of(self._engine.begun)

    @property
    def history(self) -> list[Change]:
        """The changes that `undo` can take back, the latest last."""
        return [past.change for past in self._engine.now.history]

    def undo(self) -> Change:
        """Takes back the latest call that changed the learner, and says which that was."""
        return self._engine.undo()

    def clear_history(self) -> None:
        """Forgets what `undo` could take back. The next `save` then erases all removed rows."""
        self._engine.clear_history()

    def one_change(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Makes the calls in a `with` block one step for `undo`. An error takes them all back."""
        return self._engine.one_change(str(what))

    def rebuilt(self, *, progress: Progress | None = None, **settings: Any) -> "Learner":
        """A new learner with these settings, such as another backbone, from each row's file."""
        state = self._engine.state
        arguments = rebuild.inherited_arguments(self._engine, state, settings, _default_settings)
        made = Learner(**arguments | settings)
        rebuild.learn_again(
            self._engine.settings, state, made._engine, arguments, settings, progress
        )
        return made

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the learner so that a kill leaves the folder's old state or the new one.

        Args:
            overwrite: Also replace another learner, or changes that others have made to the folder
                since this one was loaded from it or saved in it.
        """
        path, engine = Path(folder).expanduser(), self._engine
        with engine.turn:
            engine.ranks.on_first(lambda: storage.save_learner(path, engine, overwrite))

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        backbone: nn.Module | None = None,
        classifier: Callable[[Tensor], Any] | None = None,
        classifier_transform: Callable[[Any], Any] | None = None,
        method: Method | None = None,
        clusterer: Any = None,
        detector: Any = None,
        augment: Augment | None = None,
        device: str | torch.device | None = None,
        process_group: Any = None,
    ) -> "Learner":
        """Opens a saved learner. It runs no code from the folder, and needs no network.

        Parts that were objects of your own must be given again. A backbone takes the saved weights.
        """
        saved = storage.Saved.read(Path(folder).expanduser())
        own = {"backbone": backbone, "method": method, "clusterer": clusterer}
        own |= {"detector": detector, "augment": augment}
        own |= {"classifier": classifier, "classifier_transform": classifier_transform}
        with storage.trusting(saved.path):
            arguments = restored(saved.values["settings"], own)
            arguments["cuda_graph"] &= check_device(device).type == "cuda" and not process_group
            learner = cls(**arguments, device=device, process_group=process_group)
        saved.restore(learner._engine)
        return learner


def _default_settings(**given: Any) -> Settings:
    """Returns the settings of a new learner that is given only these arguments."""
    return Learner(**given, device="cpu")._engine.settings


def report_task(outcome: Outcome, given: Inputs) -> LearnedTask:
    """Returns what a task did, with labels of the kind of array that was `given`."""
    task = outcome.task
    assert task is not None
    classes, labels = editing.new_classes(task, outcome.state), _like(task.ids, given)
    return LearnedTask(classes, labels, task.losses, task.clock.seconds, task.copies)


def _fineness(given: float) -> float:
    if isinstance(given, bool) or not isinstance(given, int | float | np.integer | np.floating):
        raise TypeError(f"fineness is {given!r}; expected a number")
    if not -2 <= given <= 2:
        raise ValueError(f"fineness is {given}; expected -2 (coarser) to 2 (finer)")
    return float(given)


def _like(result: Tensor, given: Inputs) -> Array:
    return like(moved(result, given.device) if isinstance(given, Tensor) else result, given)
