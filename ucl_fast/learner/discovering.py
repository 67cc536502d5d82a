"""Splits a batch into known classes, new classes and outliers."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ucl_fast.data.rows import Progress, Rows
from ucl_fast.data.source import Source
from ucl_fast.discovery.proposals import Batch, propose
from ucl_fast.learner.scoring import Scorer, passes
from ucl_fast.learner.state import State
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.ops.inputs import Array, as_tensor, check_count
from ucl_fast.training.ranks import Ranks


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
    ranks: Ranks,
) -> Discovery:
    """Half of the progress is the reading, and half the search."""
    state, n = scorer.state, len(source)
    if len(state.memory) == 0:
        raise ValueError("memory is 0; discover compares a batch with the exemplars")
    guard, report = scorer.calibrated(accept), progress or (lambda done, total: None)
    known = state.model.encoder.features_of(state.stored(state.memory.images), ranks)
    features, images, parts, done = known.new_empty(n, known.shape[1]), [], [], 0
    for rows, out in passes(state, source, lambda read, _: report(read, 2 * n), ranks):
        features[done : (done := done + len(rows))] = out.features
        images += [] if state.keeps_features else [rows.values.cpu()]
        parts.append((state.ids_of(out).cpu(), scorer(rows, out).cpu()))
    predicted, scores = map(torch.cat, zip(*parts, strict=True))
    decision = guard.decide(scores)

    large, is_known = propose(
        Batch(features, predicted, decision), known, state.memory.labels.cpu(),
        _metric(state).embed, min_size, seed,
        lambda done, total: report(n + (n - 1) * done // total, 2 * n), ranks,
    )  # fmt: skip
    if n:
        report(2 * n, 2 * n)
    labels = torch.where(is_known, predicted, -1)
    members = dict(enumerate(large, start=state.catalogue.next_id))
    for label, core in members.items():
        labels[core] = label
    is_new, kept = labels >= state.catalogue.next_id, torch.cat(images) if images else features
    return Discovery(
        labels, is_new | (labels < 0), scores, list(members),
        {label: core.tolist() for label, core in members.items()},
        {label: int(predicted[core].mode().values) for label, core in members.items()},
        source.files, kept[is_new].cpu(), state.fingerprint(),
    )  # fmt: skip


def _metric(state: State) -> PrototypeHead:
    if isinstance(head := state.model.head, PrototypeHead):
        return head
    head, knowledge = PrototypeHead(), state.knowledge
    head.grow(knowledge.features, knowledge.labels, torch.Generator())
    return head


def chosen_rows(
    found: Discovery, classes: Iterable[int] | None, state: State
) -> tuple[Rows, Tensor, Tensor]:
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
    return state.stored(found._rows[taken]), ids[taken], labels
