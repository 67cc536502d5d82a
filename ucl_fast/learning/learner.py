"""A classifier that learns task after task, with labels or without."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.data.sources import Inputs, open_source
from ucl_fast.learning import discovery, scoring, storage
from ucl_fast.learning.context import check_device
from ucl_fast.learning.discovery import Discovery
from ucl_fast.learning.heads import Head
from ucl_fast.learning.labels import new_ids
from ucl_fast.learning.memory import ExemplarMemory
from ucl_fast.learning.methods import Method, Prototypes
from ucl_fast.learning.network import Encoder, Network
from ucl_fast.learning.ranks import Ranks
from ucl_fast.learning.scoring import Decisions, Scorer
from ucl_fast.learning.settings import make_settings, restored
from ucl_fast.learning.state import Progress, State, read_rows
from ucl_fast.learning.tasks import Task
from ucl_fast.learning.training import Augment, Keeper
from ucl_fast.ops.devices import moved, no_autocast
from ucl_fast.ops.inputs import Array, check_count, like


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
        process_group: Shares `learn` and `accept` among its ranks. All make the same calls.
    """

    def __init__(
        self,
        *,
        backbone: str | nn.Module | None = "resnet32",
        method: str | Method | Prototypes | None = None,
        memory: int | None = None,
        seed: int = 0,
        clusterer: Any = None,
        detector: Any = None,
        device: str | torch.device | None = None,
        holdout: float = 0.1,
        image_size: int | None = None,
        value_range: tuple[float, float] | None = None,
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
        self._settings = make_settings(
            backbone=backbone, method=method, memory=memory, seed=seed, clusterer=clusterer,
            detector=detector, holdout=holdout, image_size=image_size, epochs=epochs,
            first_epochs=first_epochs, batch_size=batch_size, lr=lr, momentum=momentum,
            weight_decay=weight_decay, schedule=schedule, augment=augment, value_range=value_range,
            mixed_precision=bool(mixed_precision), cuda_graph=bool(cuda_graph),
        )  # fmt: skip
        self.device = check_device(device)
        self._ranks = Ranks(process_group)
        self._settings.training.check_place(self.device, self._ranks)
        self._learned: State | None = None
        self._ancestors: set[str] = set()  # checksums of the saved states that this one came from

    @property
    def _state(self) -> State:
        if self._learned is None:
            raise ValueError("the learner has learned nothing yet; call learn(images, labels)")
        return self._learned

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
        return self._learned.memory if self._learned else ExemplarMemory(self._settings.memory)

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
        return self._settings.described() | noted | {"device": str(self.device)}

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
        return self._learn(images, labels, n_classes, progress, None)

    def _learn(
        self,
        images: Inputs,
        labels: Array | None,
        n_classes: int | None,
        progress: Progress | None,
        keeper: Keeper | None,
    ) -> LearnedTask:
        source = open_source(images, for_learning=True)
        if labels is not None and n_classes is not None:
            raise ValueError("expected either labels or n_classes, and not both")
        if len(source) == 0:
            raise ValueError("images is empty; expected at least one image")
        task = Task(self._settings, self._learned, self.device, self._ranks, progress, keeper)
        if n_classes is None:
            ids, names = new_ids(source, labels, task.catalogue)
            self.memory.quota(len(self.classes) + len(ids.unique()))
            rows, ids = task.read(source), ids.to(self.device)
        else:
            if self._learned is None:
                raise ValueError("the first task needs labels: they show what a class is")
            if check_count(n_classes, "n_classes") > len(source):
                raise ValueError(
                    f"n_classes is {n_classes}; expected at most the {len(source)} images"
                )
            self.memory.quota(len(self.classes) + n_classes)
            rows, names = task.read(source), {}
            ids = task.pseudo_labels(rows, int(n_classes))
        self._become(task.learn(rows, ids, names, discovered=n_classes is not None))
        return LearnedTask(
            ids.unique().tolist(), _like(ids, images), task.losses, task.clock.seconds, task.copies
        )

    def _become(self, state: State) -> None:
        """Keeps the model object, so that a detector that holds it stays good."""
        if self._learned is not None:
            model, trained = self.model, state.model
            state = replace(state, model=model)
            model.adopt(trained)
        self._learned = state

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
            scorer = Scorer(self._state, self._settings.detector if detector is None else detector)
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
            scorer = Scorer(self._state, self._settings.detector)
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
        with no_autocast(self.device):
            scorer = Scorer(self._state, self._settings.detector)
            options = (
                accept,
                check_count(min_size, "min_size", least=3),
                self._settings.seed,
                progress,
            )
            found = discovery.discover(scorer, open_source(batch), *options)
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
        rows, ids, labels = discovery.chosen_rows(found, classes, self._state)
        if len(ids) == 0:
            return LearnedTask([], _like(labels, found.labels), [], {})
        new = ids.unique().tolist()
        self.memory.quota(len(self.classes) + len(new))
        task = Task(self._settings, self._state, self.device, self._ranks, progress)
        self._become(task.learn(rows.to(self.device), ids.to(self.device), {}, discovered=True))
        return LearnedTask(
            new, _like(labels, found.labels), task.losses, task.clock.seconds, task.copies
        )

    def observe(
        self,
        batch: Inputs,
        *,
        accept: float = 0.95,
        min_size: int = 15,
        progress: Progress | None = None,
    ) -> Discovery:
        """`discover`, and then `accept` of all that it proposed."""
        found = self._ranks.on_first(
            lambda: self.discover(batch, accept=accept, min_size=min_size, progress=progress)
        )
        self.accept(found, progress=progress)
        return found

    def rename(self, label: int | str, name: str) -> None:
        """Names a class. Here and in `merge` and `drop`, a class is given by its id or its name."""
        catalogue = self._state.catalogue
        self._learned = replace(
            self._state, catalogue=catalogue.renamed(catalogue.find(label), name)
        )

    def merge(self, label: int | str, *others: int | str) -> None:
        """Makes the others answer with this class's id. Each keeps its logit and its exemplars."""
        catalogue = self._state.catalogue
        kept, gone = catalogue.find(label), {*map(catalogue.find, others)}
        if not gone - {kept}:
            raise ValueError(f"only the class {label!r} was given; expected two or more to merge")
        self._learned = replace(self._state, catalogue=catalogue.merged(kept, gone))

    def drop(self, *labels: int | str) -> None:
        """Removes classes, with their logits, exemplars and held-out images."""
        with no_autocast(self.device):
            self._become(self._state.without({*map(self._state.catalogue.find, labels)}))

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the learner so that a kill leaves the folder's old state or the new one.

        Args:
            overwrite: Also replace a learner that this one was not loaded from or saved as.
        """
        arguments = Path(folder).expanduser(), self._settings, self._state, self._ancestors
        self._ranks.on_first(lambda: storage.save_learner(*arguments, overwrite))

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
            learner._learned = storage.rebuild(learner._settings, values, tensors, learner.device)
        learner._ancestors.add(values["checksum"])
        return learner


def _like(result: Tensor, given: Inputs) -> Array:
    return like(moved(result, given.device) if isinstance(given, Tensor) else result, given)
