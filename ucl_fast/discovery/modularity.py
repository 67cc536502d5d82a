"""Merges groups of rows that share more neighbour links than two distinct classes would.

The neighbour graph is taken for a degree-corrected planted partition: links fall at one rate within
classes, and at a lower one between them. Two groups are likelier to be one class than two if their
own rate exceeds the logarithmic mean of those rates. That is modularity, at a resolution that the
groups themselves give (Newman 2016, "Equivalence between modularity optimization and maximum
likelihood methods for community detection").
"""

from __future__ import annotations

import math

import numpy as np
import scipy

from ucl_fast.discovery.graph import CLOSE_NEIGHBOURS
from ucl_fast.discovery.tables import argmax_by_row, link_matrix, one_hot

REACH = 0.8
"""A row's links count up to this share of a group's size. Further ones must lie outside it."""


def merge_groups(graph: np.ndarray, start: np.ndarray, n_known: int, fineness: float) -> np.ndarray:
    """Returns the labels after merging new groups and estimating the resolution in turns.

    Args:
        graph: The nearest neighbours of each row, the nearest first.
        start: The group of each row. Those below `n_known` are known classes, which never merge.
        n_known: The number of known classes.
        fineness: At 2 a pair needs three times the rate, and at -2 a third. It applies only once
            the estimate has settled, since finer groups would raise the estimate again.
    """
    labels = start = _renumber(start, n_known)
    if start.max() <= n_known:
        return start
    while True:
        # The median resists a few groups that merged too far, whose reach would merge the others.
        typical_size = np.median(np.bincount(labels)[labels[labels >= n_known]])
        reach = min(graph.shape[1], max(CLOSE_NEIGHBOURS, int(REACH * typical_size)))
        table = _count_links(graph[:, :reach], labels)
        resolution = _estimate_resolution(table, n_known)
        joined = _join_pairs(table, resolution, n_known)
        if joined.max() == labels.max():
            break
        labels = joined[labels]
    if fineness:
        # A coarser class reaches past its tight parts. Rates fall as the links grow in number.
        wider = min(graph.shape[1], int(reach * 2 ** max(0, -fineness / 2)))
        resolution *= 3 ** (fineness / 2) * reach / wider
        labels = _join_pairs(_count_links(graph[:, :wider], start), resolution, n_known)[start]
    return labels


def _renumber(labels: np.ndarray, n_known: int) -> np.ndarray:
    """Returns the labels with no empty new group among them."""
    is_used = (np.bincount(labels) > 0) | (np.arange(labels.max() + 1) < n_known)
    renumbered: np.ndarray = (is_used.cumsum() - 1)[labels]
    return renumbered


def _count_links(graph: np.ndarray, labels: np.ndarray) -> scipy.sparse.csr_array:
    """Returns the symmetric table of the number of links between each two groups."""
    members = one_hot(labels)
    table = members.T @ (link_matrix(graph) @ members)
    return scipy.sparse.csr_array(table + table.T, dtype=np.float64)


def _estimate_resolution(table: scipy.sparse.csr_array, n_known: int) -> float:
    """Returns the logarithmic mean of the rates of links within groups and between them.

    A rate is a number of links over the product of the two sides' degrees. The rate within depends
    on a class's size, so only the new groups give it. The known classes count for the rate between,
    since the pieces of a single new class would show only how its own parts are linked.
    """
    degrees, inside = table.sum(1), table.diagonal()
    total = degrees.sum()
    within = (inside[n_known:].sum() + 1) / np.square(degrees[n_known:]).sum()
    between = (total - inside.sum() + 1) / ((degrees * (total - degrees)).sum() + 1)
    return float(within if within == between else (within - between) / math.log(within / between))


def _join_pairs(table: scipy.sparse.csr_array, resolution: float, n_known: int) -> np.ndarray:
    """Joins new groups that are each other's best match, and returns each group's new label."""
    joined = np.arange(table.shape[0])
    while True:
        table.sort_indices()
        itself, degrees = np.arange(table.shape[0]), table.sum(1)
        # Each stored entry of the table is a pair of linked groups, a and b.
        a, b = itself.repeat(np.diff(table.indptr)), table.indices
        rates = table.data / (degrees[a] * degrees[b])
        rates[(a == b) | (np.minimum(a, b) < n_known)] = 0
        best = argmax_by_row(table, rates)
        partner = np.where((best >= 0) & (rates[best] > resolution), b[best], itself)
        is_pair = (partner[partner] == itself) & (partner != itself)
        if not is_pair.any():
            return joined
        kept = np.where(is_pair, np.minimum(itself, partner), itself)
        new_label = np.unique(kept, return_inverse=True)[1]
        members, joined = one_hot(new_label), new_label[joined]
        table = scipy.sparse.csr_array(members.T @ table @ members)
