"""A classifier that learns task after task, with labels or without."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.data.rows import Progress
from ucl_fast.data.sources import Inputs, open_source
from ucl_fast.learner import discovering, scoring, storage
from ucl_fast.learner.discovering import Discovery
from ucl_fast.learner.engine import Engine
from ucl_fast.learner.memory import ExemplarMemory
from ucl_fast.learner.scoring import Decisions
from ucl_fast.learner.settings import make_settings, restored
from ucl_fast.learner.state import State, read_rows
from ucl_fast.learner.tasks import Task
from ucl_fast.models.heads import Head
from ucl_fast.models.network import Encoder, Network
from ucl_fast.ops.devices import moved, no_autocast
from ucl_fast.ops.inputs import Array, check_count, like
from ucl_fast.training.context import check_device
from ucl_fast.training.methods import Method
from ucl_fast.training.ranks import ALONE, Ranks
from ucl_fast.training.trainer import Augment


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
    learner as it was. `progress` is called with the work done and the work in all.

    Args:
        backbone: "resnet32", trained from scratch; a pretrained "dinov2-small", "timm:NAME" or
            "torchvision:NAME"; a module from normalised images to features, which is copied; or
            None for embeddings.
        method: "distill", "lucir", "refine", a `Method`, or "prototypes", which leaves the backbone
            frozen. The default is "prototypes" for a pretrained backbone or none, else "distill".
        memory: How many exemplars are kept, over all classes. The default is 2,000 images, or
            10,000 rows of features.
        memory_per_class: The memory grows to keep this many of each class. The default is 20 images
            or 30 rows of features, or 0 if `memory` is given.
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
        value_range: Black and white in grey image files of more than 8 bits. The default is the
            fewest bits that hold the first task's values, or 0 to 1 for floats.
        epochs: For each task. `first_epochs` sets the first task's apart.
        schedule: "one_cycle" rises to `lr` over 15% of the steps and falls along a cosine. "step"
            starts at `lr` and divides it by 10 after each quarter.
        augment: True for `CropFlip()`, False for none, or a function of a float batch and a
            `torch.Generator`.
        mixed_precision: Trains the backbone in bfloat16.
        cuda_graph: Replays each step, with its augmentation and SGD, as one CUDA graph.
        process_group: Shares `learn`, `observe` and `accept` among its ranks. All make the same
            calls.
    """

    def __init__(
        self,
        *,
        backbone: str | nn.Module | None = "resnet32",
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
        return self._engine.learned

    @property
    def model(self) -> Network:
        """Maps float images (n, c, h, w) in [0, 1] to logits, in the order of `classes`."""
        return self._state.model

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
        return (
            self._learned.memory if self._learned else ExemplarMemory(self._engine.settings.memory)
        )

    @property
    def task_sizes(self) -> list[int]:
        """How many logits each task added."""
        return self.head.task_sizes if self._learned else []

    @property
    def classes(self) -> list[int]:
        """The class id of each logit. A merged class has several."""
        return list(self._learned.catalogue.answers) if self._learned else []

    @property
    def names(self) -> dict[int, str]:
        """The name of each class that has one."""
        return dict(self._learned.catalogue.names) if self._learned else {}

    @property
    def config(self) -> dict[str, Any]:
        """The settings, as plain values. An object of the user's own appears by its name."""
        revision = self._learned and self.encoder.revision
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
        """Learns new classes: those of `labels`, or `n_classes` found by clustering.

        With neither, the labels are the input's own: a folder's subfolders, a Dataset's second
        fields, or an .npz file's. They are whole numbers, which become the ids, or names. The
        first task needs labels.
        """
        source = open_source(images, for_learning=True)
        task = self._engine.learn(source, labels, n_classes, progress)
        return _report(task, _like(task.ids, images))

    def predict(self, images: Inputs, *, progress: Progress | None = None) -> Array:
        """The class id of each image."""
        with no_autocast(self.device):
            parts = scoring.passes(self._state, open_source(images), progress)
            return _like(torch.cat([self._state.ids_of(outputs) for _, outputs in parts]), images)

    def novelty(
        self, images: Inputs, *, detector: Any = None, progress: Progress | None = None
    ) -> Array:
        """Each image's outlier score: higher means more novel.

        A detector that has this learner's model or none gets its logits or features. If it needs
        fitting, a copy is fitted on the exemplars and the latest task's images.
        """
        with no_autocast(self.device):
            scorer = self._engine.scorer(detector)
            parts = read_rows(open_source(images), self._state.framing, None, progress)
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

    def discover(
        self,
        batch: Inputs,
        *,
        accept: float = 0.95,
        min_size: int = 15,
        progress: Progress | None = None,
    ) -> Discovery:
        """Proposes new classes in a batch that may hold known ones too. It changes nothing.

        Args:
            accept: The share of known images that the threshold lets through.
            min_size: The fewest images that make a class.
        """
        return self._discover(batch, accept, min_size, progress, ALONE)

    def _discover(
        self, batch: Inputs, accept: float, min_size: int, progress: Progress | None, ranks: Ranks
    ) -> Discovery:
        options = accept, check_count(min_size, "min_size", least=3), self._engine.settings.seed
        with no_autocast(self.device):
            scorer, source = self._engine.scorer(), open_source(batch)
            found = discovering.discover(scorer, source, *options, progress, ranks)
        arrays = ("labels", "is_novel", "scores")
        return replace(found, **{name: _like(getattr(found, name), batch) for name in arrays})

    def accept(
        self,
        found: Discovery,
        *,
        classes: Iterable[int] | None = None,
        progress: Progress | None = None,
    ) -> LearnedTask:
        """Learns the proposed classes, or the chosen ones, and sets the threshold anew.

        The result's `labels` are the discovery's, with -1 for the classes that were left out.
        """
        rows, ids, labels = discovering.chosen_rows(found, classes, self._state)
        if len(ids) == 0:
            return LearnedTask([], _like(labels, found.labels), [], {})
        return _report(self._engine.accept(rows, ids, progress), _like(labels, found.labels))

    def observe(
        self,
        batch: Inputs,
        *,
        accept: float = 0.95,
        min_size: int = 15,
        progress: Progress | None = None,
    ) -> Discovery:
        """`discover`, and then `accept` of all that it proposed. Ranks share the work of both."""
        found = self._discover(batch, accept, min_size, progress, self._engine.ranks)
        self.accept(found, progress=progress)
        return found

    def rename(self, label: int | str, name: str) -> None:
        """Names a class. Here and in `merge` and `drop`, a class is given by its id or its name."""
        catalogue = self._state.catalogue
        self._engine.become(
            replace(self._state, catalogue=catalogue.renamed(catalogue.find(label), name))
        )

    def merge(self, label: int | str, *others: int | str) -> None:
        """Makes the others answer with this class's id. Each keeps its logit and its exemplars."""
        catalogue = self._state.catalogue
        kept, gone = catalogue.find(label), {*map(catalogue.find, others)}
        if not gone - {kept}:
            raise ValueError(f"only the class {label!r} was given; expected two or more to merge")
        self._engine.become(replace(self._state, catalogue=catalogue.merged(kept, gone)))

    def drop(self, *labels: int | str) -> None:
        """Removes classes, with their logits, exemplars and held-out images."""
        with no_autocast(self.device):
            self._engine.become(self._state.without({*map(self._state.catalogue.find, labels)}))

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the learner so that a kill leaves the folder's old state or the new one.

        Args:
            overwrite: Also replace a learner that this one was not loaded from or saved as.
        """
        arguments = (
            Path(folder).expanduser(),
            self._engine.settings,
            self._state,
            self._engine.ancestors,
        )
        self._engine.ranks.on_first(lambda: storage.save_learner(*arguments, overwrite))

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        backbone: nn.Module | None = None,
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
        bundle = storage.learner_bundle(Path(folder).expanduser())
        values, tensors = bundle.read()
        own = {"backbone": backbone, "method": method, "clusterer": clusterer}
        own |= {"detector": detector, "augment": augment}
        with storage.trusting(bundle.path):
            arguments = restored(values["settings"], own)
            arguments["cuda_graph"] &= check_device(device).type == "cuda" and not process_group
            learner = cls(**arguments, device=device, process_group=process_group)
            engine = learner._engine
            engine.become(storage.rebuild(engine.settings, values, tensors, engine.device))
        engine.ancestors.add(values["checksum"])
        return learner


def _like(result: Tensor, given: Inputs) -> Array:
    return like(moved(result, given.device) if isinstance(given, Tensor) else result, given)


def _report(task: Task, labels: Array) -> LearnedTask:
    classes = task.ids.unique().tolist()
    return LearnedTask(classes, labels, task.losses, task.clock.seconds, task.copies)


def engine_of(learner: Learner) -> Engine:
    return learner._engine
