"""Finds small groups of unusual rows for the watch list. They may grow into classes."""

from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

# Fewer distinct rows than this are neither searched nor watched.
MIN_GROUP_SIZE = 3
# Two rows are linked if each is among this many nearest neighbours of the other.
_MUTUAL_NEIGHBOURS = 4
# Only about a third of a new class crosses the threshold, so rows that are merely unusual count.
_MAX_ROW_P_VALUE = 0.25
# Single rows say little, so the group as a whole must look novel.
_MAX_MEDIAN_P_VALUE = 0.06


class CandidateGroup(NamedTuple):
    """A group of rows that is proposed as a class, or put on the watch list."""

    rows: Tensor
    """The indices of its rows. In `Proposals`, the most typical comes first."""
    reason: str
    """A sentence on why it is not proposed, or "" if it is."""
    confidence: float = 0.0
    """The share of its rows' neighbours that are its own rows, beyond what chance would give."""


def mutual_neighbour_groups(
    graph: Tensor, p_value: Tensor, is_novel: Tensor, is_free: Tensor, min_size: int
) -> list[CandidateGroup]:
    """Returns the groups of unusual rows that are mutual neighbours and together look novel.

    A group looks novel if its median p-value is low, or most of it is over the threshold.

    Args:
        graph: The nearest neighbours of each row, and then of each exemplar.
        p_value: Each row's p-value against the known classes.
        is_novel: Whether each row is over the threshold.
        is_free: Whether each row is in no other group, and was not refused.
        min_size: The rows that a class needs. It only decides which reason is given.
    """
    n_rows = len(is_free)
    is_unusual = np.zeros(len(graph), bool)
    is_unusual[:n_rows] = (is_free & (p_value <= _MAX_ROW_P_VALUE)).numpy()
    nearest = graph[:n_rows, :_MUTUAL_NEIGHBOURS].numpy()
    row, place = (is_unusual[:n_rows, None] & is_unusual[nearest]).nonzero()
    ends = row.astype(np.int32), nearest[row, place].astype(np.int32)
    links = scipy.sparse.csr_array((np.ones(len(row)), ends), (n_rows, n_rows))
    mutual_links = links.multiply(links.T)
    labels = torch.from_numpy(
        scipy.sparse.csgraph.connected_components(mutual_links, directed=False)[1]
    )
    sizes = labels.bincount()
    linked = (sizes[labels] >= MIN_GROUP_SIZE).nonzero()[:, 0]
    found = []
    by_group = linked[labels[linked].argsort(stable=True)]
    for rows in by_group.split(sizes[sizes >= MIN_GROUP_SIZE].tolist()):
        if p_value[rows].median() <= _MAX_MEDIAN_P_VALUE or is_novel[rows].float().mean() > 0.5:
            small = f"It has {len(rows)} distinct rows, and a class needs {min_size}."
            weak = "Its rows have too many of their neighbours outside it."
            found.append(CandidateGroup(rows, small if len(rows) < min_size else weak))
    return found
