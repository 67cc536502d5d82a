"""Decides which groups are proposed as classes, which are watched, and which rows are known."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.progress import Progress
from ucl_fast.discovery.evidence import Evidence, NoveltyTests, shares_taken
from ucl_fast.discovery.graph import CLOSE_NEIGHBOURS, LARGE_BATCH, WIDE_NEIGHBOURS
from ucl_fast.discovery.merge import Grouping
from ucl_fast.discovery.search import MIN_GROUP_SIZE, SearchResult, count_close_neighbours
from ucl_fast.discovery.watch import CandidateGroup, find_needles, find_small_groups

# Every row gets a group, even an outlier that only lies nearest to it. A row is left out if its
# distance to the mean exceeds the median by this many robust standard deviations.
_OUTLIER_DEVIATIONS = 3.5
# That deviation is at least this share of the median distance.
_MIN_DEVIATION = 0.1


class Proposals(NamedTuple):
    """The outcome of a discovery. Rows are indices into the searched batch, copies included."""

    classes: list[CandidateGroup]
    """The proposed classes, the most confident first, and of equal ones the largest."""
    watch: list[CandidateGroup]
    """The groups that are too small or too weak to propose, the largest first."""
    is_known: Tensor
    """Whether each row counts as its nearest known class, unless it is in a proposal."""


def propose(
    search: SearchResult,
    evidence: Evidence,
    is_thinned: bool,
    min_size: int,
    fineness: float,
    progress: Progress,
) -> Proposals:
    """Merges a search's pieces into groups, and sorts those into proposals and a watch list.

    A row is known if it is under the threshold. But the threshold flags a fixed share of known
    rows, which in a large batch is thousands. There, a row that lies well within a known class's
    group counts as known whatever its score.

    Args:
        search: The batch's graph and pieces.
        evidence: What the learner knows about each row.
        is_thinned: Whether most rows come from a full pool, which has lost its ordinary ones.
        min_size: The fewest distinct rows that a class may have.
        fineness: From -2 to 2. Higher values give more and tighter groups.
        progress: Called with the work done and the work in all.
    """
    if not len(search.pieces):
        return Proposals([], [], ~evidence.is_novel)
    units = search.units
    distinct, place = search.original.unique(return_inverse=True)
    is_refused = torch.zeros(len(distinct), dtype=torch.bool)
    is_refused[place[evidence.is_refused]] = True
    distinct_evidence = Evidence(
        predicted=evidence.predicted[distinct],
        is_novel=evidence.is_novel[distinct],
        p_value=evidence.p_value[distinct],
        is_refused=is_refused,
    )
    grouping = Grouping(
        units=units,
        graph=search.graph.numpy(),
        n_close=count_close_neighbours(min_size),
        pieces=search.pieces.numpy(),
        classes=search.classes.numpy(),
    )
    grouping.fit(fineness, progress)
    classes, watch = _judge_groups(search, grouping, distinct_evidence, min_size, is_thinned)
    is_familiar = torch.zeros(len(units), dtype=torch.bool)
    if len(distinct) > LARGE_BATCH:
        for group in grouping.groups()[: grouping.n_known]:
            is_familiar[_trim_outliers(units, group, is_reduced=False)] = True
    if len(distinct) < len(place):
        copies = place.argsort(stable=True).split(place.bincount().tolist())

        def with_copies(found: CandidateGroup) -> CandidateGroup:
            return found._replace(rows=torch.cat([copies[row] for row in found.rows.tolist()]))

        classes, watch = [*map(with_copies, classes)], [*map(with_copies, watch)]
    return Proposals(
        sorted(classes, key=lambda found: (-found.confidence, -len(found.rows))),
        sorted(watch, key=lambda found: -len(found.rows)),
        is_familiar[place] | ~evidence.is_novel,
    )


def _judge_groups(
    search: SearchResult, grouping: Grouping, evidence: Evidence, min_size: int, is_thinned: bool
) -> tuple[list[CandidateGroup], list[CandidateGroup]]:
    """Returns the groups to propose and the groups to watch, in terms of distinct rows."""
    units, n_rows = search.units, len(search.pieces)
    groups = [group for group in grouping.groups()[grouping.n_known :] if len(group) >= min_size]
    cores = [_trim_outliers(units, group, is_reduced=n_rows > LARGE_BATCH) for group in groups]
    tests = NoveltyTests(evidence, cores, is_thinned)
    proposed, watch, is_free, seeds = [], [], ~evidence.is_refused, search.pieces.clone()
    for group, core, taken in zip(groups, cores, shares_taken(search, groups), strict=True):
        n_refused, is_new = int(evidence.is_refused[group].sum()), tests.is_new(core, taken)
        core = core[~evidence.is_refused[core]]
        if 2 * n_refused >= min_size:  # What a person rejected must not come back.
            is_free[core] = False
            if is_new and len(core) >= MIN_GROUP_SIZE:
                reason = f"It lies among {n_refused} rows that were rejected or marked as junk."
                watch.append(CandidateGroup(core, reason))
        elif len(core) < min_size or grouping.containment(core, CLOSE_NEIGHBOURS) < 0.5:
            continue  # A class holds most of its own neighbours.
        elif is_new:
            is_free[core] = False
            proposed.append(CandidateGroup(core, "", _measure_confidence(grouping, group, core)))
        else:
            seeds[core] = n_rows + int(core[0])  # As a whole it may be a needle.

    if not grouping.n_known:  # Nothing then tells a large group's odd rows from a small class.
        for group in groups:
            is_free[group] = False

    def add_to_watch(group: Tensor, reason: str) -> None:
        if len(rows := _trim_outliers(units, group, is_reduced=False)) < MIN_GROUP_SIZE:
            return
        if len(rows) < min_size:
            reason = f"It has {len(rows)} distinct rows, and a class needs {min_size}."
        is_free[rows] = False
        watch.append(CandidateGroup(rows, reason))

    # In a large batch the exemplars are too few for their shortage to show.
    for rows in find_needles(search, seeds, is_free) if n_rows <= LARGE_BATCH else ():
        add_to_watch(rows, "It may be an unusual part of a known class.")
    for rows in find_small_groups(search.graph, is_free & evidence.is_novel, tests):
        add_to_watch(rows, "Its rows have too many of their neighbours outside it.")
    return proposed, watch


def _measure_confidence(grouping: Grouping, group: Tensor, core: Tensor) -> float:
    """Returns the share of a group's neighbours that are its own rows, beyond chance."""
    if len(group) == len(grouping.labels):
        return 0.0
    by_chance = len(group) / (len(grouping.labels) + 1)
    beyond_chance = (grouping.containment(core, WIDE_NEIGHBOURS) - by_chance) / (1 - by_chance)
    return round(max(0.0, beyond_chance), 2)


def _distances_to_mean(units: Tensor, group: Tensor) -> np.ndarray:
    rows = units.numpy()[group.numpy()]  # NumPy has less overhead on thousands of small groups.
    total = rows.sum(0)
    cosines = np.einsum("nd,d->n", rows, total) / max(1e-12, np.sqrt(np.square(total).sum()))
    distances: np.ndarray = np.sqrt(np.maximum(0, 2 - 2 * cosines))
    return distances


def _trim_outliers(units: Tensor, group: Tensor, *, is_reduced: bool) -> Tensor:
    """Returns a group's rows from its mean outwards, without those that are far from the mean.

    Args:
        is_reduced: Whether to allow for the few components that a large batch is searched in.
    """
    distances, half = _distances_to_mean(units, group), (len(group) - 1) // 2
    order = distances.argsort(kind="stable")
    middle = distances[order[half]]
    # For normal data, 1.4826 times the median absolute deviation is the standard deviation.
    spread = 1.4826 * np.partition(abs(distances - middle), half)[half]
    spread = max(spread, _MIN_DEVIATION * middle + 1e-3)
    # In few components a class is tight with a long tail. Unrelated rows are sqrt(2) away, so rows
    # up to halfway there are kept.
    reach = max(_OUTLIER_DEVIATIONS * spread, is_reduced * (2**0.5 - middle) / 2)
    return torch.from_numpy(group.numpy()[order[distances[order] <= middle + reach]])
