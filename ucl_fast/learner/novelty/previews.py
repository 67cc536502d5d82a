"""These functions estimate what a change to a discovery's groups would do, without making it."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.learner.access import settings_of, snapshot_of
from ucl_fast.learner.labels.pseudo_labels import cluster
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.costs import estimate_costs
from ucl_fast.learner.novelty.discovery import Discovery, fetch_rows, metric_head
from ucl_fast.learner.state.state import State
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import check_count

K = TypeVar("K")


def estimate_taken_shares(
    learner: Learner, found: Discovery, groups: Mapping[K, Sequence[int]]
) -> dict[K, dict[int, float]]:
    """Returns what `estimate_costs` gives for each group of row ids. An empty one takes nothing."""
    state = snapshot_of(learner).started_state
    filled = {key: rows for key, rows in groups.items() if len(rows)}
    with no_autocast(learner.device):
        costs = estimate_costs(state, found, [*filled.values()])
    return {key: {} for key in groups} | dict(zip(filled, costs, strict=True))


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
