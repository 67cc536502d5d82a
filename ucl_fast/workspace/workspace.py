"""A saved learner's folder, and the steps that a team takes on it."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ucl_fast.data.base import Source
from ucl_fast.data.images.decoding import Decoding
from ucl_fast.data.open import Inputs, open_source
from ucl_fast.data.rows import Progress
from ucl_fast.learner.access import catalogue_of, remember_batch, snapshot_of
from ucl_fast.learner.evaluation import Evaluation
from ucl_fast.learner.labels.reading import spelling_of
from ucl_fast.learner.labels.spelling import Spelling
from ucl_fast.learner.learner import LearnedTask, Learner
from ucl_fast.learner.novelty import discover as discovering
from ucl_fast.learner.novelty.discover import Discovery
from ucl_fast.learner.novelty.drift import drift_marks
from ucl_fast.learner.novelty.scoring import NO_THRESHOLD, Decisions, Explained
from ucl_fast.learner.persistence import storage
from ucl_fast.learner.state.history import Change
from ucl_fast.learner.state.ledger import POOL
from ucl_fast.ops.inputs import Array
from ucl_fast.store.files import Bundle, differences, locked
from ucl_fast.workspace import draft, listings
from ucl_fast.workspace.discovery_files import DiscoveryFiles
from ucl_fast.workspace.exchange import share as sharing
from ucl_fast.workspace.exchange.annotations import Annotations
from ucl_fast.workspace.exchange.apply import apply_annotations
from ucl_fast.workspace.exchange.edits import MISSING
from ucl_fast.workspace.exchange.embeddings import write_embeddings
from ucl_fast.workspace.exchange.open import open_annotations
from ucl_fast.workspace.reports.spreadsheets import write_csv

PathLike = str | os.PathLike[str]
_DISCARD = "--discard-edits or discard_edits=True"


class Accepted(NamedTuple):
    learner: Learner
    learned: LearnedTask
    corrections: dict[int, int | str]


class Workspace:
    """What the commands do with a learner's folder. A change holds the folder's lock until saved.

    Args:
        device: As for `Learner`.
    """

    def __init__(self, folder: PathLike, *, device: str | None = None) -> None:
        self.folder, self.device = Path(folder).expanduser(), device
        self._files = DiscoveryFiles(self.folder)

    def holds_learner(self) -> bool:
        return Bundle(self.folder, "learner").exists()

    def load(self) -> Learner:
        return Learner.load(self.folder, device=self.device)

    def learn(
        self,
        images: Inputs,
        labels: Array | None = None,
        *,
        n_classes: int | None = None,
        progress: Progress | None = None,
        **settings: Any,
    ) -> tuple[Learner, LearnedTask]:
        """`Learner.learn`, and a save. The first call makes the learner, from these `settings`.

        Its backbone is then "dinov2-small" by default, or none for embeddings.
        """
        source = open_source(images, labelled="train")
        with locked(self.folder):
            learner = self._loaded_or_new(source, settings)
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
        """`Learner.discover` with these options. It writes discovery.html and discovery.csv.

        If the last discovery was never accepted, its batch first joins the pool.

        Args:
            discard_edits: Go on though the last discovery has edits that were never applied. Its
                table is then kept as discovery.discarded.csv.
            settings: For the learner that is made if the folder holds none, as in `learn`.
        """
        source = open_source(batch)
        with locked(self.folder):
            learner = self._loaded_or_new(source, settings or {})
            waiting, is_edited = self._last_state(learner, discard_edits)
            if waiting:
                remember_batch(learner, waiting)
            found = learner.discover(source, **options)
            drift = drift_marks(learner, found)
            if waiting and np.isin(waiting.rows, found.rows).all():
                learner = self.load()  # the same batch is searched again, so nothing would be lost
            elif waiting or not self.holds_learner():
                learner.save(self.folder)
            self._publish(learner, found, source, title, drift, is_edited)
        return learner, found

    def regroup(self, fineness: float, *, discard_edits: bool = False) -> tuple[Learner, Discovery]:
        """`Learner.regroup` of the last discovery, which it replaces, with its page and its table.

        Args:
            discard_edits: Go on though discovery.csv was changed, or the review page has work that
                was never applied. The table is then kept as discovery.discarded.csv.
        """
        with self._held():
            learner = self.load()
            found = learner.regroup(self._files.load(), fineness)
            self._check_draft(discard_edits)
            if (is_edited := self._files.is_changed()) and not discard_edits:
                raise FileExistsError(
                    f"{self._files.table} was edited for the groups as they are; to set it aside "
                    f"in a copy and group anew, pass {_DISCARD}"
                )
            drift = drift_marks(learner, found)
            self._publish(learner, found, None, self._files.title(), drift, is_edited)
        return learner, found

    def last_discovery(self) -> Discovery:
        """For `Learner.accept`. Its `corrections` are the edits to discovery.csv.

        They also leave out the images that an Apply on the review page has removed.
        """
        found = self._files.load()
        if removed := draft.removed_rows(self.folder, found):
            labels = snapshot_of(self.load()).begun.ledger.labels_of(np.array(removed))
            found.corrections.update(
                dict.fromkeys(np.array(removed)[labels == POOL].tolist(), POOL)
            )
        if self._files.may_have_edits():
            learner = self.load()
            found.corrections.update(self._files.settled(found, learner))
            found.corrections.update(self._files.waiting(found, learner).table)
        return found

    def drift_marks(self) -> dict[int, str]:
        """For each of the last proposals that may be known classes under new conditions: why."""
        return self._files.drift()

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
        """`Learner.accept` of the last discovery with the edits to discovery.csv, as one change.

        It returns the learner, what it learned, and the corrections that it took.

        Args:
            names: New names for proposed or known classes.
            folders: What `share` wrote of this discovery, after a person has sorted it.
            export: What Label Studio or FiftyOne exported of it, in place of `folders`.
            missing: For a proposal's images that were deleted from the table or the folders, or
                have no annotation in the export: "keep" learns them, and "leave-out" does not. The
                default is an error.
            discard_edits: Go on though the review page has work that was never applied.
        """
        if missing not in (None, *MISSING):
            raise ValueError(f"missing is {missing!r}; expected 'keep' or 'leave-out'")
        if folders is not None and export is not None:
            raise ValueError("both folders and an export were given; accept one, then the other")
        origin = folders if export is None else export
        with self._held():
            learner, found = self.load(), self._files.load()
            self._check_draft(discard_edits)
            shared = None if origin is None else self._annotations(origin)
            if shared and shared.manifest.token != found.token:
                raise ValueError(
                    f"{origin} does not show the last discovery; apply its changes with correct"
                )
            edits = self._files.waiting(found, learner, shared, missing)
            corrections = self._files.settled(found, learner) | edits.together()
            left = draft.left_to_accept(self.folder, found, classes)
            corrections = left.rows | corrections
            options = {"classes": left.classes, "corrections": corrections, "progress": progress}
            named: dict[int | str, str] = {**left.names, **edits.names, **(names or {})}
            learned = _accept_and_name(learner, found, named, options)
            self._files.note_applied(found, learner, edits)
            learner.save(self.folder)
            if discard_edits:
                draft.discard_steps(self.folder)
        return Accepted(learner, learned, edits.together())

    def observe(self, batch: Inputs, **options: Any) -> tuple[Learner, Discovery]:
        """`discover` with these options, and `accept` of all that it proposed."""
        with locked(self.folder):
            learner, found = self.discover(batch, **options)
            learner.accept(found)
            learner.save(self.folder)
        return learner, found

    def reject(self, classes: Iterable[int], *, junk: bool = False) -> Learner:
        """`Learner.reject` on the last discovery. Edits to it still wait for `accept`."""
        with self.editing() as learner:
            learner.reject(self._files.load(), classes, junk=junk)
        return learner

    @contextlib.contextmanager
    def editing(self) -> Iterator[Learner]:
        """The learner, which is saved if the block ends well."""
        with self._held():
            learner = self.load()
            yield learner
            learner.save(self.folder)

    def undo(self, *, discard_edits: bool = False) -> Change:
        """`Learner.undo`, and a save.

        Args:
            discard_edits: Go on though the change is a review that a later discovery has replaced.
                Its names and corrections are then lost.
        """
        with self.editing() as learner:
            change = learner.undo()
            if not discard_edits and change.id in draft.replaced_reviews(self.folder):
                raise FileExistsError(
                    f"the last change, {change.what!r}, is a review that a later discovery has "
                    f"replaced, so its names and corrections would be lost; pass {_DISCARD}"
                )
        return change

    def clear_history(self) -> int:
        """Erases what only `undo` needed, removed rows included. Returns how many changes went."""
        with self.editing() as learner:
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
        """`Learner.decide`, also written as a CSV. With no threshold, `is_novel` is None."""
        if (path := Path(out).expanduser()).resolve() == self._files.table.resolve():
            raise ValueError(f"{out} is the last discovery's table; choose another file")
        learner, source = self._with_classes("predict"), open_source(images)
        explained = _explained(learner, source, accept, progress)
        entries = listings.prediction_entries(explained, source)
        write_csv(path, listings.prediction_table(entries, spelling_of(catalogue_of(learner))))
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
        """Writes the last discovery, or predictions for `images`, and returns how many images.

        Args:
            out: A new or empty folder.
            format: "folders", "label-studio" or "fiftyone".
            link: Makes symbolic links in place of copies. For a tool, an image that browsers do
                not show is converted all the same.
        """
        sharing.check_destination(path := Path(out).expanduser(), format)
        learner = self.load() if images is None else self._with_classes("predict")
        known, names = [*dict.fromkeys(learner.classes)], learner.names
        if images is None:
            found = self._files.load()
            if not discovering.is_current(found, snapshot_of(learner).begun):
                raise ValueError("the learner has changed since the last discovery; discover again")
            entries = listings.discovery_entries(found, self.folder)
            listing = listings.Listing(entries, known, names, found.new_classes, found.token)
        else:
            source = open_source(images)
            explained = _explained(learner, source, accept, progress)
            entries, progress = listings.prediction_entries(explained, source), None
            novel_apart = [e._replace(label=-1) if e.is_novel else e for e in entries]
            listing = listings.Listing(novel_apart, known, names)
        how = snapshot_of(learner).begun.framing or Decoding()
        sharing.write_listing(path, listing, format, how=how, link=link, progress=progress)
        return len(entries)

    def correct(
        self, folders: PathLike, *, progress: Progress | None = None
    ) -> tuple[Learner, dict[str, int | str]]:
        """Learns the shared images that a person gave another class, as one change.

        It returns the learner, and the new label of each such file.

        Args:
            folders: What `share` wrote, once it is sorted; or what Label Studio or FiftyOne
                exported of it.
        """
        shared = self._annotations(folders)
        with self.editing() as learner:
            if (token := shared.manifest.token) and Bundle(self.folder, "discovery").exists():
                found, state = self._files.load(), snapshot_of(learner).begun
                if token == found.token and discovering.is_current(found, state):
                    raise ValueError(f"{folders} shows the last discovery; use accept --from")
            return learner, apply_annotations(learner, shared, progress)

    def embed(self, images: Inputs, out: PathLike, *, progress: Progress | None = None) -> Array:
        """`Learner.embed`, also written as an .npz: `x`, and any `files` and labels `y`."""
        source = open_source(images, labelled="train")
        return write_embeddings(Path(out).expanduser(), self.load(), source, progress)

    def evaluate(
        self, images: Inputs, out: PathLike, labels: Array | None = None, **options: Any
    ) -> tuple[Learner, Evaluation]:
        """`Learner.evaluate` with these options, also written as a page."""
        from ucl_fast.workspace.reports.evaluation_page import (
            write_evaluation,  # matplotlib is slow to load
        )

        learner, source = self._with_classes("evaluate"), open_source(images, labelled="test")
        evaluation = learner.evaluate(source, labels, **options)
        write_evaluation(Path(out).expanduser(), evaluation, learner, source)
        return learner, evaluation

    def rebuild(
        self, out: PathLike, *, progress: Progress | None = None, **settings: Any
    ) -> Learner:
        """`Learner.rebuilt` with these settings, saved in the folder `out`."""
        learner = self._with_classes("rebuild")
        with locked(path := Path(out).expanduser()):
            if Bundle(path, "learner").exists():
                raise FileExistsError(f"{path} holds a learner; choose another folder")
            rebuilt = learner.rebuilt(progress=progress, **settings)
            rebuilt.save(path)
        return rebuilt

    def _annotations(self, origin: PathLike) -> Annotations:
        return open_annotations(Path(origin).expanduser(), self.folder)

    def _loaded_or_new(self, source: Source, settings: Mapping[str, Any]) -> Learner:
        if not self.holds_learner():
            usual: dict[str, Any] = {
                "backbone": None if source.holds_embeddings() else "dinov2-small"
            }
            return Learner(**usual | dict(settings), device=self.device)
        learner = self.load()
        if other := differences(settings, {key: learner.config.get(key) for key in settings}):
            raise FileExistsError(f"{self.folder} holds a learner with another {other}")
        return learner

    def _with_classes(self, verb: str) -> Learner:
        if not (learner := self.load()).classes:
            raise ValueError(
                f"the learner in {self.folder} knows no class yet, so there is none to {verb}; "
                "accept a discovery's proposals, or learn labelled images"
            )
        return learner

    def _publish(
        self,
        learner: Learner,
        found: Discovery,
        source: Source | None,
        title: str,
        drift: Mapping[int, str],
        keeps_table: bool,
    ) -> None:
        """Makes this the last discovery."""
        if keeps_table:
            self._files.set_table_aside()
        self._files.write(found, learner, source, drift, title)
        draft.discard(self.folder)

    def _last_state(self, learner: Learner, discard_edits: bool) -> tuple[Discovery | None, bool]:
        """Returns the last discovery if its batch is not in the pool, and whether it has edits."""
        self._check_draft(discard_edits)
        waiting, problem, remedy = None, "", "accept them first, or pass"
        found = None
        try:
            found = self._files.load()
            waiting = found if self._files.is_unremembered(found, learner) else None
            if not discovering.is_current(found, snapshot_of(learner).begun):
                remedy = "the learner has changed since, so to set them aside in a copy, pass"
            if count := self._files.count_unapplied(found, learner):
                problem = f"{self._files.table} has edits that were never applied ({count})"
        except (ValueError, FileNotFoundError) as error:
            if found is None and Bundle(self.folder, "discovery").exists() and not discard_edits:
                raise FileExistsError(
                    f"the last discovery cannot be read, so its batch cannot join the pool ({error}"
                    f"); to go on without it, pass {_DISCARD}"
                ) from None
            if self._files.table.exists() and self._files.may_have_edits():
                problem = f"{self._files.table} may have edits that were never applied ({error})"
        if problem and not discard_edits:
            raise FileExistsError(f"{problem}; {remedy} {_DISCARD}")
        return waiting, bool(problem)

    def _check_draft(self, discard_edits: bool) -> None:
        if not discard_edits and draft.has_edits(self.folder):
            raise FileExistsError(
                f"the review page has work on the last discovery that was never applied; finish it "
                f"with ucl-fast review, or pass {_DISCARD}"
            )

    def _held(self) -> contextlib.AbstractContextManager[None]:
        return locked(storage.learner_bundle(self.folder).folder)


def _explained(
    learner: Learner, images: Inputs, accept: float, progress: Progress | None
) -> Explained:
    explained = learner.explain(images, accept=accept, progress=progress)
    if explained.is_novel is None:
        warnings.warn(f"{NO_THRESHOLD}; so the decisions are left empty", stacklevel=3)
    return explained


def _accept_and_name(
    learner: Learner, found: Discovery, names: Mapping[int | str, str], options: Mapping[str, Any]
) -> LearnedTask:
    ids = {*learner.classes, *found.new_classes}
    spelling = Spelling(ids, learner.names)
    named = {
        spelling.read_argument(label) if isinstance(label, str) else label: name
        for label, name in names.items()
    }
    proposed = {i: named.pop(i) for i in ids - {*learner.classes} if i in named}
    if not named:
        return learner.accept(found, names=proposed, **options)
    with learner.one_change("accept, and rename"):
        learned = learner.accept(found, names=proposed, **options)
        for label, name in named.items():
            learner.rename(label, name)
    return learned
