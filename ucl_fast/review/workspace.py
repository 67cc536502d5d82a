"""A saved learner's folder, and the steps that a team takes on it."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ucl_fast.data.rows import Progress
from ucl_fast.data.sources import Inputs, open_source
from ucl_fast.learner import storage
from ucl_fast.learner.discovering import Discovery
from ucl_fast.learner.learner import LearnedTask, Learner, engine_of
from ucl_fast.learner.scoring import NO_THRESHOLD, Decisions
from ucl_fast.ops.inputs import Array
from ucl_fast.review import contact_sheets
from ucl_fast.review.spreadsheets import write_csv
from ucl_fast.store.files import Bundle, differences, locked


class Workspace:
    """What the commands do with a learner's folder. A change holds the folder's lock until saved.

    Args:
        device: As for `Learner`.
    """

    def __init__(self, folder: str | os.PathLike[str], *, device: str | None = None) -> None:
        self.folder, self.device = Path(folder).expanduser(), device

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
        source = open_source(images, for_learning=True)
        with locked(self.folder):
            if Bundle(self.folder, "learner").exists():
                learner = self.load()
                if other := differences(
                    settings, {key: learner.config.get(key) for key in settings}
                ):
                    raise FileExistsError(f"{self.folder} holds a learner with another {other}")
            else:
                settings.setdefault(
                    "backbone", None if source.holds_embeddings() else "dinov2-small"
                )
                learner = Learner(**settings, device=self.device)
            learned = learner.learn(source, labels, n_classes=n_classes, progress=progress)
            learner.save(self.folder)
        return learner, learned

    def discover(
        self, batch: Inputs, *, title: str = "New classes", **options: Any
    ) -> tuple[Learner, Discovery]:
        """`Learner.discover` with these options. It writes discovery.html and discovery.csv."""
        with self._held():
            source, learner = open_source(batch), self.load()
            found = learner.discover(source, **options)
            page, table = self.folder / "discovery.html", self.folder / "discovery.csv"
            for path in (page, table):  # so that no kill leaves one that shows another discovery
                path.unlink(missing_ok=True)
            storage.save_discovery(self.folder, found)
            write_csv(table, contact_sheets.discovery_rows(found, learner.names))
            contact_sheets.write_contact_sheets(page, found, source, learner, title)
        return learner, found

    def last_discovery(self) -> Discovery:
        """For `Learner.accept`."""
        return storage.load_discovery(self.folder)

    @contextlib.contextmanager
    def editing(self) -> Iterator[Learner]:
        """The learner, which is saved if the block ends well."""
        with self._held():
            learner = self.load()
            yield learner
            learner.save(self.folder)

    def predict(
        self,
        images: Inputs,
        out: str | os.PathLike[str],
        *,
        accept: float = 0.95,
        progress: Progress | None = None,
    ) -> Decisions:
        """`Learner.decide`, also written as a CSV. With no threshold, `is_novel` is None."""
        learner, source = self.load(), open_source(images)
        if len(engine_of(learner).state.held_out):
            decided = learner.decide(source, accept=accept, progress=progress)
        else:
            warnings.warn(f"{NO_THRESHOLD}; so the decisions are left empty", stacklevel=2)
            decided = Decisions(learner.predict(source), learner.novelty(source), None)
        rows = contact_sheets.decision_rows(decided, source.files, learner.names)
        write_csv(Path(out).expanduser(), rows)
        return decided

    def _held(self) -> contextlib.AbstractContextManager[None]:
        return locked(storage.learner_bundle(self.folder).folder)
