"""The classes that people gave to shared images, in folders or in a tool, read as edits."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ucl_fast.data.label_text import folded, is_placeholder
from ucl_fast.learner.labels.spelling import Label, Spelling
from ucl_fast.workspace.exchange.edits import Edits
from ucl_fast.workspace.exchange.manifest import Manifest

_PROPOSAL = re.compile(r"(proposed \d+(?:~\d+)?)\s*(?:=\s*(\S.*))?", re.IGNORECASE | re.DOTALL)


class Annotation(NamedTuple):
    """One person's class for one image."""

    where: str
    """Where a person finds it, such as a file or a task."""
    image: str
    title: str
    """The class as it was shared, or a new name, or a proposal with a name: `proposed 3 = bed`."""
    proposal_name: str = ""
    """A name for the proposal that `title` is, where a tool has a field for that."""
    tags: Sequence[str] = ()
    """Words that were attached to the image. One that is a title replaces the shared class."""


@dataclass(frozen=True, kw_only=True)
class Annotations:
    """What came back of a shared folder.

    Args:
        origin: The sorted folders, or a tool's export.
        place_of: Finds an annotation's image in the manifest, or returns None.
        copy_of: Finds the shared copy of an annotation's image, by its place.
    """

    origin: Path
    manifest: Manifest
    items: Sequence[Annotation]
    place_of: Callable[[str], int | None]
    copy_of: Callable[[int, str], Path]

    def read(
        self, ids: set[int], names: Mapping[int, str], made: Mapping[int, str], *, is_current: bool
    ) -> Edits:
        """Resolves the annotations against a learner's classes.

        Args:
            ids: The classes that an image can go to.
            made: The classes that these annotations have made already, by their first names.
            is_current: Whether the discovery is the last one. Its proposals end with it.

        Raises:
            ValueError: If an annotation cannot be honoured, or contradicts another.
        """
        remedy = "put them back" if self.manifest.has_folders else "annotate and export them too"
        edits = Edits(self.origin, self.manifest.entries, remedy=remedy)
        reader = _Reader(self.manifest, ids, names, made, edits)
        titled: dict[int, int] = {}
        for item in self.items:
            with edits.noting_problems(item.where):
                if (place := self.place_of(item.image)) is None:
                    raise ValueError("it is none of the images that were shared; add it with learn")
                if (label := reader.take(item, place)) is not None:
                    titled[place] = label
        for place, label in titled.items():
            with edits.noting_problems(edits.where[place]):
                if label in edits.names and not is_current:
                    edits.labels[place] = edits.names[label]
                elif place in edits.labels:
                    reader.check_target(label, is_current=is_current)
        edits.check()
        return edits


class _Reader:
    """Turns the text of annotations into labels, and gathers those in `edits`."""

    def __init__(
        self,
        manifest: Manifest,
        ids: set[int],
        names: Mapping[int, str],
        made: Mapping[int, str],
        edits: Edits,
    ) -> None:
        self._manifest, self._ids, self._names, self._edits = manifest, ids, names, edits
        self._spelling = Spelling(ids, names, {**manifest.names, **made})

    def take(self, item: Annotation, place: int) -> int | None:
        """Notes an image's class. Returns it if it is one that was shared, and else None."""
        edits, before = self._edits, self._edits.entries[place].label
        titles = {self._without_name(item.title, item.proposal_name)}
        titles |= {self._without_name(tag, "") for tag in item.tags if self._is_title(tag)}
        changed = {title for title in titles if self._manifest.label_of(title) != before}
        labels = {*map(self._class, changed)} or {before}
        if len(labels) > 1:
            raise ValueError("its label and its tags give it several classes; keep one")
        (label,) = labels
        if place in edits.where and edits.labels.get(place, before) != label:
            raise ValueError(
                f"it is also at {edits.where[place]}, with another class; keep one of the two"
            )
        edits.where.setdefault(place, item.where)
        if label != before:
            edits.labels[place] = label
        return self._manifest.label_of(min(changed)) if changed else before

    def check_target(self, label: int, *, is_current: bool) -> None:
        """Refuses a class that is no longer the one that was shared."""
        if label < 0:
            return
        if label in self._manifest.proposed and not is_current:
            raise ValueError("its proposal is an earlier discovery's; give it the class's name")
        if label not in self._ids:
            raise ValueError("its class is not one of this learner's any more")
        name = self._manifest.names.get(label)
        if name in self._names.values() and self._names.get(label) != name:
            raise ValueError(f"another class is called {name!r} than when the images were shared")

    def _is_title(self, text: str) -> bool:
        is_stated = _PROPOSAL.fullmatch(text) or text.startswith("name:")
        return bool(is_stated) or self._manifest.label_of(text) is not None

    def _without_name(self, title: str, name: str) -> str:
        """Notes the name that an annotation gives to a proposal, and returns its title alone."""
        manifest = self._manifest
        if manifest.label_of(title) is None and (parts := _PROPOSAL.fullmatch(title.strip())):
            title, name = parts[1], parts[2] or name
        if not name:
            return title
        if (label := manifest.label_of(title)) is None or label not in manifest.proposed:
            raise ValueError(
                f"it names a proposal {name!r}, but {title!r} is none; choose the proposal, or "
                "give the name as the image's new class"
            )
        if (known := manifest.label_of(name)) in manifest.proposed:
            raise ValueError(f"{name!r} is no name; to join two proposals, give both one name")
        if known is not None:
            self.check_target(known, is_current=True)
        if self._edits.names.setdefault(label, named := self._class(name)) != named:
            raise ValueError(f"{title} is named {name!r} here, and otherwise elsewhere; choose one")
        return title

    def _class(self, text: str) -> Label:
        if (label := self._manifest.label_of(text)) is not None:
            return label
        # No spreadsheet has touched the text, so one such as 2024 is a name.
        meant = self._spelling.read_edit(text if text.startswith("name:") else f"name:{text}")
        is_blank = is_placeholder(text) and not self._manifest.has_folders
        if isinstance(meant, str) and (is_blank or _PROPOSAL.fullmatch(folded(text))):
            raise ValueError(
                f"{text!r} is no class or proposal that was shared; write name:{text} if it is a "
                "new class"
            )
        return meant
