"""The merge rule, on graphs whose classes are known."""

import math

import numpy as np
import pytest
import scipy

from ucl_fast.discovery import modularity


def planted_graph(labels, share_inside, seed=0):
    """Each row has 50 random neighbours, of which about this share are of its own class."""
    rng = np.random.default_rng(seed)
    inside = np.stack([rng.choice(np.flatnonzero(labels == label), 50) for label in labels])
    anywhere = rng.integers(len(labels), size=inside.shape)
    return np.where(rng.uniform(size=inside.shape) < share_inside, inside, anywhere)


def test_the_resolution_of_a_table_worked_by_hand():
    table = scipy.sparse.csr_array([[10.0, 2, 0], [2, 6, 1], [0, 1, 8]])
    within, between = (6 + 8 + 1) / (9**2 + 9**2), (6 + 1) / (12 * 18 + 2 * 9 * 21 + 1)
    expected = (within - between) / math.log(within / between)
    assert modularity._estimate_resolution(table, 1) == pytest.approx(expected)


@pytest.mark.parametrize("sizes", [[60] * 12, [30, 45, 90, 150, 240], [300, 300]])
@pytest.mark.parametrize("share_inside", [0.6, 0.95])
def test_pieces_join_into_their_classes(sizes, share_inside):
    truth = np.arange(len(sizes)).repeat(sizes)
    pieces = np.arange(len(truth)) // 15
    assert (
        modularity.merge_groups(planted_graph(truth, share_inside), pieces, 0, 0) == truth
    ).all()


def test_known_classes_never_merge_and_empty_groups_go():
    truth = np.array([0] * 60 + [1] * 60)
    start = np.array([0] * 30 + [1] * 30 + [4] * 30 + [7] * 30)
    merged = modularity.merge_groups(planted_graph(truth, 0.9), start, 2, 0)
    assert merged[::30].tolist() == [0, 1, 2, 2]
