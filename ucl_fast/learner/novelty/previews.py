"""These functions estimate what a change to a discovery's groups would do, without making it."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.cluster.whitening import whitened_directions
from ucl_fast.learner.access import settings_of, snapshot_of
from ucl_fast.learner.labels.pseudo_labels import cluster
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.discovery import Discovery, fetch_rows, metric_head
from ucl_fast.learner.state.state import State
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import check_count, row_blocks, unit_rows

K = TypeVar("K")


def estimate_taken_shares(
    learner: Learner, found: Discovery, groups: Mapping[K, Sequence[int]]
) -> dict[K, dict[int, float]]:
    """Returns the share of each known class that each group of row ids would take, if learned.

    A known row is taken if it is nearer to the group's mean than to every known class's. Classes
    that lose nothing are left out, and the largest loss comes first. The estimate runs low, since
    the known classes were fitted on most of those rows.
    """
    state = snapshot_of(learner).started_state
    taken: dict[K, dict[int, float]] = {key: {} for key in groups}
    if not (keys := [key for key, rows in groups.items() if len(rows)]) or not learner.classes:
        return taken
    with no_autocast(learner.device), torch.no_grad():
        head = metric_head(state)
        means = [unit_rows(_features(found, state, groups[key]).float()).mean(0) for key in keys]
        new = whitened_directions(torch.stack(means), head.weight, head.whitening)
        old = whitened_directions(head.weight, head.weight, head.whitening)
        features, ids = _known_rows(state)
        classes, index, sizes = ids.cpu().unique(return_inverse=True, return_counts=True)
        counts = torch.zeros(len(classes), len(keys))
        for block in row_blocks(len(features), len(old) + len(new) + features.shape[1]):
            units = head.embed(features[block])
            is_taken = units @ new.T > (units @ old.T).amax(1, keepdim=True)
            counts.index_add_(0, index[block], is_taken.cpu().float())
    for key, shares in zip(keys, (counts.double() / sizes[:, None]).T, strict=True):
        order = shares.argsort(descending=True, stable=True)[: int((shares > 0).sum())]
        taken[key] = dict(zip(classes[order].tolist(), shares[order].tolist(), strict=True))
    return taken


def split_rows(
    learner: Learner, found: Discovery, rows: Sequence[int], n_parts: int
) -> list[list[int]]:
    """Returns the row ids in clusters, the largest first. Each starts at its most typical row."""
    state, rows = snapshot_of(learner).started_state, [*dict.fromkeys(map(int, rows))]
    if check_count(n_parts, "n_parts", least=2) > len(rows):
        raise ValueError(f"n_parts is {n_parts}; expected at most the {len(rows)} rows")
    with no_autocast(learner.device), torch.no_grad():
        units = metric_head(state).embed(_features(found, state, rows))
        labels = cluster("neighbours", units, n_parts, settings_of(learner).seed).cpu()
    parts, units = [], units.cpu()
    for label in range(n_parts):
        members = (labels == label).nonzero()[:, 0]
        cosines = units[members] @ F.normalize(units[members].mean(0), dim=0)
        by_typicality = members[cosines.argsort(descending=True, stable=True)]
        parts.append([rows[i] for i in by_typicality.tolist()])
    return sorted(parts, key=len, reverse=True)


def _features(found: Discovery, state: State, rows: Sequence[int]) -> Tensor:
    return state.model.encoder.features_of(fetch_rows(found, state, list(rows)))


def _known_rows(state: State) -> tuple[Tensor, Tensor]:
    """Returns the known rows' features that need no pass of the backbone, and their class ids."""
    features, targets = state.knowledge.features, state.knowledge.labels
    if state.keeps_features and len(state.memory):
        features = torch.cat([state.memory.images.to(features.device), state.held_out])
        ids = torch.cat([state.memory.labels.to(features.device), state.held_out_ids])
        targets = state.catalogue.indices(ids)
    return features, targets.new_tensor(state.catalogue.answers)[targets]
