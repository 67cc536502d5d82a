"""A review sorts rows into buckets: groups that may become classes, known classes, and bins."""

from dataclasses import dataclass
from typing import TypeAlias

# There is one bin of each of these kinds, and its key is its kind.
OUTLIERS, REMOVED, JUNKED = "outliers", "removed", "junk"
GROUP_KINDS = ("proposal", "made", "watch")


@dataclass(frozen=True)
class Bucket:
    """Describes one list of rows on the review page. The fields' names are stored in review.json.

    A bucket's key is its kind, followed for all but the bins by "-" and an id. The kinds are:

    - "proposal", "watch" and "made": a group that was proposed, is on the watch list, or was made
      by the reviewer;
    - "known": the rows that a known class has learned;
    - "seen": the batch's rows that were classified as that known class;
    - "outliers", "removed" and "junk": the bins.
    """

    kind: str
    title: str
    """This is what the bucket is called until a person names it."""
    label: int | None = None
    """This is the id of the proposal or the known class."""
    name: str = ""
    """This is the name that a person gave to a group."""
    verdict: str = ""
    """This says what Apply does with a group: "learn", "later", "reject" or "junk"."""
    near: int | None = None
    """This is the id of the nearest known class."""
    reason: str = ""
    """This says why a group on the watch list was not proposed."""
    drift: str = ""
    """This says why a proposal may be known classes under new conditions."""
    confidence: float | None = None
    """This is a proposal's confidence when it was proposed. Moving rows does not change it."""

    @property
    def display_name(self) -> str:
        return self.name or self.title

    @property
    def is_group(self) -> bool:
        """Returns whether the bucket can be named, and learned as a new class."""
        return self.kind in GROUP_KINDS


BucketsWithRows: TypeAlias = dict[str, tuple[Bucket, list[int]]]
"""This maps a bucket's key to the bucket and its row ids."""
