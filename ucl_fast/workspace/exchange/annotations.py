"""Resolves the classes that people gave to shared images, in folders or in a tool, into edits."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ucl_fast.data.label_text import fold_text, is_placeholder
from ucl_fast.learner.labels.spelling import Label, Spelling
from ucl_fast.workspace.exchange.edits import Edits
from ucl_fast.workspace.exchange.manifest import Manifest

_PROPOSAL = re.compile(r"(proposed \d+(?:~\d+)?)\s*(?:=\s*(\S.*))?", re.IGNORECASE | re.DOTALL)


class Annotation(NamedTuple):
    """Holds the class that one person gave to one image."""

    location: str
    """This tells a person where to find the annotation, such as in which file or task."""
    image: str
    """This is the image's file name, path or address."""
    title: str
    """This is a class as it was shared, a new name, or a named proposal: `proposed 3 = bed`."""
    proposal_name: str = ""
    """This names the proposal in `title`, where a tool has a separate field for that."""
    tags: Sequence[str] = ()
    """Among these words on the image, one that is a class's title replaces the shared class."""


@dataclass(frozen=True, kw_only=True)
class Annotations:
    """Holds the annotations that came back for one shared folder.

    Attributes:
        origin: The sorted folders, or a tool's export.
        find_index: Returns the index of an annotation's image in the manifest, or None.
        find_copy: Returns the shared copy of an image, given its index and its location.
    """

    origin: Path
    manifest: Manifest
    items: Sequence[Annotation]
    find_index: Callable[[str], int | None]
    find_copy: Callable[[int, str], Path]

    def resolve(
        self,
        ids: set[int],
        names: Mapping[int, str],
        created: Mapping[int, str],
        *,
        is_current: bool,
    ) -> Edits:
        """Turns the annotations into labels of a learner's classes.

        Args:
            ids: The classes that an image can go to.
            names: The learner's class names.
            created: The names by which these annotations made classes in an earlier `accept`.
            is_current: Whether the discovery is the last one. An older one's proposals are gone.

        Raises:
            ValueError: If an annotation cannot be honoured, or contradicts another.
        """
        remedy = "put them back" if self.manifest.has_folders else "annotate and export them too"
        edits = Edits(self.origin, self.manifest.entries, remedy=remedy)
        resolver = _Resolver(self.manifest, ids, names, created, edits)
        # These images have a class that was shared, which may have changed its meaning since.
        shared_labels: dict[int, int] = {}
        for item in self.items:
            with edits.collecting_problems(item.location):
                if (index := self.find_index(item.image)) is None:
                    raise ValueError("it is none of the images that were shared; add it with learn")
                if (label := resolver.add(item, index)) is not None:
                    shared_labels[index] = label
        for index, label in shared_labels.items():
            with edits.collecting_problems(edits.locations[index]):
                if label in edits.proposal_names and not is_current:
                    edits.labels[index] = edits.proposal_names[label]
                elif index in edits.labels:
                    resolver.check_target(label, is_current=is_current)
        edits.raise_problems()
        return edits


class _Resolver:
    """Turns the text of annotations into labels, and gathers those in `edits`."""

    def __init__(
        self,
        manifest: Manifest,
        ids: set[int],
        names: Mapping[int, str],
        created: Mapping[int, str],
        edits: Edits,
    ) -> None:
        self._manifest, self._ids, self._names, self._edits = manifest, ids, names, edits
        self._spelling = Spelling(ids, names, {**manifest.names, **created})

    def add(self, item: Annotation, index: int) -> int | None:
        """Records an image's class. Returns it if it is a class that was shared, and else None."""
        edits, before = self._edits, self._edits.entries[index].label
        titles = {self._strip_proposal_name(item.title, item.proposal_name)}
        titles |= {self._strip_proposal_name(tag, "") for tag in item.tags if self._is_title(tag)}
        changed = {title for title in titles if self._manifest.find_label(title) != before}
        labels = {*map(self._parse_class, changed)} or {before}
        if len(labels) > 1:
            raise ValueError("its label and its tags give it several classes; keep one")
        (label,) = labels
        if index in edits.locations and edits.labels.get(index, before) != label:
            raise ValueError(
                f"it is also at {edits.locations[index]}, with another class; keep one of the two"
            )
        edits.locations.setdefault(index, item.location)
        if label != before:
            edits.labels[index] = label
        return self._manifest.find_label(min(changed)) if changed else before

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
        """Returns whether a tag stands for a class. Other tags are the user's own."""
        is_explicit = _PROPOSAL.fullmatch(text) or text.startswith("name:")
        return bool(is_explicit) or self._manifest.find_label(text) is not None

    def _strip_proposal_name(self, title: str, name: str) -> str:
        """Records any name that an annotation gives to a proposal, and returns the bare title."""
        manifest = self._manifest
        if manifest.find_label(title) is None and (parts := _PROPOSAL.fullmatch(title.strip())):
            title, name = parts[1], parts[2] or name
        if not name:
            return title
        if (label := manifest.find_label(title)) is None or label not in manifest.proposed:
            raise ValueError(
                f"it names a proposal {name!r}, but {title!r} is none; choose the proposal, or "
                "give the name as the image's new class"
            )
        if (known := manifest.find_label(name)) in manifest.proposed:
            raise ValueError(f"{name!r} is no name; to join two proposals, give both one name")
        if known is not None:
            self.check_target(known, is_current=True)
        if self._edits.proposal_names.setdefault(label, named := self._parse_class(name)) != named:
            raise ValueError(f"{title} is named {name!r} here, and otherwise elsewhere; choose one")
        return title

    def _parse_class(self, text: str) -> Label:
        """Returns the label of a title that was shared, or else the class that the text names."""
        if (label := self._manifest.find_label(text)) is not None:
            return label
        # No spreadsheet has touched the text, so one such as 2024 is a name.
        parsed = self._spelling.read_edit(text if text.startswith("name:") else f"name:{text}")
        is_blank = is_placeholder(text) and not self._manifest.has_folders
        if isinstance(parsed, str) and (is_blank or _PROPOSAL.fullmatch(fold_text(text))):
            raise ValueError(
                f"{text!r} is no class or proposal that was shared; write name:{text} if it is a "
                "new class"
            )
        return parsed
