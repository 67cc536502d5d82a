"""Reads folders by class back, after a person has sorted them."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ucl_fast.data.folders import ImageFolder
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.label_text import folded
from ucl_fast.data.rows import Progress
from ucl_fast.data.shared_folders import MANIFEST
from ucl_fast.data.source import some
from ucl_fast.learner.learner import Learner, engine_of
from ucl_fast.learner.ledger import JUNK, keys_of
from ucl_fast.learner.spelling import Label, Spelling
from ucl_fast.learner.state import read_rows
from ucl_fast.learner.storage import trusting
from ucl_fast.review.edits import Edits
from ucl_fast.review.listings import Entry
from ucl_fast.store.files import digest, read_json


class SortedFolders:
    """An image is known by its content, so it may be renamed; or else by its name."""

    def __init__(self, root: Path) -> None:
        if not (root / MANIFEST).exists():
            raise FileNotFoundError(
                f"{root} has no {MANIFEST}, which share writes beside the class folders; "
                "for other labelled folders, use learn"
            )
        values = read_json(root / MANIFEST, 1)
        self.root, self.entries = root, []
        self._by_name: dict[str, int] = {}
        self._by_content: dict[str, list[int]] = defaultdict(list)
        with trusting(root / MANIFEST):
            self.token: str | None = values["discovery"]
            self.proposed: set[int] = {*values["proposed"]}
            self._then = dict(values["names"])
            self._folders = {folded(name): label for name, label in values["folders"].items()}
            for place, (name, content, file, path, row, label) in enumerate(values["images"]):
                self.entries.append(Entry(file, path, row, label, None))
                self._by_name[folded(name)] = place
                self._by_content[content].append(place)

    def read(
        self, ids: set[int], names: Mapping[int, str], made: Mapping[int, str], *, is_current: bool
    ) -> Edits:
        """`ids` are the classes that an image can go to, and `made` those that these folders have
        made already, by their first names. Proposals end with their discovery."""
        edits = Edits(self.root, self.entries)
        spelling = Spelling(ids, names, {**self._then, **made})
        for file in ImageFolder(self.root).files:
            try:
                place = self._place(file)
                label, before = self._label(file, spelling), self.entries[place].label
                if place in edits.where and edits.labels.get(place, before) != label:
                    raise ValueError(f"it is also at {edits.where[place]}; keep one of the two")
                if label != before and folded(file.parts[0]) in self._folders:
                    self._check_target(label, ids, names, is_current)
            except ValueError as error:
                edits.problems.append(f"{file.as_posix()}: {error}")
                continue
            edits.where.setdefault(place, file.as_posix())
            if label != before:
                edits.labels[place] = label
        edits.check()
        return edits

    def original(self, place: int) -> str | None:
        """The file that was shared, if it is still there and the same."""
        path = Path(self.entries[place].path or "")
        is_same = path.is_file() and place in self._by_content.get(digest(path.read_bytes()), ())
        return str(path) if is_same else None

    def _place(self, file: Path) -> int:
        named = self._by_name.get(folded(file.name))
        same = self._by_content.get(digest((self.root / file).read_bytes()), [])
        if named is not None and (named in same or not same):
            return named
        if not same:
            raise ValueError("it is none of the images that were shared; add it with learn")
        return same[0]

    def _label(self, file: Path, spelling: Spelling) -> Label:
        if len(file.parts) != 2:
            raise ValueError("expected it directly in a class's folder")
        label = self._folders.get(folded(file.parts[0]))
        # No spreadsheet has touched a folder's name, so one such as 2024 is a name.
        return spelling.read_edit(f"name:{file.parts[0]}") if label is None else label

    def _check_target(
        self, label: Label, ids: set[int], names: Mapping[int, str], is_current: bool
    ) -> None:
        if not isinstance(label, int) or label < 0:
            return
        if label in self.proposed and not is_current:
            raise ValueError("its folder is an earlier discovery's; give it the class's name")
        if label not in ids:
            raise ValueError("its folder's class is not one of this learner's any more")
        if (name := self._then.get(label)) in names.values() and names.get(label) != name:
            raise ValueError(f"another class is called {name!r} than when the folder was written")


def _held_in_a_class(learner: Learner, files: list[str]) -> list[int]:
    """Returns the ids of those images that are in a class, wherever they lay when learned."""
    state = engine_of(learner).begun
    parts = read_rows(ItemsSource(files), state.framing, None) if files else ()
    keys = [key for rows in parts for key in keys_of(rows.values).tolist()]
    labels = state.ledger.labels_of(np.array(keys, np.int64))
    return [key for key, label in zip(keys, labels, strict=True) if label >= 0]


def apply_sorted(
    learner: Learner, folders: SortedFolders, progress: Progress | None
) -> dict[str, Label]:
    """Only a move is a correction: an image that stayed may not have been looked at."""
    edits = folders.read({*learner.classes}, learner.names, {}, is_current=False)
    if missing := [entry.file for entry in edits.missing()]:
        warnings.warn(
            f"{len(missing)} images were deleted from {folders.root}, which corrects nothing "
            f"({some(missing, 3)}); move junk into _junk",
            stacklevel=3,
        )
    moved: dict[str, Label] = {}
    for place, label in edits.labels.items():
        moved[folders.original(place) or str(folders.root / edits.where[place])] = label
    labelled = {file: to for file, to in moved.items() if isinstance(to, str) or to >= 0}
    learned = _held_in_a_class(learner, [file for file, to in moved.items() if to == -1])
    junk = [file for file, to in moved.items() if to == JUNK]
    if labelled or junk or learned:
        with learner.one_change(f"correct {len(moved)} images from {folders.root.name}"):
            if labelled:
                learner.learn([*labelled], [*labelled.values()], progress=progress)
            if junk:
                learner.remove(junk, junk=True)
            if learned:
                learner.remove(learned)
    return moved
