"""Finds groups that are probably new but cannot be proposed yet, for the watch list."""

from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from ucl_fast.discovery.evidence import NoveltyTests
from ucl_fast.discovery.search import MIN_GROUP_SIZE, SearchResult
from ucl_fast.discovery.tables import link_matrix, one_hot
from ucl_fast.ops.inputs import row_blocks

# Each search tests many groups, at a level at which chance passes about this many in a batch.
_FALSE_GROUPS = 0.5


class CandidateGroup(NamedTuple):
    """A group of rows that is proposed as a class, or put on the watch list."""

    rows: Tensor
    """The indices of its rows. In `Proposals`, the most typical comes first."""
    reason: str
    """A sentence on why it is not proposed, or "" if it is."""
    confidence: float = 0.0
    """The share of its rows' neighbours that are its own rows, beyond what chance would give."""


def find_small_groups(graph: Tensor, is_eligible: Tensor, tests: NoveltyTests) -> list[Tensor]:
    """Returns the groups of mutual neighbours whose p-values are too low for chance.

    These are the first few rows of a class that is unlike the known ones.

    Args:
        graph: The nearest neighbours of each row, and then of each exemplar.
        is_eligible: Whether each row is novel, is in no other group, and was not refused.
    """
    rows = is_eligible.nonzero()[:, 0].numpy()
    links = link_matrix(graph[:, :MIN_GROUP_SIZE].numpy())[rows][:, rows]
    labels = scipy.sparse.csgraph.connected_components(links.multiply(links.T), directed=False)[1]
    parts = np.split(rows[labels.argsort(kind="stable")], np.bincount(labels).cumsum()[:-1])
    groups = (torch.from_numpy(part) for part in parts if len(part) >= MIN_GROUP_SIZE)
    level = _FALSE_GROUPS / len(is_eligible)
    return [group for group in groups if tests.chance_of_p_values(group) <= level]


def find_needles(search: SearchResult, seeds: Tensor, is_free: Tensor) -> list[Tensor]:
    """Returns the groups that look known, but have too few exemplars among their rows.

    These are small new classes that lie close to known ones. The mean of each seed takes every row
    and exemplar that is nearer to it than to all known classes' means. Fisher's exact test then
    compares the exemplars' share there with their share in the nearest classes. Mild drift passes
    that test too, which is why such groups are only watched.

    Args:
        seeds: A small cluster for each row of the batch, by any numbers.
        is_free: Whether each row is in no proposal, and was not refused.
    """
    free, classes = is_free.nonzero()[:, 0], search.classes
    if not len(classes) or not len(free):
        return []
    units = torch.cat([search.units[free], search.units[len(is_free) :]])
    n_free, seeds = len(free), seeds[free].unique(return_inverse=True)[1]
    no_row, no_exemplar = torch.full_like(seeds, -1), torch.full_like(classes, -1)
    class_sums, own_class = _sum_by(units[n_free:], classes), torch.cat([no_row, classes])
    seed_sums, own_seed = _sum_by(units[:n_free], seeds), torch.cat([seeds, no_exemplar])
    nearest_parts, taken_parts = [], []
    for block in row_blocks(len(units), len(class_sums) + len(seed_sums)):
        best, winners = _cosines_to_others(units[block], class_sums, own_class[block]).max(1)
        is_taken = _cosines_to_others(units[block], seed_sums, own_seed[block]) > best[:, None]
        nearest_parts.append(winners.numpy())
        taken_parts.append(scipy.sparse.csr_array(is_taken.numpy(), dtype=np.float32))
    nearest = np.concatenate(nearest_parts)
    taken = scipy.sparse.csr_array(scipy.sparse.vstack(taken_parts).T)
    chances = _chances_of_so_few_exemplars(taken, nearest, n_free)

    needles, is_used = [], np.zeros(n_free, bool)
    for seed in chances.argsort(kind="stable")[: (chances <= _FALSE_GROUPS / len(chances)).sum()]:
        rows = taken[[seed], :n_free].indices
        # Several seeds may lie in one needle, and the likeliest of them stands for it.
        if not is_used[rows].mean() > 0.25 and (~is_used[rows]).sum() >= MIN_GROUP_SIZE:
            needles.append(free[np.sort(rows[~is_used[rows]])])
            is_used[rows] = True
    return needles


def _sum_by(units: Tensor, labels: Tensor) -> Tensor:
    return torch.from_numpy(one_hot(labels.numpy()).T @ units.numpy())


def _cosines_to_others(units: Tensor, sums: Tensor, own: Tensor) -> Tensor:
    """Returns each row's cosine to each group's mean, which is taken without the row itself.

    Args:
        sums: The sum of each group's unit rows.
        own: Each row's group, or -1.
    """
    dots, squares = units @ sums.T, sums.square().sum(1)
    cosines = dots * squares.clamp_min(1e-3).rsqrt()
    members = (own >= 0).nonzero()[:, 0]
    dots, squares = dots[members, own[members]], squares[own[members]]
    cosines[members, own[members]] = (dots - 1) * (squares - 2 * dots + 1).clamp_min(1e-3).rsqrt()
    return cosines


def _chances_of_so_few_exemplars(
    taken: "scipy.sparse.csr_array", nearest: np.ndarray, n_free: int
) -> np.ndarray:
    """Returns each seed's p-value by Fisher's one-sided test.

    Args:
        taken: The table (seeds, rows and then exemplars) of what each seed takes.
        nearest: The nearest known class of each of those rows and exemplars.
        n_free: The number of rows among them.
    """
    taken_rows, taken_exemplars = taken[:, :n_free].sum(1), taken[:, n_free:].sum(1)
    n_taken = taken_rows + taken_exemplars

    def in_nearest_classes(classes: np.ndarray, least: np.ndarray) -> np.ndarray:
        counts = np.bincount(classes, minlength=nearest.max() + 1)
        totals: np.ndarray = np.maximum(least, taken @ counts[nearest] / n_taken.clip(1))
        return totals

    rows = in_nearest_classes(nearest[:n_free], taken_rows)
    exemplars = in_nearest_classes(nearest[n_free:], taken_exemplars)
    # The space was fitted on the exemplars, so they keep to their classes more than other rows do,
    # and every seed takes too few. Only a shortage beyond that common one counts.
    common = (taken_exemplars.sum() + 1) / ((taken_rows * exemplars / rows.clip(1)).sum() + 1)
    exemplars = np.maximum(taken_exemplars, exemplars * min(1, common)).round()
    total = np.maximum(1, rows.round() + exemplars)
    chances: np.ndarray = scipy.stats.hypergeom.cdf(taken_exemplars, total, exemplars, n_taken)
    return chances
