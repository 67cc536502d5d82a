"""Decides which groups are proposed as classes, which are watched, and which rows are known."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import class_means
from ucl_fast.data.progress import Progress
from ucl_fast.discovery.graph import CLOSE_NEIGHBOURS, LARGE_BATCH, WIDE_NEIGHBOURS
from ucl_fast.discovery.merge import Grouping
from ucl_fast.discovery.search import SearchResult, count_close_neighbours
from ucl_fast.discovery.watch import MIN_GROUP_SIZE, CandidateGroup, mutual_neighbour_groups
from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import row_blocks

# A class holds its own neighbours: this share of a large one's close neighbours must be its rows.
_MIN_CONTAINMENT = 0.6
# A class of n rows needs only n / (n + this) of that share: about half of its neighbours at 15
# rows.
_SMALL_CLASS_ALLOWANCE = 5
# A new class may take at most this share of any known class's exemplars.
_MAX_TAKEN = 1 / 3

# The next limits tell a new class from an unusual part of a known one; `_are_new` gives the
# argument. They are strict, because we would rather miss a small new class than propose such a
# part. All but the size are multiples of the share s that the group has of its nearest classes.
# A part would have a median p-value of s / 2 or more, so a new class must be well below that.
_P_LIMIT = 0.25
# A part would take about s of the exemplars. A group that takes far less gets a looser limit.
_TAKES_FAR_LESS, _P_LIMIT_IF_FAR_LESS = 0.45, 0.5
# A few odd known rows lie together by chance, so the limit is halved for a group of this size.
_SMALL_GROUP_SIZE = 25
# That is waived for a group that takes next to no exemplars: it gets at least this limit.
_TAKES_NEXT_TO_NONE, _P_LIMIT_AT_ANY_SIZE = 0.15, 0.35

# A group with a higher median p-value looks too ordinary even for the watch list.
_MAX_WATCHED_P_VALUE = 1 / 3
# Every row gets a group, even an outlier that only lies nearest to it. A row is left out if its
# distance to the mean exceeds the median by this many robust standard deviations.
_OUTLIER_DEVIATIONS = 3.5
# That deviation is at least this share of the median distance.
_MIN_DEVIATION = 0.1
# What a person rejected must not come back. A group is not proposed if its refused rows are this
# share of `min_size`, or half of the group.
_REFUSED_SHARE = 2 / 3


class Evidence(NamedTuple):
    """What the learner knows about each row of a batch, as vectors on the CPU."""

    predicted: Tensor
    """The row's nearest known class."""
    is_novel: Tensor
    """Whether the row's score is over the threshold."""
    p_value: Tensor
    """The share of held-out known rows that look at least as novel."""
    is_refused: Tensor
    """Whether a person rejected the row, or marked it as junk."""


class Biases(NamedTuple):
    """The conditions that distort how the known classes look, and that the limits allow for."""

    is_trained: bool
    """Whether the features were trained on the known classes, which makes those tighter."""
    is_thinned: bool
    """Whether most rows come from a full pool, which has lost its most ordinary ones."""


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
    biases: Biases,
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
        biases: The conditions to allow for.
        min_size: The fewest distinct rows that a class may have.
        fineness: From -2 to 2. At 0, new classes are about as wide as the known ones.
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
    grouping.fit(fineness, biases.is_trained, progress)
    classes, watch = _judge_groups(search, grouping, distinct_evidence, min_size, biases.is_thinned)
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
    taken = _shares_taken(search, groups)
    proposed, watch, is_free = [], [], ~evidence.is_refused
    verdicts = zip(groups, cores, taken, _are_new(cores, taken, evidence, is_thinned), strict=True)
    for group, core, takes, is_new in verdicts:
        n_refused = int(evidence.is_refused[group].sum())
        core = core[~evidence.is_refused[core]]
        least_containment = _MIN_CONTAINMENT * len(core) / (len(core) + _SMALL_CLASS_ALLOWANCE)
        if n_refused >= min(_REFUSED_SHARE * min_size, len(group) / 2):
            reason = f"It lies among {n_refused} rows that were rejected or marked as junk."
        elif len(core) < min_size:
            continue
        elif grouping.containment(core, CLOSE_NEIGHBOURS) < least_containment:
            continue  # Its rows stay free, and may still be watched as mutual neighbours.
        elif takes > _MAX_TAKEN:
            reason = "It would take over a third of a known class's exemplars."
        else:
            reason = "" if is_new else "It may be an unusual part of a known class."
        is_free[core] = False
        if not reason:
            by_chance = len(group) / (len(units) + 1)
            confidence = (grouping.containment(core, WIDE_NEIGHBOURS) - by_chance) / (1 - by_chance)
            is_alone = len(group) == len(units)
            proposed.append(
                CandidateGroup(core, "", 0.0 if is_alone else round(max(0.0, confidence), 2))
            )
        elif (
            len(core) >= MIN_GROUP_SIZE and evidence.p_value[core].median() <= _MAX_WATCHED_P_VALUE
        ):
            watch.append(CandidateGroup(core, reason))
    for found in mutual_neighbour_groups(
        search.graph, evidence.p_value, evidence.is_novel, is_free, min_size
    ):
        typical_first = _distances_to_mean(units, found.rows).argsort(kind="stable")
        watch.append(found._replace(rows=found.rows[typical_first]))
    return proposed, watch


def _shares_taken(search: SearchResult, groups: list[Tensor]) -> list[float]:
    """Returns, for each group, the largest share of one class's exemplars that it would take.

    An exemplar is taken if it is nearer to the group's mean than to every known class's mean.
    """
    units, classes = search.units, search.classes
    if not groups or not len(classes):
        return [0.0] * len(groups)
    exemplars, sizes = units[len(search.pieces) :], classes.bincount()
    means = F.normalize(class_means(exemplars, classes)[0].float())
    # Between unit rows, the cosine is 1 minus half the squared distance.
    best_cosine = 1 - assign(exemplars, means, backend="auto")[1] / 2
    centres, shares = F.normalize(torch.stack([units[group].mean(0) for group in groups])), []
    for block in row_blocks(len(centres), len(exemplars) // 8):
        exemplar, group = (exemplars @ centres[block].T > best_cosine[:, None]).nonzero().T
        taken = torch.zeros(len(sizes), len(centres[block]))
        taken.index_put_((classes[exemplar], group), torch.ones(()), accumulate=True)
        shares += (taken / sizes[:, None]).amax(0).tolist()
    return shares


def _are_new(
    groups: list[Tensor], taken: list[float], evidence: Evidence, is_thinned: bool
) -> list[bool]:
    """Returns False for each group that may be an unusual part of a known class.

    Say that a group is a share s of all the rows that its nearest classes would have. As a part of
    those classes it would take about s of their exemplars, and have a median p-value of s / 2 or
    more. So it is new if it is mostly over the threshold, or far below that p-value, or just below
    it while it takes far fewer exemplars.

    A full pool has lost its ordinary rows. That lowers the p-values that are left, and gathers each
    class's odd rows. With `is_thinned`, a group's p-value is therefore replaced by its rank among
    the other rows', and only the strict limit applies.
    """
    classes = evidence.predicted.unique(return_inverse=True)[1]
    outside = torch.ones(len(classes))
    for group in groups:
        outside[group] = 0
    n_outside = classes.bincount(outside)
    other_p_values = evidence.p_value[outside > 0]

    def is_new(group: Tensor, takes: float) -> bool:
        share = len(group) / (len(group) + float(n_outside[classes[group]].mean()))
        p_value = evidence.p_value[group].median()
        multiple = _P_LIMIT_IF_FAR_LESS if takes <= _TAKES_FAR_LESS * share else _P_LIMIT
        limit = share * multiple / (1 + (_SMALL_GROUP_SIZE / len(group)) ** 2)
        if is_thinned:
            p_value = (other_p_values <= p_value).sum() / max(1, len(other_p_values))
            limit = min(limit, share * _P_LIMIT)
        elif takes <= _TAKES_NEXT_TO_NONE * share:
            limit = max(limit, share * _P_LIMIT_AT_ANY_SIZE)
        # The share over the threshold must exceed a half by one standard error.
        mostly_novel = evidence.is_novel[group].float().mean() > 0.5 + 0.5 / len(group) ** 0.5
        return bool(mostly_novel or p_value <= limit)

    return [*map(is_new, groups, taken)]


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
