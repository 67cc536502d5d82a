"""A fingerprint tells objects apart, and stays the same between processes and releases."""

import pytest
from helpers import small_backbone
from torch import nn

import ucl_fast as uf
from ucl_fast.store.fingerprints import fingerprint


def test_a_modules_plain_attributes_count_and_its_address_does_not():
    first, second = small_backbone(), small_backbone()
    assert fingerprint(first) == fingerprint(second)
    second.gain = 2
    assert fingerprint(first) != fingerprint(second)


def test_every_layer_of_a_deep_module_counts():
    def deep(layer):
        for _ in range(8):
            layer = nn.Sequential(layer)
        return fingerprint(layer)

    assert deep(nn.ReLU()) == deep(nn.ReLU()) != deep(nn.Tanh())
    layer = nn.PReLU()
    before = deep(layer)
    layer.weight.data += 1
    assert deep(layer) != before


@pytest.mark.parametrize(
    ("make", "released"),
    [
        (lambda: uf.detectors.KNN(None, k=3), "9557a12d6b718d10"),
        (lambda: uf.detectors.EnergyBased(None), "b39516771683f2a5"),
        (lambda: uf.detectors.Mahalanobis(None), "a408f471fdfb0d8d"),
        (lambda: uf.detectors.ODIN(None), "81e5678c66560d98"),
        (lambda: uf.KMeans(3), "c69591654747288e"),
    ],
)
def test_our_objects_keep_the_fingerprints_that_run_folders_hold(make, released):
    """A new, renamed or reordered attribute would make every run that was given one another run."""
    assert fingerprint([make()]) == released
