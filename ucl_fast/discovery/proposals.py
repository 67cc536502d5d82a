"""Which groups are proposed as classes, which are watched, and which rows are known."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import class_means
from ucl_fast.data.rows import Progress
from ucl_fast.discovery.graph import CLOSE, LARGE, WIDE
from ucl_fast.discovery.merge import Grouping
from ucl_fast.discovery.search import Search, close_count
from ucl_fast.discovery.watch import LEAST, Found, knots
from ucl_fast.ops.assign import assign
from ucl_fast.ops.inputs import row_blocks

_CONTAINED = 0.6  # the share of a large class's close neighbours that must be its own rows
_SMALL = 5  # a class of n rows needs n / (n + _SMALL) of that
_TAKEN = 1 / 3  # the most that a new class may take of any known class's exemplars
_FAR_LESS, _LIMITS = 0.45, (0.25, 0.5)  # times a group's share; see `_are_new`
_BY_CHANCE = 25  # rows: a group of so few gets half of that limit
_NEXT_TO_NONE, _ANY_SIZE = 0.15, 0.35  # a group that takes so little has at least this limit
_ORDINARY = 1 / 3  # a group with a higher median p-value is not watched
_STRAY = 3.5  # robust standard deviations from a group's mean, past which a row is not a member
_FLOOR = 0.1  # the least such deviation, as a share of the median distance
_REFUSED = 2 / 3  # of `min_size`: a group with this many refused rows is not proposed


class Evidence(NamedTuple):
    """What is known of each row, on the CPU."""

    predicted: Tensor
    """Its nearest known class."""
    is_novel: Tensor
    p_value: Tensor
    is_refused: Tensor
    """Whether a person rejected it, or marked it as junk."""


class Biases(NamedTuple):
    """What makes known rows look other than they are."""

    is_trained: bool
    """The features were trained on the known classes."""
    is_thinned: bool
    """Most rows come from a full pool, which has lost its most ordinary ones."""


class Proposals(NamedTuple):
    classes: list[Found]
    """The most confident first, and of equal ones the largest."""
    watch: list[Found]
    is_known: Tensor


def propose(
    search: Search,
    evidence: Evidence,
    biases: Biases,
    min_size: int,
    fineness: float,
    progress: Progress,
) -> Proposals:
    """The threshold flags a fixed share of known rows, which in a large batch is thousands.

    There, a row that lies well within a known class's group counts as known whatever its score.
    """
    if not len(search.pieces):
        return Proposals([], [], ~evidence.is_novel)
    (distinct, place), units = search.original.unique(return_inverse=True), search.units
    is_refused = torch.zeros(len(distinct), dtype=torch.bool)
    is_refused[place[evidence.is_refused]] = True
    once = Evidence(*(values[distinct] for values in evidence))._replace(is_refused=is_refused)
    grouping = Grouping(
        units, search.graph.numpy(), close_count(min_size), search.pieces.numpy(),
        search.classes.numpy(),
    )  # fmt: skip
    grouping.settle(fineness, biases.is_trained, progress)
    classes, watch = _judged(search, grouping, once, min_size, biases.is_thinned)
    is_familiar = torch.zeros(len(units), dtype=torch.bool)
    for group in grouping.groups()[: grouping.n_known] if len(distinct) > LARGE else ():
        is_familiar[_core(units, group, False)] = True
    if len(distinct) < len(place):
        copies = place.argsort(stable=True).split(place.bincount().tolist())
        classes, watch = (
            [f._replace(rows=torch.cat([copies[row] for row in f.rows.tolist()])) for f in found]
            for found in (classes, watch)
        )
    return Proposals(
        sorted(classes, key=lambda found: (-found.confidence, -len(found.rows))),
        sorted(watch, key=lambda found: -len(found.rows)),
        is_familiar[place] | ~evidence.is_novel,
    )


def _judged(
    search: Search, grouping: Grouping, evidence: Evidence, min_size: int, is_thinned: bool
) -> tuple[list[Found], list[Found]]:
    units, n_rows = search.units, len(search.pieces)
    groups = [group for group in grouping.groups()[grouping.n_known :] if len(group) >= min_size]
    cores = [_core(units, group, n_rows > LARGE) for group in groups]
    taken = _taken(search, groups)
    proposed, watch, is_free = [], [], ~evidence.is_refused
    verdicts = zip(groups, cores, taken, _are_new(cores, taken, evidence, is_thinned), strict=True)
    for group, core, takes, is_new in verdicts:
        n_refused, core = int(evidence.is_refused[group].sum()), core[~evidence.is_refused[core]]
        if n_refused >= min(_REFUSED * min_size, len(group) / 2):
            reason = f"It lies among {n_refused} rows that were rejected or marked as junk."
        elif len(core) < min_size:
            continue
        elif grouping.containment(core, CLOSE) < _CONTAINED * len(core) / (len(core) + _SMALL):
            continue  # its rows may still form knots
        elif takes > _TAKEN:
            reason = "It would take over a third of a known class's exemplars."
        else:
            reason = "" if is_new else "It may be an unusual part of a known class."
        is_free[core] = False
        if not reason:
            by_chance = len(group) / (len(units) + 1)
            confidence = (grouping.containment(core, WIDE) - by_chance) / (1 - by_chance)
            is_alone = len(group) == len(units)
            proposed.append(Found(core, "", 0.0 if is_alone else round(max(0.0, confidence), 2)))
        elif len(core) >= LEAST and evidence.p_value[core].median() <= _ORDINARY:
            watch.append(Found(core, reason))
    for knot in knots(search.graph, evidence.p_value, evidence.is_novel, is_free, min_size):
        watch.append(
            knot._replace(rows=knot.rows[_distances(units, knot.rows).argsort(stable=True)])
        )
    return proposed, watch


def _taken(search: Search, groups: list[Tensor]) -> list[float]:
    """For each group, the largest share of a known class's exemplars that its mean would take."""
    units, known = search.units, search.classes
    if not groups or not len(known):
        return [0.0] * len(groups)
    exemplars, sizes = units[len(search.pieces) :], known.bincount()
    means = F.normalize(class_means(exemplars, known)[0].float())
    nearest = 1 - assign(exemplars, means, backend="auto")[1] / 2
    centres, shares = F.normalize(torch.stack([units[group].mean(0) for group in groups])), []
    for block in row_blocks(len(centres), len(exemplars) // 8):
        exemplar, group = (exemplars @ centres[block].T > nearest[:, None]).nonzero().T
        taken = torch.zeros(len(sizes), len(centres[block]))
        taken.index_put_((known[exemplar], group), torch.ones(()), accumulate=True)
        shares += (taken / sizes[:, None]).amax(0).tolist()
    return shares


def _are_new(
    groups: list[Tensor], taken: list[float], evidence: Evidence, is_thinned: bool
) -> list[bool]:
    """False for the groups that may be an unusual part of a known class.

    Say that a group is a share s of all the rows that its nearest classes would have. As a part of
    those it would take about s of their exemplars, and have a median p-value of s / 2 or more. It
    must be mostly over the threshold; or far below that p-value; or below it, and take far less.
    Among many known rows a few odd ones lie together by chance, so a small group needs more,
    unless it takes next to nothing.

    Thinning lowers the p-values that are left, and gathers each class's odd rows. So there a
    p-value is ranked among the other rows', and must be far below.
    """
    classes = evidence.predicted.unique(return_inverse=True)[1]
    outside = torch.ones(len(classes))
    for group in groups:
        outside[group] = 0
    left, others = classes.bincount(outside), evidence.p_value[outside > 0]

    def is_new(group: Tensor, takes: float) -> bool:
        share = len(group) / (len(group) + float(left[classes[group]].mean()))
        p_value, is_far_less = evidence.p_value[group].median(), takes <= _FAR_LESS * share
        limit = share * _LIMITS[is_far_less] / (1 + (_BY_CHANCE / len(group)) ** 2)
        if is_thinned:
            p_value = (others <= p_value).sum() / max(1, len(others))
            limit = min(limit, share * _LIMITS[0])
        elif takes <= _NEXT_TO_NONE * share:
            limit = max(limit, share * _ANY_SIZE)
        mostly_novel = evidence.is_novel[group].float().mean() > 0.5 + 0.5 / len(group) ** 0.5
        return bool(mostly_novel or p_value <= limit)

    return [*map(is_new, groups, taken)]


def _distances(units: Tensor, group: Tensor) -> Tensor:
    cosines = units[group] @ F.normalize(units[group].mean(0), dim=0)
    return (2 - 2 * cosines).clamp_min(0).sqrt()


def _core(units: Tensor, group: Tensor, is_cut: bool) -> Tensor:
    """The group from its mean outwards, without the outliers that only lie nearest to it."""
    distances, order = _distances(units, group).sort(stable=True)
    middle = distances.median()
    spread = (1.4826 * (distances - middle).abs().median()).clamp_min(_FLOOR * middle + 1e-3)
    # In the main components a class is tight with a long tail, and unrelated rows are 2^0.5 away.
    reach = (_STRAY * spread).clamp_min(is_cut * (2**0.5 - middle) / 2)
    return group[order[distances <= middle + reach]]
