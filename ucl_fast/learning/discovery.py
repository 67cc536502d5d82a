"""Splits a batch into known classes, new classes and outliers."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.copies import originals, usual_radius
from ucl_fast.cluster.groups import find_groups
from ucl_fast.data.source import Source
from ucl_fast.detectors.calibration import Decision
from ucl_fast.learning.prototypes import PrototypeHead
from ucl_fast.learning.scoring import Scorer, passes
from ucl_fast.learning.state import Progress, State
from ucl_fast.ops.inputs import Array, as_tensor, check_count

_ORDINARY = 1 / 3  # a group with a higher median p-value is no class, whatever its size
_STRAY = 3.5  # robust standard deviations from a group's mean, past which a row is not a member


@dataclass(frozen=True, eq=False)
class Discovery:
    """What `Learner.discover` found in a batch. `Learner.accept` learns from it."""

    labels: Array = field(repr=False)
    """Each row's id: a known class's, a proposed one's, or -1 for an outlier in no group."""
    is_novel: Array = field(repr=False)
    """True for the rows of proposed classes and for the outliers."""
    scores: Array = field(repr=False)
    """Each row's outlier score."""
    new_classes: list[int]
    """The proposed ids, the largest class first."""
    members: dict[int, list[int]] = field(repr=False)
    """Each proposed class's rows, the most typical first."""
    nearest_known: dict[int, int]
    """For each proposed class, the known one that takes most of its rows now."""
    files: list[str] | None = field(repr=False)
    """Each row's file, if the batch was a folder."""
    _rows: Tensor = field(repr=False)  # of the proposed classes, in the batch's order
    _fingerprint: str = field(repr=False)


def discover(
    scorer: Scorer,
    source: Source,
    accept: float,
    min_size: int,
    seed: int,
    progress: Progress | None,
) -> Discovery:
    state = scorer.state
    if len(state.memory) == 0:
        raise ValueError("memory is 0; discover compares a batch with the exemplars")
    guard, keeps_images = scorer.calibrated(accept), state.held_out.ndim > 2
    parts = [
        ((rows if keeps_images else out.features).cpu(), out.features, scorer(rows, out))
        for rows, out in passes(state, source, progress)
    ]
    rows, features, scores = map(torch.cat, zip(*parts, strict=True))
    predicted, scores = state.ids_of(state.model.outputs(features)).cpu(), scores.cpu()
    decision = guard.decide(scores)
    labels = torch.where(decision.is_novel, -1, predicted)

    space, known = _metric(state), state.memory.labels.cpu()
    exemplars = state.model.encoder.extract(state.memory.images)
    # Copies count once: the search sees one of each, and the others follow it.
    original = originals(features.cpu(), usual_radius(exemplars.cpu(), known, max(1, len(rows))))
    distinct, place = original.unique(return_inverse=True)
    units = space.embed(features).cpu()[distinct]
    groups = find_groups(units, space.embed(exemplars).cpu(), known, min_size, seed)
    cores = [core for group in groups if len(core := _core(units, group)) >= min_size]
    evidence = Decision(*(values[distinct] for values in decision))
    new = _too_novel_to_be_known(cores, predicted[distinct], evidence)
    large = sorted((_with_copies(core, place) for core in new), key=len, reverse=True)
    members = dict(enumerate(large, start=state.catalogue.next_id))
    for label, core in members.items():
        labels[core] = label
    is_new = labels >= state.catalogue.next_id
    return Discovery(
        labels, is_new | (labels < 0), scores, list(members),
        {label: core.tolist() for label, core in members.items()},
        {label: int(predicted[core].mode().values) for label, core in members.items()},
        source.files, rows[is_new], state.fingerprint(),
    )  # fmt: skip


def _with_copies(core: Tensor, place: Tensor) -> Tensor:
    """The rows whose original's `place` is in the core, in the core's order."""
    ranks = torch.full_like(place, -1).index_put((core,), torch.arange(len(core)))[place]
    rows = (ranks >= 0).nonzero()[:, 0]
    return rows[ranks[rows].argsort(stable=True)]


def _metric(state: State) -> PrototypeHead:
    if isinstance(head := state.model.head, PrototypeHead):
        return head
    head, knowledge = PrototypeHead(), state.knowledge
    head.grow(knowledge.reference.features, knowledge.reference_labels, torch.Generator())
    return head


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


def _core(units: Tensor, group: Tensor) -> Tensor:
    """The group from its mean outwards, without the outliers that only lie nearest to it."""
    cosines = units[group] @ F.normalize(units[group].mean(0), dim=0)
    distances, order = (2 - 2 * cosines).clamp_min(0).sqrt().sort(stable=True)
    middle = distances.median()
    spread = (1.4826 * (distances - middle).abs().median()).clamp_min(0.02 * middle + 1e-3)
    return group[order[distances <= middle + _STRAY * spread]]


def chosen_rows(
    found: Discovery, classes: Iterable[int] | None, state: State
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of the chosen classes, their ids, and all labels with -1 for the other new ones."""
    if not isinstance(found, Discovery):
        raise TypeError(f"found is a {type(found).__name__}; expected the result of discover")
    if found._fingerprint != state.fingerprint():
        raise ValueError(
            "this discovery is another learner's, or classes were learned or dropped since; "
            "discover again"
        )
    if not isinstance(classes, Iterable | None):
        raise TypeError(f"classes is {classes!r}; expected a list of proposed ids")
    chosen = (
        found.new_classes
        if classes is None
        else [check_count(c, "classes", least=0) for c in classes]
    )
    if unknown := [label for label in chosen if label not in found.members]:
        raise ValueError(f"classes has {unknown}; the proposed ones are {found.new_classes}")
    pairs = sorted((row, label) for label, rows in found.members.items() for row in rows)
    places, ids = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
    taken = torch.isin(ids, ids.new_tensor(chosen))
    labels = as_tensor(found.labels, "labels").to("cpu", copy=True)
    labels[places[~taken]] = -1
    return found._rows[taken], ids[taken], labels
