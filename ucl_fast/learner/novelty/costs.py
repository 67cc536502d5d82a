"""Estimates what learning a group as a class would cost the known classes."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ucl_fast.cluster.whitening import class_means, whitened_directions
from ucl_fast.learner.novelty.discovery import Discovery, fetch_rows, metric_head
from ucl_fast.learner.state.state import State
from ucl_fast.models.exemplar_rule import MAX_ROWS
from ucl_fast.models.protection import fit_margins, own_pull
from ucl_fast.ops.inputs import row_blocks, unit_rows


@torch.no_grad()
def estimate_costs(
    state: State, found: Discovery, groups: Sequence[Sequence[int]]
) -> list[dict[int, float]]:
    """Returns the share of each known class that each group of row ids would take, if learned.

    A known row is taken if it is nearer to the group's mean than to every known class's, by the
    margin that a frozen backbone's learner would set. Classes that lose nothing are left out, and
    the largest loss comes first. The estimate runs low, since the metric was fitted on the rows.
    """
    features, targets = _known_rows(state)
    if not groups or not len(targets):
        return [{} for _ in groups]
    head, catalogue = metric_head(state), state.catalogue
    ids = targets.new_tensor(catalogue.answers)[targets]
    if head is not state.model.head:  # It then has only the classes that have reference rows.
        targets = torch.searchsorted(state.knowledge.labels.unique(), targets)
    samples = [rows[:: math.ceil(len(rows) / MAX_ROWS)] for rows in groups]
    sizes = [*map(len, samples)]
    keys = np.array([key for rows in samples for key in rows], np.int64)
    sampled = fetch_rows(found, state, keys)
    group_features = state.model.encoder.features_of(sampled).float()
    group_of_row = torch.arange(len(groups)).repeat_interleave(torch.tensor(sizes))
    means = class_means(unit_rows(group_features), group_of_row)[0].float().to(features.device)
    new = whitened_directions(means, head.weight, head.whitening)
    old = whitened_directions(head.weight, head.weight, head.whitening)
    units = head.embed(features)
    by_class = units.split(targets.bincount(minlength=len(old)).tolist())
    fitted = (units * old[targets]).sum(1)
    own = fitted - torch.cat([*map(own_pull, by_class)])

    # Few rows are nearer to any group than to their own class, and only those are looked at.
    row, group, cosine = _find_nearer_groups(units, own, new)
    distinct, place = row.unique(return_inverse=True)
    to_classes = (units[distinct] @ old.T).scatter_(1, targets[distinct, None], own[distinct, None])
    to_beat = to_classes.amax(1)[place]
    # A group of learned rows owes as much to them as their class does, so no allowance is made.
    n_learned = np.bincount(group_of_row, state.ledger.labels_of(keys) >= 0)
    is_learned_group = torch.from_numpy(2 * n_learned > sizes).to(group.device)[group]
    to_beat = torch.where(is_learned_group, torch.maximum(to_beat, fitted[row]), to_beat)
    labelled = [i for i, label in enumerate(catalogue.learned) if label not in catalogue.discovered]
    if state.has_prototypes and labelled and len(row):
        takers, taker = group.unique(return_inverse=True)
        parts = group_features.split(sizes)
        taker_rows = [head.embed(parts[index]) for index in takers.tolist()]
        margins = new.new_zeros(len(takers), len(old))
        margins[:, labelled] = fit_margins(
            [by_class[index] for index in labelled], old[labelled], taker_rows, new[takers]
        )
        to_beat = to_beat + margins[taker, targets[row]]

    is_taken = cosine > to_beat
    class_sizes, costs = Counter(ids.tolist()), [dict[int, float]() for _ in groups]
    losses = Counter(zip(group[is_taken].tolist(), ids[row[is_taken]].tolist(), strict=True))
    for (index, label), count in sorted(losses.items()):
        costs[index][label] = count / class_sizes[label]
    return [dict(sorted(shares.items(), key=lambda pair: -pair[1])) for shares in costs]


def _find_nearer_groups(units: Tensor, own: Tensor, means: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the row, the group and their cosine, wherever that is above the row's `own`."""
    parts = []
    for block in row_blocks(len(units), len(means)):
        cosines = units[block] @ means.T
        row, group = (cosines > own[block, None]).nonzero().T
        parts.append((row + block.start, group, cosines[row, group]))
    rows, groups, found = map(torch.cat, zip(*parts, strict=True))
    return rows, groups, found


def _known_rows(state: State) -> tuple[Tensor, Tensor]:
    """Returns the first features of each class that need no pass of the backbone, class by class.

    Returns:
        The features, and each one's class as an index into the logits.
    """
    features, targets = state.knowledge.features, state.knowledge.labels
    if state.keeps_features and len(state.memory):
        features, targets = state.memory.images, state.catalogue.indices(state.memory.labels)
    targets, order = targets.sort(stable=True)
    positions = torch.arange(len(targets), device=targets.device)
    is_first = positions - torch.searchsorted(targets, targets) < MAX_ROWS
    return features[order[is_first]], targets[is_first]
