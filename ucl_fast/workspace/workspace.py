"""`Workspace` offers each command on a learner's folder as a method.

A method here takes the folder's lock, loads the learner and saves it. The longer steps in between
are in `discover`, `accept`, `predict` and `exchange`.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ucl_fast.data.base import Source
from ucl_fast.data.open import Inputs, open_source
from ucl_fast.data.progress import Progress
from ucl_fast.learner.evaluation import Evaluation
from ucl_fast.learner.learner import LearnedTask, Learner
from ucl_fast.learner.novelty.discovery import Discovery
from ucl_fast.learner.novelty.scoring import Decisions
from ucl_fast.learner.persistence import storage
from ucl_fast.learner.state.history import Change
from ucl_fast.ops.inputs import Array
from ucl_fast.store.documents import describe_differences, report_as_damaged
from ucl_fast.store.fingerprints import name_of
from ucl_fast.store.lock import lock_folder
from ucl_fast.store.store import Store
from ucl_fast.workspace import draft
from ucl_fast.workspace.accept import Accepted, accept_last_discovery, load_with_corrections
from ucl_fast.workspace.discover import discover_and_write, regroup_and_write
from ucl_fast.workspace.discovery_files import DiscoveryFiles
from ucl_fast.workspace.exchange.correct import apply_annotations, check_not_of_last_discovery
from ucl_fast.workspace.exchange.edits import check_missing_policy
from ucl_fast.workspace.exchange.embeddings import write_embeddings
from ucl_fast.workspace.exchange.listing import list_last_discovery, list_predictions
from ucl_fast.workspace.exchange.open import open_annotations
from ucl_fast.workspace.exchange.share import check_destination, write_shared_folder
from ucl_fast.workspace.predict import explain_or_warn, write_predictions

PathLike = str | os.PathLike[str]


class Workspace:
    """Does what the `ucl-fast` commands do, on a folder that holds a saved learner.

    Each call loads the learner anew. A call that changes the folder holds its lock until the change
    is saved, and raises `BlockingIOError` if another process has the lock. Only `learn`, `discover`
    and `observe` can start in an empty folder; the other calls raise `FileNotFoundError` there.

    Args:
        folder: The learner's folder. It need not exist yet.
        device: The device that the learner is loaded on, as for `Learner`.
        detector: The learner's detector. A new learner gets it. A folder holds no code, so one of
            your own must be given again. To change a saved learner's detector, use `rebuild`.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> import ucl_fast as uf
        >>> y = np.repeat([0, 1, 2, 3], 100)
        >>> x = np.eye(16)[y] + np.random.default_rng(0).normal(0, 0.05, (400, 16))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     workspace = uf.Workspace(folder)
        ...     _ = workspace.learn(x[y < 3], y[y < 3])
        ...     _, found = workspace.discover(x[y == 3])
        ...     _ = workspace.accept(names={found.new_classes[0]: "owl"})
        ...     workspace.load().names
        {3: 'owl'}
    """

    def __init__(
        self, folder: PathLike, *, device: str | None = None, detector: Any = None
    ) -> None:
        self.folder, self.device, self.detector = Path(folder).expanduser(), device, detector
        self._files = DiscoveryFiles(self.folder)

    def holds_learner(self) -> bool:
        """Checks the folder for a saved learner, without loading it.

        Returns:
            True if there is one.
        """
        return Store(self.folder, "learner").exists()

    def own_detector_name(self) -> str | None:
        """Checks whether the saved learner has a detector of your own, without loading it.

        Returns:
            The name of that detector's class or function, or None.
        """
        stored = self._stored_detector() if self.holds_learner() else None
        return stored.get("own") if isinstance(stored, dict) else None

    def load(self, *, needs_backbone: bool = True) -> Learner:
        """Loads the saved learner. To have changes to it saved, use `editing`.

        Args:
            needs_backbone: False is quicker, if no image is to be read. See `Learner.load`.

        Returns:
            The learner, on the workspace's device.

        Raises:
            ValueError: If its detector is one of your own that was not given, or is another than
                the one that was.
        """
        if self.detector is not None:
            stored = self._stored_detector()
            given = (
                self.detector if isinstance(self.detector, str) else {"own": name_of(self.detector)}
            )
            if given != stored:
                had, got = (
                    d if isinstance(d, str) else f"your own {d['own']}" for d in (stored, given)
                )
                raise ValueError(
                    f"detector is {got}; expected {had}, which the learner in {self.folder} has. "
                    "To change its detector, rebuild it"
                )
        return Learner.load(
            self.folder, detector=self.detector, device=self.device, needs_backbone=needs_backbone
        )

    @contextlib.contextmanager
    def editing(self, *, needs_backbone: bool = True) -> Iterator[Learner]:
        """Locks the folder for a `with` block, and saves the learner unless the block raises.

        Args:
            needs_backbone: False is quicker, if no image is to be read. See `Learner.load`.

        Yields:
            The saved learner, for the block to change.
        """
        with self._locked():
            learner = self.load(needs_backbone=needs_backbone)
            yield learner
            learner.save(self.folder)

    def learn(
        self,
        images: Inputs,
        labels: Array | None = None,
        *,
        n_classes: int | None = None,
        progress: Progress | None = None,
        **settings: Any,
    ) -> tuple[Learner, LearnedTask]:
        """Calls `Learner.learn` and saves the learner. The first call creates the learner.

        Args:
            images: The images or embeddings to learn.
            labels: One class for each image, unless `images` has labels of its own.
            n_classes: The number of classes to find in images that have no labels.
            progress: Is called with the work done and the total.
            **settings: The arguments of a new `Learner`. Its default backbone here is
                "dinov2-small", or none for embeddings.

        Returns:
            The learner, and what it learned.

        Raises:
            FileExistsError: If the folder holds a learner with other settings than these.
        """
        source = open_source(images, labelled="train")
        with lock_folder(self.folder):
            learner = self._load_or_create(source, settings)
            learned = learner.learn(source, labels, n_classes=n_classes, progress=progress)
            learner.save(self.folder)
        return learner, learned

    def discover(
        self,
        batch: Inputs,
        *,
        title: str = "New classes",
        discard_edits: bool = False,
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> tuple[Learner, Discovery]:
        """Calls `Learner.discover`, saves the result, and writes discovery.html and discovery.csv.

        If the last discovery was never accepted, its batch first joins the pool.

        Args:
            batch: The images or embeddings to search for new classes.
            title: The heading of discovery.html.
            discard_edits: Goes on even if the last discovery is unreadable, or has edits that were
                never applied. An edited table is kept as discovery.discarded.csv, with a number if
                that name is taken.
            settings: The arguments of the learner that is created if the folder holds none, as in
                `learn`. Its backbone must be frozen, or none.
            **options: The options of `Learner.discover`.

        Returns:
            The learner, and the discovery.

        Raises:
            FileExistsError: If work would be lost without `discard_edits`, or the folder holds a
                learner with other settings.
        """
        source = open_source(batch)
        with lock_folder(self.folder):
            return discover_and_write(
                self._files,
                self._load_or_create(source, settings or {}),
                source,
                options,
                title=title,
                discard_edits=discard_edits,
                is_saved=self.holds_learner(),
                reload=self.load,
            )

    def regroup(self, fineness: float, *, discard_edits: bool = False) -> tuple[Learner, Discovery]:
        """Replaces the last discovery, its page and its table with those of `Learner.regroup`.

        Args:
            fineness: From -2 for coarser proposals to 2 for finer ones.
            discard_edits: Goes on even if discovery.csv was changed, if only by a note, or the
                review page has work that was never applied. A changed table is kept as
                discovery.discarded.csv.

        Returns:
            The learner, and the new discovery.

        Raises:
            FileExistsError: If work would be lost without `discard_edits`.
            ValueError: If the learner's classes have changed since the discovery.
        """
        with self._locked():
            learner = self.load()
            found = regroup_and_write(self._files, learner, fineness, discard_edits=discard_edits)
        return learner, found

    def last_discovery(self) -> Discovery:
        """Loads the last discovery, ready for `Learner.accept`.

        Returns:
            The discovery. Its `corrections` hold the edits to discovery.csv, and leave out the
                images that an Apply on the review page has removed.

        Raises:
            FileNotFoundError: If the folder holds no discovery.
            ValueError: If an edit to discovery.csv cannot be honoured.
        """
        return load_with_corrections(self._files, self.load)

    def drift_marks(self) -> dict[int, str]:
        """Reads which of the last proposals may be known classes under new conditions, like blur.

        Returns:
            The reason for each such proposal, by its id.
        """
        return self._files.read_drift_marks()

    def accept(
        self,
        *,
        classes: Iterable[int] | None = None,
        names: Mapping[int | str, str] | None = None,
        folders: PathLike | None = None,
        export: PathLike | None = None,
        missing: str | None = None,
        discard_edits: bool = False,
        progress: Progress | None = None,
    ) -> Accepted:
        """Learns the last discovery with the edits to discovery.csv, as one change, and saves it.

        It may be called again after more edits, and then applies only what has changed.

        Args:
            classes: The proposals to learn. The default is all, or none after an Apply on the
                review page.
            names: New names for proposed or known classes.
            folders: The folders that `share` wrote of this discovery, once a person has sorted
                them. Only a move is a correction.
            export: What Label Studio or FiftyOne exported of it, in place of `folders`.
            missing: What to do with a proposal's images that were deleted from the table or the
                folders, or have no annotation in the export: "keep" learns them, and "leave-out"
                does not. The default is to raise.
            discard_edits: Goes on even if the review page has work that was never applied.
            progress: Is called with the work done and the total.

        Returns:
            A named tuple of the `learner`, what it `learned`, and the `corrections` by row id.

        Raises:
            FileExistsError: If the review page's work would be lost without `discard_edits`.
            FileNotFoundError: If there is no discovery, or the shared folder is not found.
            ValueError: If an edit cannot be honoured or contradicts another, the folders or the
                export are of another discovery, or the learner has changed since the discovery.
        """
        check_missing_policy(missing)
        if folders is not None and export is not None:
            raise ValueError("both folders and an export were given; accept one, then the other")
        with self._locked():
            return accept_last_discovery(
                self._files,
                self.load(),
                classes=classes,
                names=names or {},
                annotated=folders if export is None else export,
                missing=missing,
                discard_edits=discard_edits,
                progress=progress,
            )

    def observe(self, batch: Inputs, **options: Any) -> tuple[Learner, Discovery]:
        """Calls `discover`, learns all that it proposed, and saves the learner.

        Args:
            batch: The images or embeddings to search for new classes.
            **options: The options of `Workspace.discover`.

        Returns:
            The learner, and the discovery that it accepted.

        Raises:
            FileExistsError: If `discover` refuses to replace the last discovery.
        """
        with lock_folder(self.folder):
            learner, found = self.discover(batch, **options)
            learner.accept(found)
            learner.save(self.folder)
        return learner, found

    def reject(self, classes: Iterable[int], *, junk: bool = False) -> Learner:
        """Calls `Learner.reject` on the last discovery and saves. Edits still wait for `accept`.

        Args:
            classes: The proposals that are not to be proposed again.
            junk: Marks their images as junk.

        Returns:
            The learner.
        """
        with self.editing() as learner:
            learner.reject(self._files.load(), classes, junk=junk)
        return learner

    def undo(self, *, discard_edits: bool = False) -> Change:
        """Calls `Learner.undo` and saves the learner.

        Args:
            discard_edits: Goes on even if the change is a review that a later discovery has
                replaced. Its names and corrections are then lost.

        Returns:
            The change that was undone.

        Raises:
            FileExistsError: If a review would be lost without `discard_edits`.
        """
        with self.editing(needs_backbone=False) as learner:
            change = learner.undo()
            if not discard_edits:
                draft.check_can_be_restored(self.folder, change)
        return change

    def clear_history(self) -> int:
        """Erases from the folder what only `undo` needed, removed rows included.

        Returns:
            The number of changes that can no longer be undone.
        """
        with self.editing(needs_backbone=False) as learner:
            count = len(learner.history)
            learner.clear_history()
        return count

    def predict(
        self,
        images: Inputs,
        out: PathLike,
        *,
        accept: float = 0.95,
        progress: Progress | None = None,
    ) -> Decisions:
        """Does what `Learner.decide` does, and also writes the result as a CSV table.

        Args:
            images: The images or embeddings to classify.
            out: The file to write.
            accept: The share of known images that the novelty threshold lets through.
            progress: Is called with the work done and the total.

        Returns:
            The decisions. If the learner has no threshold, it warns, and `is_novel` is None.

        Raises:
            ValueError: If the learner knows no class, or `out` is the last discovery's table.
        """
        if (path := Path(out).expanduser()).resolve() == self._files.table.resolve():
            raise ValueError(f"{out} is the last discovery's table; choose another file")
        learner, source = self._load_with_classes("predict"), open_source(images)
        explained = explain_or_warn(learner, source, accept, progress)
        write_predictions(path, learner, explained, source)
        return Decisions(explained.labels, explained.scores, explained.is_novel)

    def share(
        self,
        out: PathLike,
        images: Inputs = None,
        *,
        format: str = "folders",
        link: bool = False,
        accept: float = 0.95,
        progress: Progress | None = None,
    ) -> int:
        """Writes images with their classes, for a person to correct in another tool.

        `accept` reads a corrected discovery back, and `correct` reads corrected predictions.

        Args:
            out: A new or empty folder. It is written whole or not at all.
            images: The image files to share with their predictions. The default is to share the
                last discovery.
            format: "folders", "label-studio" or "fiftyone".
            link: Makes symbolic links in place of copies. For a tool, an image that browsers do
                not show is converted all the same.
            accept: The share of known images that the novelty threshold lets through.
            progress: Is called with the work done and the total.

        Returns:
            The number of images.

        Raises:
            FileExistsError: If `out` exists and is not an empty folder.
            FileNotFoundError: If an image has no file.
            ValueError: If the format is unknown, the learner has changed since the discovery, or
                it knows no class to predict.
        """
        check_destination(path := Path(out).expanduser(), format)
        if images is None:
            learner = self.load()
            listing = list_last_discovery(self._files, learner)
        else:
            learner, source = self._load_with_classes("predict"), open_source(images)
            explained = explain_or_warn(learner, source, accept, progress)
            listing = list_predictions(learner, explained, source)
            progress = None  # it has reached its total already
        write_shared_folder(path, listing, format, learner, link=link, progress=progress)
        return len(listing.entries)

    def correct(
        self, folders: PathLike, *, progress: Progress | None = None
    ) -> tuple[Learner, dict[str, int | str]]:
        """Learns the shared images that a person gave another class, as one change, and saves it.

        It reads shared predictions, or a discovery that has since been replaced. It learns the
        original file, and the shared copy only if the original has gone or changed.

        Args:
            folders: The folders that `share` wrote, once they are sorted; or what Label Studio or
                FiftyOne exported of them.
            progress: Is called with the work done and the total.

        Returns:
            The learner, and the new label of each corrected file.

        Raises:
            FileNotFoundError: If the folder that `share` wrote is not found.
            ValueError: If an annotation cannot be honoured, or the images are those of the last
                discovery, which `accept` reads.
        """
        annotations = open_annotations(Path(folders).expanduser(), self.folder)
        with self.editing() as learner:
            check_not_of_last_discovery(annotations, self._files, learner)
            return learner, apply_annotations(learner, annotations, progress)

    def embed(self, images: Inputs, out: PathLike, *, progress: Progress | None = None) -> Array:
        """Calls `Learner.embed`, and also writes the result as a file that `learn` reads.

        Args:
            images: The images to embed.
            out: The .npz file to write. It holds `x`, and any `files` and labels `y`.
            progress: Is called with the work done and the total.

        Returns:
            The embeddings, one row for each image.
        """
        source = open_source(images, labelled="train")
        return write_embeddings(Path(out).expanduser(), self.load(), source, progress)

    def evaluate(
        self, images: Inputs, out: PathLike, labels: Array | None = None, **options: Any
    ) -> tuple[Learner, Evaluation]:
        """Calls `Learner.evaluate`, and also writes the result as an HTML page.

        Args:
            images: The images or embeddings to evaluate on.
            out: The file to write.
            labels: One class for each image, unless `images` has labels of its own.
            **options: The options of `Learner.evaluate`.

        Returns:
            The learner, and the evaluation.

        Raises:
            ValueError: If the learner knows no class.
        """
        # This import is late because matplotlib is slow to load.
        from ucl_fast.workspace.reports.evaluation_page import write_evaluation

        learner, source = self._load_with_classes("evaluate"), open_source(images, labelled="test")
        evaluation = learner.evaluate(source, labels, **options)
        write_evaluation(Path(out).expanduser(), evaluation, learner, source)
        return learner, evaluation

    def rebuild(
        self, out: PathLike, *, progress: Progress | None = None, **settings: Any
    ) -> Learner:
        """Calls `Learner.rebuilt`, and saves the new learner in another folder.

        Args:
            out: The new learner's folder.
            progress: Is called with the work done and the total.
            **settings: The settings that the new learner has in place of this one's.

        Returns:
            The new learner.

        Raises:
            FileExistsError: If `out` holds a learner.
            ValueError: If the learner knows no class.
        """
        learner = None
        if settings.get("detector") is not None:  # The old one is then not needed.
            learner = Learner.load(self.folder, detector=settings["detector"], device=self.device)
        learner, target = self._load_with_classes("rebuild", learner), Workspace(out)
        with lock_folder(target.folder):
            if target.holds_learner():
                raise FileExistsError(f"{target.folder} holds a learner; choose another folder")
            rebuilt = learner.rebuilt(progress=progress, **settings)
            rebuilt.save(target.folder)
        return rebuilt

    def _load_or_create(self, source: Source, settings: Mapping[str, Any]) -> Learner:
        """Returns the saved learner, which must have these settings, or else a new one."""
        if not self.holds_learner():
            backbone = None if source.holds_embeddings() else "dinov2-small"
            arguments: dict[str, Any] = {
                "backbone": backbone,
                "detector": self.detector,
                **settings,
            }
            return Learner(**arguments, device=self.device)
        learner = self.load()
        if differing := describe_differences(
            settings, {key: learner.config.get(key) for key in settings}
        ):
            raise FileExistsError(f"{self.folder} holds a learner with another {differing}")
        return learner

    def _load_with_classes(self, verb: str, loaded: Learner | None = None) -> Learner:
        """Returns the saved learner, which must know a class. `verb` names the call in errors."""
        if not (learner := loaded or self.load()).classes:
            raise ValueError(
                f"the learner in {self.folder} knows no class yet, so there is none to {verb}; "
                "accept a discovery's proposals, or learn labelled images"
            )
        return learner

    def _stored_detector(self) -> Any:
        """Returns the saved learner's detector as its settings record it."""
        store = storage.find_learner_store(self.folder)
        values = store.read_values()
        with report_as_damaged(store.path):
            return values["settings"]["detector"]

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        """Locks the folder, or raises if it holds no learner, so that no empty folder is made."""
        return lock_folder(storage.find_learner_store(self.folder).folder)
