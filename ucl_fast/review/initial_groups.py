"""Sorts the rows of a discovery and of its learner into the buckets that a review starts from."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.edits.accept import mark_removed_rows
from ucl_fast.learner.labels.spelling import class_name
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discovery import Discovery, find_erased_rows
from ucl_fast.workspace.buckets import JUNKED, OUTLIERS, REMOVED, Bucket, BucketsWithRows
from ucl_fast.workspace.entries import round_confidences

if TYPE_CHECKING:
    import pandas

# A known class lists its rows in the order of these statuses.
_STATUSES_IN_A_CLASS = ("exemplar", "learned", "held out", "copy")


class InitialGroups:
    """Holds the bucket that each row is in before any step of the draft.

    Args:
        drift: The reason for each proposal that may be drift.
        kept: What the last Apply left for later or removed. It replaces the discovery's groups.

    Attributes:
        buckets: Each bucket, by its key.
        rows: Each bucket's row ids, by its key.
        key_of: The key of each row's bucket.
        names: The learner's class names.
        files: The file of each row that has one.
        row_ids: All rows that the learner or the discovery knows. Only their images are served.
    """

    def __init__(
        self,
        learner: Learner,
        found: Discovery,
        drift: Mapping[int, str],
        kept: BucketsWithRows | None = None,
    ) -> None:
        self.buckets: dict[str, Bucket] = {}
        self.rows: dict[str, list[int]] = {}
        self.key_of: dict[int, str] = {}
        self.names = learner.names
        snapshot, records = snapshot_of(learner), learner.records()
        with_file = records[records["file"].notna()]
        learned_files = zip(with_file["row"].tolist(), with_file["file"].tolist(), strict=True)
        self.files: dict[int, str] = dict(learned_files) | dict(found.paths)
        grouped = (row for group in [*found.groups.values(), *found.watch] for row in group.rows)
        discovered = [*dict.fromkeys([*np.asarray(found.rows).tolist(), *grouped])]
        self.row_ids = {*discovered, *records["row"].tolist()}
        self._erased = {
            *find_erased_rows(mark_removed_rows(snapshot, found), snapshot.started_state).tolist()
        }
        # This maps each id that was ever learned to its class, which differs after a merge.
        catalogue = snapshot.started_state.catalogue
        self._class_of = dict(zip(catalogue.learned, catalogue.answers, strict=True))
        classes = sorted(
            {*self._class_of.values()}, key=lambda label: class_name(self.names, label).casefold()
        )

        # A row stays in the first bucket that claims it, so the order of these calls matters.
        self._add_known_classes(classes, records)
        self._add_bins(records, discovered)
        self._add_groups(found, drift, kept)
        self._add_rest_of_batch(classes, found, discovered)

    def _add_known_classes(self, classes: list[int], records: "pandas.DataFrame") -> None:
        for label in classes:
            title = self.names.get(label) or f"Class {label}"
            self._add(f"known-{label}", Bucket("known", title, label), ())
        for status in _STATUSES_IN_A_CLASS:
            for label, rows in records[records["status"] == status].groupby("label")["row"]:
                if label in self._class_of:
                    self._claim(f"known-{self._class_of[label]}", rows.tolist())

    def _add_bins(self, records: "pandas.DataFrame", discovered: list[int]) -> None:
        """Adds the discovery's rows that the learner holds as rejected or as junk."""
        is_discovered = records["row"].isin(discovered)
        for key, title, status in (REMOVED, "Removed", "rejected"), (JUNKED, "Junk", "junk"):
            rows = records["row"][(records["status"] == status) & is_discovered]
            self._add(key, Bucket(key, title), rows.tolist())

    def _add_groups(
        self, found: Discovery, drift: Mapping[int, str], kept: BucketsWithRows | None
    ) -> None:
        """Adds the discovery's groups. After an Apply, only `kept` says which rows they have."""
        for key, (bucket, rows) in _list_groups(found, drift, self._class_of).items():
            self._add(key, bucket, rows if kept is None else ())
        for key, (bucket, rows) in (kept or {}).items():
            if bucket.label not in self._class_of:
                self._add(key, bucket, (row for row in rows if row in self.row_ids))

    def _add_rest_of_batch(
        self, classes: list[int], found: Discovery, discovered: list[int]
    ) -> None:
        """Adds the rows that were classified as known, then the outliers, the most novel first."""
        order = np.argsort(-np.asarray(found.scores), kind="stable")
        batch, labels = np.asarray(found.rows)[order], np.asarray(found.labels)[order]
        for label in classes:
            bucket = Bucket("seen", self.buckets[f"known-{label}"].title, label, near=label)
            ids = [i for i, to in self._class_of.items() if to == label and i not in found.groups]
            self._add(f"seen-{label}", bucket, batch[np.isin(labels, ids)].tolist())
        self._add(OUTLIERS, Bucket(OUTLIERS, "Outliers"), [*batch.tolist(), *discovered])

    def _add(self, key: str, bucket: Bucket, rows: Iterable[int]) -> None:
        """Sets the bucket of this key, and adds `rows` to any that the key has."""
        self.buckets[key] = bucket
        self.rows.setdefault(key, [])
        self._claim(key, rows)

    def _claim(self, key: str, rows: Iterable[int]) -> None:
        """Puts rows in a bucket, unless they are in one already or were erased."""
        for row in rows:
            if row not in self.key_of and row not in self._erased:
                self.key_of[row] = key
                self.rows[key].append(row)


def _list_groups(
    found: Discovery, drift: Mapping[int, str], class_of: Mapping[int, int]
) -> BucketsWithRows:
    """Returns the proposals that are not learned yet and the watched groups, as they were found."""
    groups, confidences = {}, round_confidences(found)
    for label in found.new_classes:
        if label not in class_of:
            bucket = Bucket(
                kind="proposal",
                title=f"Proposal {label}",
                label=label,
                verdict="learn",
                near=class_of.get(found.groups[label].nearest_known),
                drift=drift.get(label, ""),
                confidence=confidences.get(label),
            )
            groups[f"proposal-{label}"] = bucket, found.groups[label].rows
    for number, group in enumerate(found.watch, 1):
        bucket = Bucket(
            kind="watch",
            title=f"Watched {number}",
            verdict="later",
            near=class_of.get(group.nearest_known),
            reason=group.reason,
        )
        groups[f"watch-{number}"] = bucket, group.rows
    return groups
