"""Measures a frozen learner's threshold and predictions, on the `--embeddings` file."""

import functools
import time
import timeit
from dataclasses import replace

import numpy as np
import pytest
import streams
from streams import OrderedClasses, concatenate_classes, learn_classes

import ucl_fast as uf
from ucl_fast.data.open import open_source
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.novelty import scoring

pytestmark = pytest.mark.large
DRAWS = range(1000, 1030)


def shuffled_rows(embeddings, seed):
    """Returns each class's rows of both splits, with the classes and the rows in a seeded order."""
    data, rng = OrderedClasses.shuffled(embeddings, seed), np.random.default_rng(seed)
    return [rng.permutation(np.concatenate(p)) for p in zip(data.train, data.test, strict=True)]


def record_shares(record, name, flagged):
    percent = 100 * np.array(flagged)
    figures = {"Mean": np.mean, "Deviation": np.std, "Least": np.min, "Most": np.max}
    values = {f"{column}, %": round(f(percent), 1) for column, f in figures.items()}
    record("False alarms", name, values=values)


def test_three_small_classes(benchmark, embeddings, data_name, record):
    def one_draw(seed):
        classes = [rows for rows in shuffled_rows(embeddings, seed) if len(rows) > 120][:3]
        learner = learn_classes([rows[:60] for rows in classes])
        return learner.decide(np.concatenate([rows[60:] for rows in classes])).is_novel.mean()

    flagged = benchmark.pedantic(lambda: [*map(one_draw, DRAWS)])
    record_shares(record, f"{data_name}, 3 classes of 60 rows", flagged)
    assert 0.04 <= np.mean(flagged) <= 0.06 and np.std(flagged) <= 0.025


def test_tiny_classes_beside_large_ones(benchmark, embeddings, data_name, record):
    def one_draw(seed):
        classes = [rows for rows in shuffled_rows(embeddings, seed) if len(rows) > 120][:20]
        learner = learn_classes([rows[: 5 if c < 5 else 100] for c, rows in enumerate(classes)])
        return learner.decide(np.concatenate([rows[5:] for rows in classes[:5]])).is_novel.mean()

    flagged = benchmark.pedantic(lambda: [*map(one_draw, DRAWS)])
    record_shares(record, f"{data_name}, 5 classes of 5 rows beside 15 of 100", flagged)
    assert np.mean(flagged) < 0.12


def test_classes_discovered_in_small_batches(benchmark, embeddings, data_name, record):
    """The figure is for the test rows of the classes that the trickle finds."""

    def one_order(seed):
        data, learner = OrderedClasses.shuffled(embeddings, seed), uf.Learner(backbone=None)
        stream = streams.feed_stream(learner, data, "Trickle", seed)
        x, y = concatenate_classes(data.test[: stream.n_classes])
        labels, _, is_novel = learner.decide(x)
        return is_novel[np.isin(y, streams.found_classes(labels, y, stream.n_known))].mean()

    flagged = benchmark.pedantic(lambda: [*map(one_order, DRAWS[:10])])
    record_shares(record, f"{data_name}, classes discovered in the trickle", flagged)
    assert np.mean(flagged) < 0.1


@pytest.mark.parametrize("n_rows", [30, 60, None])
def test_the_nearest_rows(benchmark, embeddings, data_name, record, n_rows):
    """Compares `predict` with the same call by the means alone, on true labels."""
    data = OrderedClasses.shuffled(embeddings, 0)
    x, y = concatenate_classes(data.test)
    state = snapshot_of(learn_classes([rows[:n_rows] for rows in data.train])).state

    def measure(state):
        call = functools.partial(scoring.predict, state, open_source(x), None)
        right = (call().numpy() == y).mean()
        return right, min(timeit.repeat(call, timer=time.process_time, number=1, repeat=9))

    right, seconds = benchmark.pedantic(measure, [state])
    right_before, seconds_before = measure(replace(state, keeps_old_answers=True))
    values = {
        "Accuracy by the means": round(right_before, 3),
        "With the nearest rows": round(right, 3),
        "Time, as a multiple": round(seconds / seconds_before, 1),
    }
    record("The nearest rows", f"{data_name}, {n_rows or 'all'} rows a class", values=values)
    assert right > right_before - 0.005
