"""From a batch's features to the rows of each class that is proposed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.copies import originals, usual_radius
from ucl_fast.data.rows import Progress
from ucl_fast.detectors.calibration import Decision
from ucl_fast.discovery.graph import LARGE, Ranks, neighbour_graph, search_space
from ucl_fast.discovery.groups import NEIGHBOURS, find_groups

_ORDINARY = 1 / 3  # a group with a higher median p-value is no class, whatever its size
_FEW_COPIES = 0.99  # with this share of a large batch distinct, it is not searched again
_STRAY = 3.5  # robust standard deviations from a group's mean, past which a row is not a member


class Batch(NamedTuple):
    features: Tensor
    predicted: Tensor
    """Each row's nearest known class, on the CPU, as the decision is."""
    decision: Decision


def propose(
    batch: Batch,
    exemplars: Tensor,
    classes: Tensor,
    embed: Callable[[Tensor], Tensor],
    min_size: int,
    seed: int,
    progress: Progress,
    ranks: Ranks,
) -> tuple[list[Tensor], Tensor]:
    """Each new class's rows, the most typical first, the largest class first; and which are known.

    The threshold flags a fixed share of known rows, which in a large batch is thousands. There, a
    row that lies well within a known class's group counts as known whatever its score.

    Args:
        exemplars: Features of the known classes, and `classes` the class of each, on the CPU.
        embed: Maps features to unit rows in the metric that groups are found in.
    """
    n_rows, count = len(batch.features), min(NEIGHBOURS, min_size - 1)
    if n_rows < min_size:
        return [], ~batch.decision.is_novel
    units = search_space(batch.features, exemplars, embed, seed)
    graph = neighbour_graph(units, count, ranks, _between(progress, 0, 0.5))
    # Copies count once: the search sees one of each, and the others follow it.
    radius = usual_radius(exemplars.cpu(), classes, n_rows)
    own = torch.arange(n_rows)[:, None]
    among_rows = torch.where(graph[:n_rows].cpu() < n_rows, graph[:n_rows].cpu(), own)
    original = ranks.agree(originals(batch.features.cpu(), radius, among_rows).to(graph.device))
    distinct, place = original.cpu().unique(return_inverse=True)
    if len(distinct) < min_size:
        return [], ~batch.decision.is_novel
    if len(distinct) < n_rows:
        kept = torch.cat([distinct, torch.arange(n_rows, len(units))])
        units = units[kept]
        if (
            n_rows > LARGE and len(distinct) > _FEW_COPIES * n_rows
        ):  # their links go to the originals
            graph = torch.cat([place, torch.arange(len(distinct), len(units))]).to(graph.device)[
                graph[kept]
            ]
        else:
            graph = neighbour_graph(units, count, ranks, _between(progress, 0.5, 0.6))

    def judged() -> tuple[list[Tensor], Tensor]:
        groups, known = find_groups(
            units,
            graph,
            classes,
            min_size,
            seed,
            _between(progress, 0.6, 1),
        )
        on_cpu, is_cut = units.cpu(), units.shape[1] < batch.features.shape[1]
        cores = [core for group in groups if len(core := _core(on_cpu, group, is_cut)) >= min_size]
        evidence = Decision(*(values[distinct] for values in batch.decision))
        is_familiar = torch.zeros(len(units), dtype=torch.bool)
        for group in known if n_rows > LARGE else ():
            is_familiar[_core(on_cpu, group, False)] = True
        return _too_novel_to_be_known(cores, batch.predicted[distinct], evidence), is_familiar[
            place
        ]

    copies = (
        place.argsort(stable=True).split(place.bincount().tolist())
        if len(distinct) < n_rows
        else None
    )
    cores, is_familiar = ranks.on_first(judged)
    whole = (
        torch.cat([copies[row] for row in core.tolist()]) if copies else core for core in cores
    )
    return sorted(whole, key=len, reverse=True), is_familiar | ~batch.decision.is_novel


def _between(progress: Progress, start: float, end: float) -> Progress:
    """For a stage that takes this part of the whole."""
    return lambda done, total: progress(int(1000 * (start + (end - start) * done / total)), 1000)


def _too_novel_to_be_known(
    groups: list[Tensor], predicted: Tensor, decision: Decision
) -> list[Tensor]:
    """Sets aside the groups that may be an unusual part of a known class.

    The most novel share s of a known class's rows has a median p-value of s / 2. A group must beat
    that, with s its share of all that its nearest classes would have, or be mostly over the
    threshold.
    """
    classes = predicted.unique(return_inverse=True)[1]
    outside = torch.ones(len(predicted))
    for group in groups:
        outside[group] = 0
    left = classes.bincount(outside)

    def is_new(group: Tensor) -> bool:
        share = len(group) / (len(group) + left[classes[group]].mean())
        mostly_novel = decision.is_novel[group].float().mean() > 0.5
        return bool(mostly_novel or decision.p_value[group].median() <= min(share / 2, _ORDINARY))

    return [group for group in groups if is_new(group)]


def _core(units: Tensor, group: Tensor, is_cut: bool) -> Tensor:
    """The group from its mean outwards, without the outliers that only lie nearest to it."""
    cosines = units[group] @ F.normalize(units[group].mean(0), dim=0)
    distances, order = (2 - 2 * cosines).clamp_min(0).sqrt().sort(stable=True)
    middle = distances.median()
    spread = (1.4826 * (distances - middle).abs().median()).clamp_min(0.02 * middle + 1e-3)
    # In the main components a class is tight with a long tail, and unrelated rows are 2^0.5 away.
    reach = (_STRAY * spread).clamp_min(is_cut * (2**0.5 - middle) / 2)
    return group[order[distances <= middle + reach]]
