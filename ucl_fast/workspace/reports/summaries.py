"""Summarises a learner's classes and a discovery, as text for the terminal and for a page."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.labels.spelling import class_name
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discovery import Discovery, Group
from ucl_fast.workspace.entries import round_confidences

NEAREST = "Nearest known class"


def tabulate_classes(learner: Learner) -> list[list[str]]:
    """Returns a header, and a row for each of the learner's classes."""
    catalogue = snapshot_of(learner).started_state.catalogue
    n_exemplars = Counter(learner.memory.labels.tolist())
    merged_into = [*zip(catalogue.learned, catalogue.answers, strict=True)]
    rows = [["Name", "Id", "Origin", "Exemplars"]]
    for label in dict.fromkeys(catalogue.answers):
        parts = [part for part, target in merged_into if target == label]
        origins = dict.fromkeys(
            "discovered" if part in catalogue.discovered else "labelled" for part in parts
        )
        count = sum(n_exemplars[part] for part in parts)
        rows.append([learner.names.get(label, ""), str(label), ", ".join(origins), str(count)])
    return rows


def tabulate_proposals(found: Discovery, names: Mapping[int, str]) -> list[list[str]]:
    """Returns a header, and a row for each proposed class."""
    return _to_table(describe_proposals(found, names))


def tabulate_watch_list(found: Discovery, names: Mapping[int, str]) -> list[list[str]]:
    """Returns a header, and a row for each group on the watch list."""
    return _to_table(describe_watch_list(found, names))


def describe_proposals(found: Discovery, names: Mapping[int, str]) -> list[dict[str, str]]:
    """Returns each proposal's cells, by column."""
    confidences = {label: f"{value:.2f}" for label, value in round_confidences(found).items()}
    described = _describe_groups(found, [found.groups[label] for label in found.new_classes], names)
    return [
        {"Proposed class": str(label), "Confidence": confidences.get(label, ""), **cells}
        for label, cells in zip(found.new_classes, described, strict=True)
    ]


def describe_watch_list(found: Discovery, names: Mapping[int, str]) -> list[dict[str, str]]:
    """Returns each watched group's cells, by column."""
    described = zip(_describe_groups(found, found.watch, names), found.watch, strict=True)
    return [cells | {"Why it waits": group.reason} for cells, group in described]


def summarise_discovery(found: Discovery) -> str:
    """Returns a sentence that counts the batch's known, proposed and ungrouped images."""
    n, novel, outliers = len(found.labels), found.is_novel.sum(), (found.labels < 0).sum()
    if is_unscored(found):
        counts = f"{n - outliers} in proposed classes, and {outliers} in none. No class was known."
    else:
        counts = (
            f"{n - novel} known, {novel - outliers} in proposed classes, and {outliers} novel but "
            "in no proposed class."
        )
    fineness = f" Fineness: {found.fineness:g}." if found.fineness else ""
    return f"Of {n}: {counts}{fineness}"


def is_unscored(found: Discovery) -> bool:
    """Returns whether the batch has no novelty scores, because no class was known."""
    return bool(np.isnan(found.scores).any())


def _describe_groups(
    found: Discovery, groups: Sequence[Group], names: Mapping[int, str]
) -> list[dict[str, str]]:
    """Returns the cells that proposals and watched groups have in common."""
    batch = {*found.rows.tolist()}
    return [
        {
            "Size": str(len(group.rows)),
            "From the pool": str(sum(row not in batch for row in group.rows)),
            NEAREST: class_name(names, group.nearest_known) if group.nearest_known >= 0 else "",
            "Would take": _describe_cost(group, names),
        }
        for group in groups
    ]


def _describe_cost(group: Group, names: Mapping[int, str]) -> str:
    """Returns the largest share that a group would take of a known class, if it takes any."""
    if group.takes_from < 0:
        return ""
    return f"{max(group.cost, 0.01):.0%} of {class_name(names, group.takes_from)}"


def _to_table(rows: Sequence[Mapping[str, str]]) -> list[list[str]]:
    """Returns a header and the rows, without the columns that are empty throughout."""
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return [columns, *([row[name] for name in columns] for row in rows)]
