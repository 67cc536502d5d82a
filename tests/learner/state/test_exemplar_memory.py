"""`ExemplarMemory` works alone, as a user's own training loop would use it."""

import numpy as np
import pytest

import ucl_fast as uf


def test_memory_keeps_the_earliest_picks_of_old_classes():
    features = np.random.default_rng(0).normal(size=(40, 5))
    images, labels = np.arange(40), np.repeat([30, 7, 12, 5], [15, 15, 9, 1])
    memory = uf.ExemplarMemory(12)
    memory.add(images[:30], labels[:30], features[:30])
    assert memory.images[memory.labels == 30].tolist() == uf.herd(features[:15], 6).tolist()
    memory.add(images[30:], labels[30:], features[30:])
    assert memory.images[memory.labels == 30].tolist() == uf.herd(features[:15], 3).tolist()
    assert len(memory) == 10 and labels[memory.images].tolist() == memory.labels.tolist()
    with pytest.raises(ValueError, match=r"\[5\], which are held"):
        memory.add(images[39:], labels[39:], features[39:])
    with pytest.raises(ValueError, match="at least one for each of the 44 classes"):
        memory.add(images, images + 100, features)
    assert len(memory) == 10
