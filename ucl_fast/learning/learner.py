"""A classifier that learns task after task, with labels or without."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ucl_fast.data.augment import CropFlip
from ucl_fast.data.images import as_images, to_float
from ucl_fast.learning import novelty
from ucl_fast.learning.context import Clock, check_device, training_context
from ucl_fast.learning.heads import Head
from ucl_fast.learning.memory import ExemplarMemory
from ucl_fast.learning.methods import METHODS, Method
from ucl_fast.learning.network import ContiguousInput, Encoder, Network, Outputs
from ucl_fast.learning.novelty import Knowledge
from ucl_fast.learning.pseudo_labels import check_clusterer, cluster
from ucl_fast.learning.resnet import resnet32
from ucl_fast.learning.training import Augment, Progress, Trainer, Training
from ucl_fast.ops.inputs import Array, as_labels, check_count, like


@dataclass(frozen=True)
class LearnedTask:
    """What one call of `learn` did."""

    classes: list[int]
    """The ids of the new classes."""
    labels: Array
    """The id that each image was trained with."""
    losses: list[float]
    """Each epoch's mean loss."""
    seconds: dict[str, float]
    """The time spent on features, clustering, training and herding."""


class Learner:
    """Learns new classes from labelled or unlabelled images, and keeps the old ones.

    Images are uint8 (n, h, w, c) or (n, h, w), or float (n, c, h, w) in [0, 1].

    Args:
        backbone: "resnet32", or a module from normalised images to features, which is copied.
        method: "distill", "lucir" or a `Method`.
        memory: How many exemplars are kept, over all classes.
        seed: Fixes the weights, the batches, the augmentation and the clustering.
        clusterer: "kmeans" (10 restarts), "cosine", a scikit-learn estimator with `n_clusters`, or
            a function of (features, n_clusters) that returns labels.
        detector: What `novelty` uses by default: a name or a detector.
        device: The default is CUDA where there is a card, else the CPU.
        epochs: For each task. `first_epochs` sets the first task's apart.
        schedule: "one_cycle" rises to `lr` over 15% of the steps and falls along a cosine. "step"
            starts at `lr` and divides it by 10 after each quarter.
        augment: True for `CropFlip()`, False for none, or a function of a float batch and a
            `torch.Generator`.
        mixed_precision: Trains the backbone in bfloat16.
        cuda_graph: Replays each step's forward and backward pass as one CUDA graph.
    """

    def __init__(
        self,
        *,
        backbone: str | nn.Module = "resnet32",
        method: str | Method = "distill",
        memory: int = 2000,
        seed: int = 0,
        clusterer: Any = "kmeans",
        detector: Any = "task_confidence",
        device: str | torch.device | None = None,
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
    ) -> None:
        if not isinstance(backbone, nn.Module) and backbone != "resnet32":
            error = ValueError if isinstance(backbone, str) else TypeError
            raise error(f"backbone is {backbone!r}; expected 'resnet32' or an nn.Module")
        if not isinstance(method, Method) and method not in list(METHODS):
            error = ValueError if isinstance(method, str) else TypeError
            raise error(f"method is {method!r}; expected {', '.join(METHODS)} or a Method")
        if not isinstance(augment, bool) and not callable(augment):
            raise TypeError(f"augment is {augment!r}; expected True, False or a function")
        check_clusterer(clusterer)
        novelty.resolve_detector(detector)
        first_epochs = epochs if first_epochs is None else first_epochs

        self.seed = check_count(seed, "seed", least=0)
        self.device = check_device(device)
        self.memory = ExemplarMemory(check_count(memory, "memory", least=0))
        self.method = METHODS[method] if isinstance(method, str) else method
        self._backbone, self._clusterer, self._detector = backbone, clusterer, detector
        self._augment = CropFlip() if augment is True else augment or None
        self._training = Training(
            epochs, first_epochs, batch_size, lr, momentum, weight_decay, schedule,
            bool(mixed_precision), bool(cuda_graph),
        )  # fmt: skip
        if cuda_graph and self.device.type != "cuda":
            raise ValueError(f"cuda_graph is on, and device is {self.device}; expected CUDA")
        self._model: Network | None = None
        self._knowledge: Knowledge | None = None
        self._image_shape: tuple[int, ...] | None = None
        self._classes: list[int] = []
        self._discovered: set[int] = set()

    @property
    def model(self) -> Network:
        """Maps float images (n, c, h, w) in [0, 1] to logits, in the order of `classes`."""
        if self._model is None:
            raise ValueError("the learner has learned nothing yet; call learn(images, labels)")
        return self._model

    @property
    def encoder(self) -> Encoder:
        """The model without its last layer."""
        return self.model.encoder

    @property
    def head(self) -> Head:
        return self.model.head

    @property
    def task_sizes(self) -> list[int]:
        return [] if self._model is None else self.head.task_sizes

    @property
    def classes(self) -> list[int]:
        """The class id of each logit."""
        return list(self._classes)

    @property
    def config(self) -> dict[str, Any]:
        """The settings, as plain values. An object of the user's own appears by its name."""
        named = [name for name, method in METHODS.items() if method == self.method]
        return {
            "backbone": describe(self._backbone),
            "method": named[0] if named else describe(self.method),
            "memory": self.memory.capacity,
            "seed": self.seed,
            "clusterer": describe(self._clusterer),
            "device": str(self.device),
            **dataclasses.asdict(self._training),
            "augment": describe(self._augment),
        }

    def learn(
        self,
        images: Array,
        labels: Array | None = None,
        *,
        n_classes: int | None = None,
        progress: Progress | None = None,
    ) -> LearnedTask:
        """Learns new classes: those of `labels`, or `n_classes` found by clustering.

        The first task needs labels. If this raises, the learner is as it was.

        Args:
            progress: Called after each step with the steps done and the steps in all.
        """
        x = self._as_images(images)
        given = self._check_task(x, labels, n_classes)
        clock = Clock(self.device)
        seeds = np.random.SeedSequence([self.seed, len(self.task_sizes)]).generate_state(5).tolist()
        with training_context(seeds[0], self.device):
            if self._model is None:
                student, teacher = self._new_model(x, seeds[1]), None
            else:
                student = copy.deepcopy(self._model)
                teacher = self._model.as_teacher(self._training.mixed_precision)
            with clock("features"):  # of the first task, the head needs only their width
                features = student.encoder.extract(x if teacher else x[:1])
            if given is None:
                with clock("clustering"):
                    found = cluster(self._clusterer, features, n_classes or 0, seeds[2])
                ids = found + max(self._classes) + 1
            else:
                ids = given.to(self.device)
            new_classes, within_task = ids.unique(return_inverse=True)
            classes = self._classes + new_classes.tolist()
            student.head.grow(features, within_task, torch.Generator().manual_seed(seeds[3]))

            x, memory = self._stored(x)
            all_x, all_ids = x, ids
            if len(memory):
                all_x, all_ids = torch.cat([x, memory.images]), torch.cat([ids, memory.labels])
            known, order = torch.tensor(classes, device=self.device).sort()
            targets = order[torch.searchsorted(known, all_ids)]
            generator = torch.Generator(self.device).manual_seed(seeds[4])
            trainer = Trainer(
                student, teacher, self.method, self._training, self._augment, generator
            )
            with clock("training"):
                losses = trainer.fit(all_x, targets, progress)
            with clock("features"):
                reference = student.eval().outputs(all_x)
            with clock("herding"):
                memory.add(x, ids, reference.features[: len(x)])

            if self._model is None:
                self._model = student
            else:
                self._model.adopt(student)
        head = student.head
        self._knowledge = Knowledge(reference, targets, head.weight_norms(), head.task_sizes)
        self.memory, self._classes, self._image_shape = memory, classes, tuple(x.shape[1:])
        if given is None:
            self._discovered.update(new_classes.tolist())
        return LearnedTask(new_classes.tolist(), _returned(ids, images), losses, clock.seconds)

    def predict(self, images: Array) -> Array:
        """The class id of each image."""
        return _returned(self._ids_of(self.model.outputs(self._as_images(images))), images)

    def novelty(self, images: Array, *, detector: Any = None) -> Array:
        """Each image's outlier score: higher means more novel.

        A detector that has this learner's model or none gets its logits or features. If it needs
        fitting, a copy is fitted on the exemplars and the latest task's images.
        """
        chosen = novelty.resolve_detector(self._detector if detector is None else detector)
        return _returned(self._score(chosen, self._as_images(images)), images)

    def _ids_of(self, outputs: Outputs) -> Tensor:
        return torch.tensor(self._classes, device=self.device)[outputs.logits.argmax(1)]

    def _score(
        self, detector: Any, x: Tensor, outputs: Outputs | None = None, *, refit: bool = False
    ) -> Tensor:
        if not novelty.reads_outputs(detector, self.model):
            return novelty.score_images(detector, x, self.model)
        assert self._knowledge is not None
        outputs = outputs or self.model.outputs(x)
        return novelty.score_outputs(detector, outputs, self._knowledge, refit=refit)

    def _as_images(self, images: Array) -> Tensor:
        x = as_images(images)
        if self._image_shape not in (None, x.shape[1:]):
            raise ValueError(
                f"images has (c, h, w) = {tuple(x.shape[1:])}; expected {self._image_shape}, as in "
                "the first task"
            )
        return x

    def _check_task(self, x: Tensor, labels: Array | None, n_classes: int | None) -> Tensor | None:
        if (labels is None) == (n_classes is None):
            raise ValueError("expected either labels or n_classes, and not both")
        if len(x) == 0:
            raise ValueError("images is empty; expected at least one image")
        if labels is None:
            if self._model is None:
                raise ValueError("the first task needs labels: an untrained model has no features")
            count = check_count(n_classes, "n_classes")
            if count > len(x):
                raise ValueError(f"n_classes is {count}; expected at most the {len(x)} images")
            self.memory.quota(len(self._classes) + count)
            return None
        ids = as_labels(labels, "labels", len(x))
        new = set(ids.unique().tolist())
        if min(new) < 0:
            raise ValueError(f"labels has {min(new)}; expected ids of 0 or more")
        if taken := sorted(new & self._discovered):
            raise ValueError(
                f"labels has the ids {taken}, which were given to discovered classes; use other "
                "ids, and merge the two in your predictions if they are one class"
            )
        if taken := sorted(new & set(self._classes)):
            raise ValueError(f"labels has the known classes {taken}; expected new classes only")
        self.memory.quota(len(self._classes) + len(new))
        return ids

    def _new_model(self, x: Tensor, seed: int) -> Network:
        backbone: nn.Module
        if isinstance(self._backbone, str):
            backbone = resnet32(
                in_channels=x.shape[1], final_relu=self.method.final_relu, seed=seed
            ).to(memory_format=torch.channels_last)
        else:
            backbone = ContiguousInput(copy.deepcopy(self._backbone))
        return Network(Encoder(backbone, x), self.method.make_head()).to(self.device)

    def _stored(self, x: Tensor) -> tuple[Tensor, ExemplarMemory]:
        """The task's images on the device and a copy of the memory, both uint8 or both float32."""
        x = x.to(self.device)
        if x.dtype == (self.memory.images.dtype if self.memory.classes else torch.uint8):
            return x, copy.copy(self.memory)
        return to_float(x), self.memory.map(to_float)


def _returned(result: Tensor, images: Array) -> Array:
    return like(result.to(images.device) if isinstance(images, Tensor) else result, images)


def describe(setting: Any) -> str | None:
    """A name for a setting that holds no address, so that it is the same in every process."""
    if setting is None or isinstance(setting, str):
        return setting
    if dataclasses.is_dataclass(setting):
        return repr(setting)
    return getattr(setting, "__name__", type(setting).__name__)
