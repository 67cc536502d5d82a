"""The file in a shared folder that says which row each image is, and which class each title."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ucl_fast.data.label_text import folded
from ucl_fast.data.shared_folders import MANIFEST
from ucl_fast.learner.persistence.storage import trusting
from ucl_fast.store.files import digest, read_json
from ucl_fast.workspace.listings import Entry, Listing

_FORMAT = 2


def write_manifest(
    out: Path,
    listing: Listing,
    files: Sequence[str],
    contents: Sequence[str],
    titles: Mapping[str, int],
    tag: str | None,
) -> None:
    """Writes the manifest of class folders, or of a tool's folder if there is a `tag`.

    Args:
        files: The names that the images are shared under.
        contents: The digests of their original files.
        titles: The label that each title or folder's name stands for.
    """
    own = {"format": _FORMAT, "tag": tag, "titles": titles}
    values = (own if tag else {"format": 1, "folders": titles}) | {
        "discovery": listing.token,
        "proposed": list(listing.proposed),
        "names": list(listing.names.items()),
        "images": [
            [file, content, entry.file, entry.path, entry.row, entry.label]
            for file, content, entry in zip(files, contents, listing.entries, strict=True)
        ],
    }
    (out / MANIFEST).write_text(json.dumps(values) + "\n", encoding="ascii")


class Manifest:
    """What `share` wrote into the folder `root`. Images are given by their place in `entries`.

    Attributes:
        tag: Tells this folder from others that were shared. For a tool, each image's name has it.
        token: That of the discovery, or None for predictions.
        names: Those that the classes had then.
    """

    def __init__(self, root: Path) -> None:
        values = read_json(root / MANIFEST, _FORMAT)
        self.root, self.has_folders = root, "titles" not in values
        self.entries: list[Entry] = []
        self.files: list[str] = []
        self._by_content: dict[str, list[int]] = defaultdict(list)
        with trusting(root / MANIFEST):
            self.tag: str = values.get("tag") or digest(json.dumps(values).encode())
            self.token: str | None = values["discovery"]
            self.proposed: set[int] = {*values["proposed"]}
            self.names: dict[int, str] = dict(values["names"])
            self._titles: dict[str, int] = values["folders" if self.has_folders else "titles"]
            self._alike: dict[str, set[int]] = defaultdict(set)
            for title, label in self._titles.items():
                self._alike[folded(title)].add(label)
            for place, (name, content, file, path, row, label) in enumerate(values["images"]):
                self.entries.append(Entry(file, path, row, label, None))
                self.files.append(name)
                self._by_content[content].append(place)

    def label_of(self, title: str) -> int | None:
        """Returns the label that was shared under this title, in any case if that is clear."""
        alike = self._alike.get(folded(title), set())
        return min(alike) if len(alike) == 1 else self._titles.get(title)

    def places_like(self, file: Path) -> list[int]:
        """Returns the images whose originals had this file's content."""
        return self._by_content.get(digest(file.read_bytes()), [])

    def original(self, place: int) -> Path | None:
        """Returns the file that was shared, if it is still there and the same."""
        path = Path(self.entries[place].path or "")
        return path if path.is_file() and place in self.places_like(path) else None
