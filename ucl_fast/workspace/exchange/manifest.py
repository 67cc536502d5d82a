"""Writes and reads the file in a shared folder that maps its images and titles to ids."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ucl_fast.data.label_text import fold_text
from ucl_fast.data.shared_folders import MANIFEST
from ucl_fast.store.checksums import hash_bytes
from ucl_fast.store.documents import FORMATS, read_json, report_as_damaged
from ucl_fast.workspace.entries import Entry
from ucl_fast.workspace.exchange.listing import Listing
from ucl_fast.workspace.migrations import upgrade_manifest


def write_manifest(
    out: Path,
    listing: Listing,
    *,
    files: Sequence[str],
    checksums: Sequence[str],
    titles: Mapping[str, int],
    tag: str | None,
) -> None:
    """Writes the manifest of class folders, or of a tool's folder if there is a `tag`.

    Args:
        files: The names that the images are shared under.
        checksums: The SHA-256 checksums of their original files.
        titles: The label that each title or folder's name stands for.
    """
    tool_header = {"format": FORMATS["manifest"], "tag": tag, "titles": titles}
    values = (tool_header if tag else {"format": 1, "folders": titles}) | {
        "discovery": listing.token,
        "proposed": list(listing.proposed),
        "names": list(listing.names.items()),
        "images": [
            [file, checksum, entry.file, entry.path, entry.row, entry.label]
            for file, checksum, entry in zip(files, checksums, listing.entries, strict=True)
        ],
    }
    (out / MANIFEST).write_text(json.dumps(values) + "\n", encoding="ascii")


class Manifest:
    """Describes what `share` wrote into the folder `root`.

    Attributes:
        entries: The shared images. Elsewhere, an image is given by its index in this list.
        files: The names that the images were shared under.
        has_folders: Whether the images are in folders by class, and not laid out for a tool.
        tag: The id of this shared folder. For a tool, each image's name ends with it.
        token: The id of the discovery, or None for predictions.
        proposed: The ids of the discovery's proposals.
        names: The names that the classes had when they were shared.
    """

    def __init__(self, root: Path) -> None:
        values = read_json(root / MANIFEST, FORMATS["manifest"])
        self.root = root
        self.entries: list[Entry] = []
        self.files: list[str] = []
        self._by_content: dict[str, list[int]] = defaultdict(list)
        with report_as_damaged(root / MANIFEST):
            values = upgrade_manifest(values)
            self.has_folders: bool = values["has_folders"]
            self.tag: str = values["tag"]
            self.token: str | None = values["discovery"]
            self.proposed: set[int] = {*values["proposed"]}
            self.names: dict[int, str] = dict(values["names"])
            self._titles: dict[str, int] = values["titles"]
            self._by_folded_title: dict[str, set[int]] = defaultdict(set)
            for title, label in self._titles.items():
                self._by_folded_title[fold_text(title)].add(label)
            for index, (name, checksum, file, path, row, label) in enumerate(values["images"]):
                self.entries.append(
                    Entry(file=file, path=path, row=row, label=label, is_novel=None)
                )
                self.files.append(name)
                self._by_content[checksum].append(index)

    def find_label(self, title: str) -> int | None:
        """Returns the label that was shared under this title. Case counts only to break a tie."""
        alike = self._by_folded_title.get(fold_text(title), set())
        return min(alike) if len(alike) == 1 else self._titles.get(title)

    def match_content(self, file: Path) -> list[int]:
        """Returns the indices of the images whose originals had this file's content."""
        return self._by_content.get(hash_bytes(file.read_bytes()), [])

    def find_original(self, index: int) -> Path | None:
        """Returns the file that was shared, if it is still there and the same."""
        path = Path(self.entries[index].path or "")
        return path if path.is_file() and index in self.match_content(path) else None
