"""Gathers the images and classes that `share` writes, and what a tool shows about each image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ucl_fast.data.base import Source
from ucl_fast.data.label_text import fold_text
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discovery import is_current
from ucl_fast.learner.novelty.scoring import Explained
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.workspace.discovery_files import DiscoveryFiles
from ucl_fast.workspace.entries import Entry, list_discovery_entries, list_prediction_entries
from ucl_fast.workspace.exchange.table_writer import CONFIDENCE


@dataclass(frozen=True, kw_only=True)
class Listing:
    """Holds the images to share, and the classes that a person can choose from."""

    entries: Sequence[Entry]
    known: Sequence[int]
    names: Mapping[int, str]
    proposed: Sequence[int] = ()
    token: str | None = None
    """This identifies the discovery. It is None for predictions."""

    def make_titles(self) -> dict[int, str]:
        """Returns what each class is called in another tool, where a bare id would say little."""
        unused = UniqueNames(*self.names.values())
        titles = {i: self.names.get(i) or unused.take(f"class {i}") for i in self.known}
        titles |= {i: unused.take(f"proposed {i}") for i in self.proposed if i not in titles}
        return titles | {-1: unused.take("novel"), JUNK: unused.take("junk")}


class UniqueNames:
    """Gives out names that differ on every file system, also on one that ignores case."""

    def __init__(self, *taken: str) -> None:
        self._counts = dict.fromkeys(map(fold_text, taken), 1)

    def take(self, wanted: str) -> str:
        """Reserves and returns `wanted`, with ~2, ~3 and so on appended if it is taken."""
        name, key = wanted, fold_text(wanted)
        while fold_text(name) in self._counts:
            self._counts[key] += 1
            name = f"{wanted}~{self._counts[key]}"
        self._counts[fold_text(name)] = 1
        return name


def list_last_discovery(files: DiscoveryFiles, learner: Learner) -> Listing:
    """Lists the last discovery's images, unless the learner has changed since it was made."""
    found = files.load()
    if not is_current(found, snapshot_of(learner).started_state):
        raise ValueError("the learner has changed since the last discovery; discover again")
    return Listing(
        entries=list_discovery_entries(found, files.folder),
        known=[*dict.fromkeys(learner.classes)],
        names=learner.names,
        proposed=found.new_classes,
        token=found.token,
    )


def list_predictions(learner: Learner, explained: Explained, source: Source) -> Listing:
    """Lists images with their predicted classes. A novel image is listed in no class."""
    entries = list_prediction_entries(explained, source)
    return Listing(
        entries=[entry._replace(label=-1) if entry.is_novel else entry for entry in entries],
        known=[*dict.fromkeys(learner.classes)],
        names=learner.names,
    )


def describe_entry(entry: Entry, titles: Mapping[int, str]) -> dict[str, Any]:
    """Returns the fields that a tool shows beside an image."""
    fields = {
        "file": entry.path,
        "decision": entry.decision or None,
        "novelty": entry.score,
        "p_value": entry.p_value,
        CONFIDENCE: entry.confidence,
        "runner_up": titles.get(entry.runner_up) if entry.runner_up >= 0 else None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def rate_label(entry: Entry) -> float | None:
    """Returns a score from 0 to 1, not a probability, that is lower for a more doubtful label.

    It is the proposal's confidence for a proposed class, the p-value for a known class, and one
    minus the p-value for an image in no class.
    """
    if entry.label >= 0 and entry.is_novel:
        return entry.confidence
    if entry.p_value is None:
        return None
    return entry.p_value if entry.label >= 0 else 1 - entry.p_value
