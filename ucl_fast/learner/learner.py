"""`Learner` is a classifier that learns task after task, with labels or without.

This module is only the public facade. `edits/` and `novelty/` do the work, and `engine.py` holds
the state.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ucl_fast.data.open import Inputs, open_source
from ucl_fast.data.progress import Progress
from ucl_fast.learner.edits import rebuild
from ucl_fast.learner.edits.accept import accept_discovery, reject_proposals
from ucl_fast.learner.edits.calibrate import calibrate_on, reset_threshold
from ucl_fast.learner.edits.classes import (
    drop_classes,
    forget_rows,
    merge_classes,
    move_rows,
    new_classes,
    rename_class,
    split_class,
)
from ucl_fast.learner.edits.learn import learn_source
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.evaluation import Evaluation, evaluate
from ucl_fast.learner.novelty import scoring, search
from ucl_fast.learner.novelty.discovery import Discovery
from ucl_fast.learner.novelty.scoring import Decisions, Explained, like_input
from ucl_fast.learner.novelty.threshold import Threshold, describe_threshold
from ucl_fast.learner.persistence import storage
from ucl_fast.learner.settings import make_settings, restore_arguments
from ucl_fast.learner.state.history import Change
from ucl_fast.learner.state.memory import ExemplarMemory
from ucl_fast.learner.state.records import tabulate_rows
from ucl_fast.learner.state.state import State
from ucl_fast.models.heads import Head
from ucl_fast.models.network import Encoder, Network
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import Array
from ucl_fast.store.documents import report_as_damaged
from ucl_fast.training.context import check_device
from ucl_fast.training.epochs import OnEpoch
from ucl_fast.training.methods import Method
from ucl_fast.training.ranks import Ranks
from ucl_fast.training.schedule import Schedule
from ucl_fast.training.trainer import Augment

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class LearnedTask:
    """This reports what one call of `learn`, `accept` or `split` did."""

    classes: list[int]
    """These are the ids of the new classes."""
    labels: Array
    """Each image was given this class id."""
    losses: list[float]
    """Each epoch has its mean loss here. The list is empty if nothing was trained."""
    seconds: dict[str, float]
    """This has the time that was spent on features, clustering, training and herding."""
    copies: int = 0
    """This many images were copies or near-copies of others, and so counted once with them."""


class Learner:
    """A learner gains classes from labelled, unlabelled or mixed images, and keeps the old ones.

    Wherever it takes images, it takes an array, a folder, a table, a dataset, a list of images or
    paths, or one image. Arrays are uint8 (n, h, w, c) or (n, h, w), or float (n, c, h, w) in [0,
    1]. With no backbone they are embeddings (n, d). Results are tensors if the input is a tensor,
    and NumPy arrays otherwise.

    A call that raises or is interrupted leaves the learner as it was. Threads may share a learner:
    calls that change or save it take turns, and the others answer from the state before a change or
    after it. The global random state is left as it was, and a caller's autocast has no effect.

    Args:
        backbone: "resnet32", trained from scratch; a pretrained "dinov2-small", "timm:NAME" or
            "torchvision:NAME"; a module from normalised images to features, which is copied; or
            None for embeddings. To keep a trained model's answers, give it as `classifier`.
        classifier: Your module or function, from a batch of images or embeddings to logits or
            probabilities. It is never changed, and answers for each row that no later class takes.
            The backbone, which must be frozen, supplies novelty and those later classes.
        class_names: One name for each of the classifier's logits. Logit i is the class with id i.
        classifier_transform: Makes the classifier's input from a PIL image of its original size.
            With none, it gets floats (n, c, h, w) in [0, 1], neither scaled nor normalised.
        method: "distill", "lucir", "refine", "finetune", "icarl", "wa", "bic", "der", a `Method`,
            or "prototypes", which leaves the backbone frozen. The default is "prototypes" for a
            pretrained backbone or none, else "distill".
        memory: How many exemplars are kept over all classes: at least one for each class, or 0. The
            default is 2,000 images, or 10,000 rows of features.
        seed: Fixes the weights, the batches, the augmentation and the clustering.
        clusterer: "kmeans" (10 restarts), "cosine", "neighbours", a scikit-learn estimator with
            `n_clusters`, or a function of (features, n_clusters). The default is the method's.
        detector: A name or a detector, for `novelty`, `decide` and `discover`. The default is the
            method's. One that needs fitting is fitted anew after each change.
        device: Any of torch's. The default is CUDA where there is a GPU, else the CPU. On a device
            with no float64, such as "mps", named detectors score in float32.
        holdout: The share of each class, from 0 to 0.5 and up to 50 images, that a method that
            trains keeps out of training, to set the threshold between known and novel.
            "prototypes" learns all images, and sets it by cross-validation.
        image_size: The side that images are scaled and cropped to. The default is a pretrained
            backbone's own; for others the first image's, or 32 for a folder and ResNet-32. It may
            be at most 4,096.
        value_range: Black and white in grey image files of more than 8 bits. The default is a scale
            that fits the first task; later images that do not fit it are refused.
        memory_per_class: The memory grows to keep this many of each class. The default is 20 images
            or 30 rows of features, or 0 if `memory` is given.
        pool: How many rows that were seen and not learned are kept for later discoveries. The
            default is 5,000 rows of features, or 2,000 images.
        undo_depth: How many changes `undo` can take back.
        epochs: How many epochs each task trains for.
        first_epochs: How many epochs the first task trains for. The default is `epochs`.
        batch_size: The rows in one SGD step. An epoch's last batch is filled up from its first.
        lr: SGD's highest learning rate.
        momentum: SGD's momentum.
        weight_decay: SGD's weight decay.
        schedule: "one_cycle" rises to `lr` over 15% of the steps and falls along a cosine. "step"
            starts at `lr` and divides it by 10 after each quarter. "cosine" falls from `lr`
            towards 0. A function maps the share of a task's steps that is done, from 0 to below 1,
            to a factor on `lr`.
        augment: True for `CropFlip()`, False for none, a function of a float batch and a
            `torch.Generator`, or a transform of one image, such as torchvision's.
        mixed_precision: Trains the backbone in bfloat16.
        cuda_graph: Replays each step, with `CropFlip` and SGD, as one CUDA graph.
        process_group: Shares `learn`, `observe` and `accept` among its ranks, which must all make
            the same calls.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range, or if arguments do not fit together.

    Examples:
        >>> import numpy as np
        >>> import ucl_fast as uf
        >>> labels = np.repeat([0, 1, 2], 40)
        >>> x = np.random.default_rng(0).normal(size=(120, 8)) + 20 * np.eye(8)[labels]
        >>> learner = uf.Learner(backbone=None)
        >>> learner.learn(x[:80], labels[:80]).classes
        [0, 1]
        >>> learner.learn(x[80:], n_classes=1).classes
        [2]
        >>> learner.predict(x[[0, 40, 80]]).tolist()
        [0, 1, 2]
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
        schedule: Schedule = "one_cycle",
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
    def _state_with_classes(self) -> State | None:
        """Returns the state if it has a class, and None otherwise."""
        state = self._engine.state_or_none
        return state if state and state.catalogue.learned else None

    @property
    def model(self) -> Network:
        """Returns the network from float images (n, c, h, w) in [0, 1] to logits.

        The logits are in the order of `classes`. With "prototypes" and "icarl", `predict` also
        looks at the exemplars, and may differ from the highest logit.

        The network exists after the first task, stays the same object, and has the latest weights
        after each change. Do not run it while another thread changes the learner; `predict`,
        `embed` and `decide` are safe then.
        """
        return self._engine.live_model

    @property
    def encoder(self) -> Encoder:
        """Returns the model without its last layer."""
        return self.model.encoder

    @property
    def head(self) -> Head:
        """Returns the model's last layer."""
        return self.model.head

    @property
    def memory(self) -> ExemplarMemory:
        """Returns the exemplars: images, or features if the backbone is frozen."""
        state = self._state_with_classes
        return state.memory if state else ExemplarMemory(self._engine.settings.memory)

    @property
    def task_sizes(self) -> list[int]:
        """Returns how many logits each task added."""
        return state.model.head.task_sizes if (state := self._state_with_classes) else []

    @property
    def classes(self) -> list[int]:
        """Returns the class id of each logit. A merged class has several logits."""
        return list(state.catalogue.answers) if (state := self._state_with_classes) else []

    @property
    def names(self) -> dict[int, str]:
        """Returns the name of each class that has one, by its id."""
        return {number: name for name, number in self._engine.catalogue.ids_by_name.items()}

    @property
    def config(self) -> dict[str, Any]:
        """Returns the settings as plain values. An object of the user's own appears by its name."""
        revision = (state := self._state_with_classes) and state.model.encoder.revision
        extra = {"backbone_revision": revision} if revision else {}
        return self._engine.settings.describe() | extra | {"device": str(self.device)}

    def learn(
        self,
        images: Inputs,
        labels: Array | None = None,
        *,
        n_classes: int | None = None,
        progress: Progress | None = None,
        on_epoch: OnEpoch | None = None,
    ) -> LearnedTask:
        """Learns images under their labels, or as `n_classes` new classes found by clustering.

        With neither argument, the labels are the input's own: a folder's subfolders, a Dataset's
        second fields, or an .npz file's. With a `classifier`, images that have no labels take the
        learner's predictions.

        An image that the learner holds is not counted again. If it is held under another label, it
        is moved, and a class that so loses all its images is dropped.

        Args:
            images: The images or embeddings.
            labels: One label for each image, or one for all, of new or known classes. Whole numbers
                from 0 become the ids. New names get the ids after the highest so far.
            n_classes: How many new classes to find among the images that are in no class yet.
            progress: Called with the work done and the work in all.
            on_epoch: Called with an `Epoch` as each epoch of training ends.

        Returns:
            The new classes, each image's class, the losses and the times.

        Raises:
            ValueError: If the input is empty or does not fit the learner; both `labels` and
                `n_classes` are given, or no labels are found; a label is ambiguous; the memory is
                too small for the classes; or the backbone trains and the first task has no labels.

        Examples:
            >>> import numpy as np
            >>> import ucl_fast as uf
            >>> x = np.random.default_rng(0).normal(size=(40, 8)) + 20 * np.eye(8)[[0, 1] * 20]
            >>> learner = uf.Learner(backbone=None)
            >>> learner.learn(x, ["cat", "dog"] * 20).classes
            [0, 1]
            >>> learner.names
            {0: 'cat', 1: 'dog'}
        """
        source = open_source(images, labelled="train")
        outcome = self._change(
            functools.partial(learn_source, on_epoch=on_epoch), source, labels, n_classes, progress
        )
        return report_task(outcome, images)

    def _change(self, work: Callable[..., Outcome], *arguments: Any) -> Outcome:
        """Runs an edit on the engine and these arguments, as one change."""
        return self._engine.change(lambda: work(self._engine, *arguments))

    def predict(self, images: Inputs, *, progress: Progress | None = None) -> Array:
        """Classifies images into the known classes.

        Args:
            images: The images or embeddings.
            progress: Called with the work done and the work in all.

        Returns:
            The class id of each image.

        Raises:
            ValueError: If the learner has no class yet, or the input does not fit it.
        """
        with no_autocast(self.device):
            return like_input(scoring.predict(self._state, open_source(images), progress), images)

    def novelty(
        self, images: Inputs, *, detector: Any = None, progress: Progress | None = None
    ) -> Array:
        """Scores how unlike the known classes each image is.

        Args:
            images: The images or embeddings.
            detector: A name or a detector, in place of the learner's own. One that has this
                learner's model, or none, gets its logits or features. If it needs fitting, a copy
                is fitted on the exemplars and the latest task's images.
            progress: Called with the work done and the work in all.

        Returns:
            The outlier score of each image. Higher means more novel.

        Raises:
            TypeError: If `detector` is neither a name nor a detector.
            ValueError: If the learner has no class yet, the input does not fit it, or the detector
                is unknown, cannot be fitted on it, or ranks its rows backwards.
        """
        with no_autocast(self.device):
            scorer = self._engine.scorer(detector)
            return like_input(scoring.score(scorer, open_source(images), progress), images)

    def decide(
        self, images: Inputs, *, accept: float = 0.95, progress: Progress | None = None
    ) -> Decisions:
        """Classifies images, and flags the novel ones, in one pass.

        The threshold is set anew after each change; see `threshold`. If it rests on too few images
        for `accept`, a warning says so.

        Args:
            images: The images or embeddings.
            accept: The share of known images that the threshold lets through, between 0 and 1.
            progress: Called with the work done and the work in all.

        Returns:
            Each image's class id, its outlier score, and whether it is novel.

        Raises:
            ValueError: If the learner has no class or no threshold, `accept` is out of range,
                or the input does not fit the learner.

        Examples:
            >>> import numpy as np
            >>> import ucl_fast as uf
            >>> labels = np.repeat([0, 1], 200)
            >>> x = np.random.default_rng(0).normal(size=(400, 8)) + 20 * np.eye(8)[labels]
            >>> learner = uf.Learner(backbone=None)
            >>> _ = learner.learn(x, labels)
            >>> learner.decide(20 * np.eye(8)[[0, 1, 7]]).is_novel.tolist()
            [False, False, True]
        """
        with no_autocast(self.device):
            scorer = self._engine.scorer()
            fields = scoring.decide(scorer, open_source(images), accept, progress)
        return Decisions(*(like_input(field, images) for field in fields))

    def explain(
        self, images: Inputs, *, accept: float = 0.95, progress: Progress | None = None
    ) -> Explained:
        """Does what `decide` does, and adds each image's p-value and second nearest class.

        Args:
            images: The images or embeddings.
            accept: The share of known images that the threshold lets through, between 0 and 1.
            progress: Called with the work done and the work in all.

        Returns:
            The five arrays. If the learner has no threshold, `is_novel` and `p_values` are None.

        Raises:
            ValueError: If the learner has no class yet, `accept` is out of range, or the input does
                not fit the learner.
        """
        with no_autocast(self.device):
            fields = scoring.explain(self._engine.scorer(), open_source(images), accept, progress)
        return Explained(
            *(None if field is None else like_input(field, images) for field in fields)
        )

    def threshold(self, *, accept: float = 0.95) -> Threshold:
        """Gives the threshold between known and novel, and the false alarms to expect of it.

        With a frozen backbone it is set by cross-validation on the learned images, and with one
        that trains on the held-out images. After `calibrate` it is set on the fresh ones.

        Args:
            accept: The share of known images that the threshold lets through, between 0 and 1.

        Returns:
            Its value, what it rests on, and a range for the share of known images that it flags.

        Raises:
            ValueError: If the learner has no class or no threshold, or `accept` is out of range.

        Examples:
            >>> import numpy as np
            >>> import ucl_fast as uf
            >>> labels = np.repeat([0, 1, 2], 60)
            >>> x = np.random.default_rng(0).normal(size=(180, 8)) + 20 * np.eye(8)[labels]
            >>> learner = uf.Learner(backbone=None)
            >>> _ = learner.learn(x, labels)
            >>> [round(share, 2) for share in learner.threshold().false_alarms]
            [0.03, 0.08]
        """
        with no_autocast(self.device):
            return describe_threshold(self._engine.scorer(), accept)

    def calibrate(
        self,
        images: Inputs | None,
        labels: Array | None = None,
        *,
        progress: Progress | None = None,
    ) -> None:
        """Sets the threshold on fresh images of the known classes, for when conditions change.

        The images are not learned. The learner keeps up to 2,000 of them, in place of any earlier
        ones, and scores them anew after each change. An image stops counting once it is learned or
        removed, or its class is dropped. With fewer than 19 left, none counts.

        Args:
            images: At least 19 images or embeddings, and better a few hundred. Those that were
                learned are left out. None goes back to the threshold from the learned images.
            labels: The true labels. The default is the input's own, if it has any. An image whose
                label is no known class is left out.
            progress: Called with the work done and the work in all.

        Raises:
            ValueError: If the learner has no class, the input does not fit it, or fewer than 19
                images are left.
        """
        if images is None:
            self._change(reset_threshold)
        else:
            self._change(calibrate_on, open_source(images, labelled="test"), labels, progress)

    def embed(self, images: Inputs, *, progress: Progress | None = None) -> Array:
        """Computes the backbone's features of images.

        Args:
            images: The images or embeddings.
            progress: Called with the work done and the work in all.

        Returns:
            The features, of shape (n, d).

        Raises:
            ValueError: If the learner has seen no input yet, or this one does not fit it.
        """
        with no_autocast(self.device):
            state = self._engine.started_state
            return like_input(scoring.embed(state, open_source(images), progress), images)

    def evaluate(
        self,
        images: Inputs,
        labels: Array | None = None,
        *,
        accept: float = 0.95,
        progress: Progress | None = None,
    ) -> Evaluation:
        """Measures accuracy and false alarms by class, and the confusions, on labelled images.

        Args:
            images: The images or embeddings. Of a file with both splits, the test split is used.
            labels: The true labels. The default is the input's own. A label that is no known id or
                name counts as an unknown class.
            accept: The share of known images that the threshold lets through, between 0 and 1.
            progress: Called with the work done and the work in all.

        Returns:
            The figures over all images and by class, with notes on how to read them.

        Raises:
            ValueError: If the learner has no class yet, `accept` is out of range, or the input is
                empty, has no labels or does not fit the learner.
        """
        source = open_source(images, labelled="test")
        with no_autocast(self.device):
            return evaluate(self._engine.scorer(), source, labels, accept, progress)

    def discover(
        self,
        batch: Inputs,
        *,
        accept: float = 0.95,
        min_size: int = 15,
        fineness: float = 0.0,
        progress: Progress | None = None,
    ) -> Discovery:
        """Proposes new classes in a mixed batch and the pool. Nothing is learned or pooled.

        With embeddings or a frozen backbone, it also works on a new learner. Its scores and
        p-values are then NaN.

        Args:
            batch: Images or embeddings, of known and new classes alike.
            accept: The share of known images that the threshold lets through, between 0 and 1.
            min_size: The fewest images that make a class. It must be at least 3.
            fineness: From -2 for coarser classes to 2 for finer ones.
            progress: Called with the work done and the work in all.

        Returns:
            The proposed classes and a label for each row, to give to `accept` or `reject`.

        Raises:
            ValueError: If an argument is out of range or the batch does not fit the learner; the
                learner has classes but no exemplars or no threshold; or it has no class, and
                has a `classifier` or a backbone that trains.

        Examples:
            >>> import numpy as np
            >>> import ucl_fast as uf
            >>> rng = np.random.default_rng(0)
            >>> known, mixed = np.repeat([0, 1, 2], 80), np.repeat([0, 1, 2, 3], 40)
            >>> learner = uf.Learner(backbone=None)
            >>> _ = learner.learn(rng.normal(size=(240, 16)) + 20 * np.eye(16)[known], known)
            >>> found = learner.discover(rng.normal(size=(160, 16)) + 20 * np.eye(16)[mixed])
            >>> found.new_classes
            [3]
            >>> learner.accept(found, names={3: "tiger"}).classes
            [3]
        """
        return search.discover(
            self._engine,
            batch,
            accept=accept,
            min_size=min_size,
            fineness=fineness,
            progress=progress,
        )

    def regroup(self, found: Discovery, fineness: float) -> Discovery:
        """Groups a discovery's batch into coarser or finer classes, with no new search.

        Args:
            found: A result of `discover` or `regroup`.
            fineness: From -2 for coarser classes to 2 for finer ones.

        Returns:
            A new discovery, without the edits that were made to `found`.

        Raises:
            TypeError: If `found` is not a discovery.
            ValueError: If `fineness` is out of range, the discovery is stale, or a part of it was
                learned or erased.
        """
        return search.regroup(self._engine, found, fineness)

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
        """Learns the proposed classes, or the chosen ones, and puts the other rows in the pool.

        A label is a known id or name, a proposed id, a new name, `JUNK`, or -1 for a row that is
        not to be learned. A proposal with -1 for most of its rows is rejected. If most of a
        proposal's rows in the batch get other labels, each of its rows in the pool follows the
        nearest of them. Edits to `found.labels` and `found.corrections` count too.

        Args:
            found: A result of `discover` or `regroup`.
            classes: The proposed ids to learn. The default is all. A later call may accept others.
            labels: A label for each row of the batch, in place of the proposed one.
            corrections: Labels for some rows, by their ids. They may be in the batch, the pool or a
                class.
            names: Names for proposed ids.
            progress: Called with the work done and the work in all.

        Returns:
            What was learned. Its `labels` have -1 for the proposals that were left out.

        Raises:
            TypeError: If `found` is not a discovery.
            ValueError: If the discovery is stale or its groups were edited; a class, label or row
                id is unknown; or the memory is too small for the classes.
        """
        corrections, names = corrections or {}, names or {}
        outcome = self._change(
            accept_discovery, found, classes, labels, corrections, names, progress
        )
        return report_task(outcome, found.labels)

    def reject(self, found: Discovery, classes: Iterable[int], *, junk: bool = False) -> None:
        """Refuses proposed classes for good, and puts the batch's other rows in the pool.

        Neither they nor groups that lie among their rows are proposed again.

        Args:
            found: A result of `discover` or `regroup`.
            classes: The proposed ids to refuse.
            junk: Records their rows as junk, in place of rejected.

        Raises:
            TypeError: If `found` is not a discovery.
            ValueError: If the discovery is stale or its groups were edited, or a class is not one
                of its proposals.
        """
        self._change(reject_proposals, found, classes, junk)

    def observe(
        self,
        batch: Inputs,
        *,
        accept: float = 0.95,
        min_size: int = 15,
        fineness: float = 0.0,
        progress: Progress | None = None,
    ) -> Discovery:
        """Runs `discover`, and then accepts all that it proposed. Ranks share the work of both.

        Args:
            batch: Images or embeddings, of known and new classes alike.
            accept: The share of known images that the threshold lets through, between 0 and 1.
            min_size: The fewest images that make a class. It must be at least 3.
            fineness: From -2 for coarser classes to 2 for finer ones.
            progress: Called with the work done and the work in all, for each of the two steps.

        Returns:
            The discovery that was accepted.

        Raises:
            ValueError: In the same cases as `discover` and `accept`.
        """
        with self._engine.lock:
            found = search.discover(
                self._engine,
                batch,
                accept=accept,
                min_size=min_size,
                fineness=fineness,
                progress=progress,
                ranks=self._engine.ranks,
            )
            self.accept(found, progress=progress)
        return found

    def rename(self, label: int | str, name: str) -> None:
        """Gives a class a name.

        Args:
            label: The class's id or its present name.
            name: The new name.

        Raises:
            TypeError: If `name` is not text.
            ValueError: If there is no such class, or the name is empty or another class's.
        """
        self._change(rename_class, label, name)

    def merge(self, label: int | str, *others: int | str) -> None:
        """Makes other classes answer with this class's id. Each keeps its logit and exemplars.

        Args:
            label: The id or name of the class that stays. If it has no name, it takes one from the
                others.
            *others: The ids or names of the classes to merge into it.

        Raises:
            ValueError: If a class is unknown, or no other class is given.
        """
        self._change(merge_classes, label, others)

    def drop(self, *labels: int | str) -> None:
        """Removes classes with all their rows. With a frozen backbone they leave no trace.

        Their ids are not given out again. What they taught a backbone that trains stays in it.

        Args:
            *labels: The ids or names of the classes.

        Raises:
            ValueError: If a class is unknown, the learner's `classifier` answers with it, or no
                class would be left.
        """
        self._change(drop_classes, labels)

    def split(
        self, label: int | str, n_classes: int = 2, *, progress: Progress | None = None
    ) -> LearnedTask:
        """Clusters a class's rows into several classes. The largest keeps the id and the name.

        A learner that trains can use only the rows whose pixels it kept, or that have a file.

        Args:
            label: The class's id or name.
            n_classes: How many classes to make of it. It must be at least 2.
            progress: Called with the work done and the work in all.

        Returns:
            What was learned. Its `labels` are those of the rows that were clustered.

        Raises:
            ValueError: If there is no such class, it has too few rows, a file has changed, or the
                memory is too small for the classes.
        """
        return report_task(self._change(split_class, label, n_classes, progress), None)

    def move(self, rows: Inputs, label: int | str, *, progress: Progress | None = None) -> None:
        """Puts rows in a known or a new class. A class that is left with no row is dropped.

        A learner that trains is trained on these rows and the exemplars, at a tenth of the rate if
        no class is new.

        Args:
            rows: Images or embeddings, or the ids of held rows, as `records` lists them.
            label: A known id or name, or a new name.
            progress: Called with the work done and the work in all.

        Raises:
            ValueError: If a class id or a row id is unknown, or a row's pixels were not kept and
                its file is missing or has changed.
        """
        self._change(move_rows, rows, label, progress)

    def remove(self, rows: Inputs, *, junk: bool = False) -> None:
        """Forgets rows. A class that is left with no row is dropped.

        A saved folder keeps the rows for as long as `undo` could bring them back; see
        `clear_history`. What they taught a backbone that trains stays in it.

        Args:
            rows: Images or embeddings that the learner holds, or their ids, as `records` lists
                them.
            junk: Keeps them as junk, so that groups of such images are not proposed. Images may
                then be new to the learner.

        Raises:
            ValueError: If the learner does not hold a row, or no class would be left.
        """
        self._change(forget_rows, rows, junk)

    def records(self) -> "pandas.DataFrame":
        """Lists every row that the learner holds.

        Returns:
            A table with the columns `row` (the id), `file`, `label` (the class id, or -1), `status`
            and `batch`. The status is "exemplar", "learned", "held out", "copy", "pool", "junk" or
            "rejected". The rows come class by class, each with its exemplars first, in the order of
            herding.

        Raises:
            ValueError: If the learner has seen no input yet.
        """
        return tabulate_rows(self._engine.started_state)

    @property
    def history(self) -> list[Change]:
        """Returns the changes that `undo` can take back. The latest is last."""
        return [entry.change for entry in self._engine.snapshot.history]

    def undo(self) -> Change:
        """Takes back the latest call that changed the learner, even after a save and a load.

        Returns:
            The change that was taken back.

        Raises:
            ValueError: If the history is empty, or this is called inside `one_change`.

        Examples:
            >>> import numpy as np
            >>> import ucl_fast as uf
            >>> learner = uf.Learner(backbone=None)
            >>> _ = learner.learn(np.eye(3), [0, 1, 2])
            >>> learner.merge(0, 1)
            >>> learner.classes
            [0, 0, 2]
            >>> learner.undo().what
            'merge 1 into 0'
            >>> learner.classes
            [0, 1, 2]
        """
        return self._engine.undo()

    def clear_history(self) -> None:
        """Forgets what `undo` could take back. The next `save` then erases all removed rows.

        Raises:
            ValueError: If this is called inside `one_change`.
        """
        self._engine.clear_history()

    def one_change(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Makes the calls in a `with` block one step for `undo`.

        An error in the block takes them all back. Other threads see them only when it has ended.

        Args:
            what: The text that describes the step in `history`.

        Returns:
            The context manager.
        """
        return self._engine.one_change(str(what))

    def rebuilt(self, *, progress: Progress | None = None, **settings: Any) -> "Learner":
        """Builds a new learner with other settings, such as another backbone, from the same rows.

        It reads each row's file again, and learns all classes as one task. A row whose file is
        missing or has changed is left out, with a warning. If the backbone is frozen, and neither
        it nor `image_size` nor `value_range` changes, no file is needed.

        Args:
            progress: Called with the work done and the work in all.
            **settings: Any arguments of `Learner`. The others stay the same, except that those at
                their default follow the new backbone and method.

        Returns:
            A learner with the same class ids, names, merges and pool, new exemplars and held-out
            rows, and no history. This one is not changed.

        Raises:
            ValueError: If the learner has no class, a class would be left with no image,
                `class_names` would change, or images would be swapped for embeddings or the
                reverse.
        """
        engine, state = self._engine, self._state
        learner = Learner(**rebuild.inherit_arguments(engine, state, settings, _DEFAULTS))
        rebuild.relearn(learner._engine, engine.settings, state, settings, progress)
        return learner

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the learner to a folder. A kill leaves the folder's old state or the new one.

        Paths of images are saved relative to the folder, so move the two together. Removed rows
        that `undo` can no longer bring back are erased from the folder.

        Args:
            folder: The folder, which is created if it does not exist.
            overwrite: Also replaces another learner, or changes that others have made to the folder
                since this one was loaded from it or saved in it.

        Raises:
            FileExistsError: If the folder holds such a learner or changes, and `overwrite` is
                False.
            ValueError: If the learner has seen no input yet, or the folder's learner cannot be read
                and `overwrite` is False.

        Examples:
            >>> import tempfile
            >>> import numpy as np
            >>> import ucl_fast as uf
            >>> learner = uf.Learner(backbone=None)
            >>> _ = learner.learn(np.eye(2), ["cat", "dog"])
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     learner.save(folder)
            ...     print(uf.Learner.load(folder).names)
            {0: 'cat', 1: 'dog'}
        """
        path, engine = Path(folder).expanduser(), self._engine
        with engine.lock:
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
        schedule: Schedule | None = None,
        device: str | torch.device | None = None,
        process_group: Any = None,
        needs_backbone: bool = True,
    ) -> "Learner":
        """Opens a saved learner. It runs no code from the folder, and needs no network.

        A folder holds no code, so each part that was an object of your own must be given again.

        Args:
            folder: A folder that `save` wrote, in this release or an earlier one.
            backbone: Your module, which is copied and takes the saved weights.
            classifier: Your classifier. Any with the same columns will do, such as a retrained one.
            classifier_transform: Your classifier's transform.
            method: Your method.
            clusterer: Your clusterer, or another in place of the saved one.
            detector: Your detector, or another in place of the saved one.
            augment: Your augmentation, or another in place of the saved one.
            schedule: Your schedule, or another in place of the saved one.
            device: The device to load onto, as for `Learner`.
            process_group: The ranks that share the work, as for `Learner`.
            needs_backbone: False saves the seconds that a pretrained backbone takes to build. The
                learner can then edit its classes, undo and save, but cannot read images.

        Returns:
            The learner, with its history.

        Raises:
            FileNotFoundError: If the folder holds no learner.
            ValueError: If the files are damaged or of a newer format, a part of your own is
                missing, or a given backbone, method or classifier does not fit what was saved.
        """
        saved = storage.SavedLearner.read(Path(folder).expanduser())
        given = {
            "backbone": backbone,
            "classifier": classifier,
            "classifier_transform": classifier_transform,
            "method": method,
            "clusterer": clusterer,
            "detector": detector,
            "augment": augment,
            "schedule": schedule,
        }
        with report_as_damaged(saved.path):
            arguments = restore_arguments(saved.values["settings"], given)
            arguments["cuda_graph"] &= check_device(device).type == "cuda" and not process_group
            learner = cls(**arguments, device=device, process_group=process_group)
        saved.restore(learner._engine, needs_backbone)
        return learner


_DEFAULTS = {name: p.default for name, p in inspect.signature(Learner).parameters.items()}


def report_task(outcome: Outcome, given: Inputs) -> LearnedTask:
    """Returns what a task did, with labels of the kind of array that was `given`."""
    task = outcome.task
    assert task is not None
    return LearnedTask(
        classes=new_classes(task, outcome.state),
        labels=like_input(task.ids, given),
        losses=task.losses,
        seconds=task.clock.seconds,
        copies=task.copies,
    )
