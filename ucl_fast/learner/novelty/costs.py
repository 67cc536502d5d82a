"""Estimates what learning a group as a class would cost the known classes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ucl_fast.cluster.whitening import whitened_directions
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
    samples = [rows[:: -(-len(rows) // MAX_ROWS)] for rows in groups]
    sampled = fetch_rows(found, state, [key for rows in samples for key in rows])
    parts = state.model.encoder.features_of(sampled).split([*map(len, samples)])
    means = torch.stack([unit_rows(part.float()).mean(0) for part in parts])
    new = whitened_directions(means, head.weight, head.whitening)
    old = whitened_directions(head.weight, head.weight, head.whitening)
    units = head.embed(features)
    by_class = units.split(targets.bincount(minlength=len(catalogue.learned)).tolist())

    margins = new.new_zeros(len(new), len(catalogue.learned))
    labelled = [i for i, label in enumerate(catalogue.learned) if label not in catalogue.discovered]
    if state.has_prototypes and labelled:
        proposed = head.embed(torch.cat(parts)).split([*map(len, parts)])
        rows = [by_class[index] for index in labelled]
        margins[:, labelled] = fit_margins(rows, old[labelled], proposed, new)

    ids = targets.new_tensor(catalogue.answers)[targets].cpu()
    classes, index, sizes = ids.unique(return_inverse=True, return_counts=True)
    counts, pulls = torch.zeros(len(classes), len(new)), torch.cat([*map(own_pull, by_class)])
    for block in row_blocks(len(units), len(old) + 2 * len(new)):
        cosines = (units[block] @ old.T).scatter_add_(1, targets[block, None], -pulls[block, None])
        to_beat = cosines.amax(1, keepdim=True) + margins.T[targets[block]]
        counts.index_add_(0, index[block], (units[block] @ new.T > to_beat).cpu().float())
    costs = []
    for shares in (counts.double() / sizes[:, None]).T:
        order = shares.argsort(descending=True, stable=True)[: int((shares > 0).sum())]
        costs.append(dict(zip(classes[order].tolist(), shares[order].tolist(), strict=True)))
    return costs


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
