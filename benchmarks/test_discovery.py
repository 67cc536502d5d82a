"""How well the defaults learn without labels. They were chosen on the class order of seed 1."""

import numpy as np
import pytest
import streams
from streams import Data, Plain, accuracy, false_classes, joined

import ucl_fast as uf
from ucl_fast.data.datasets import load_dataset

ORDERS = (1993, 2, 3)
pytestmark = pytest.mark.large


def test_the_papers_protocol(benchmark, embeddings, note):
    def measure(make):
        figures = [streams.papers_protocol(make(), Data.ordered(embeddings, o)) for o in ORDERS]
        return np.mean(figures, axis=0)

    ours, plain = benchmark.pedantic(measure, [lambda: uf.Learner(backbone=None)]), measure(Plain)
    note(
        f"The paper's protocol: final accuracy {ours[0]:.3f} and AUROC {ours[1]:.3f}; the plain "
        f"baseline's {plain[0]:.3f} and {plain[1]:.3f}."
    )


def test_mixed_batches(benchmark, embeddings, note):
    def one_order(seed):
        data, ours, told = Data.ordered(embeddings, seed), uf.Learner(backbone=None), Plain()
        for learner in (ours, told):
            learner.learn(*joined([rows[:100] for rows in data.train[:50]]))
        for batch, is_new, count in streams.mixed_batches(data, seed):
            ours.observe(batch)
            told.learn(batch[is_new], n_classes=count)
        return accuracy(ours, data), accuracy(told, data), len(ours.classes) - 50

    ours, told, found = zip(*benchmark.pedantic(lambda: [*map(one_order, ORDERS)]), strict=True)
    note(
        f"Mixed batches: accuracy {np.mean(ours):.3f} with {found} of 50 classes found; the plain "
        f"baseline, told the new rows and the count, {np.mean(told):.3f}."
    )


@pytest.mark.parametrize("n_known", [10, 50, 100])
def test_nothing_new(benchmark, embeddings, note, n_known):
    def one_order(seed):
        data, learner = Data.ordered(embeddings, seed), uf.Learner(backbone=None)
        learner.learn(*joined([rows[:100] for rows in data.train[:n_known]]))
        return false_classes(learner, joined(data.test[:n_known])[0])

    whole, worst = zip(*benchmark.pedantic(lambda: [*map(one_order, ORDERS)]), strict=True)
    note(f"Nothing new, {n_known} classes known: {whole} proposed; in the most novel 5%, {worst}.")


@pytest.mark.parametrize("method", ["distill", "refine"])
def test_digits_with_resnet32(benchmark, note, method):
    def one_order(seed):
        data = Data.ordered(vars(load_dataset("digits")), seed)
        learner = uf.Learner(method=method, augment=uf.CropFlip(flip=False))
        learner.learn(*joined([rows[:100] for rows in data.train[:6]]))
        false = false_classes(learner, joined(data.test[:6])[0])
        found = learner.observe(joined([rows[100:] for rows in data.train[:6]] + data.train[6:])[0])
        return accuracy(learner, data), len(found.new_classes), sum(false)

    right, found, false = zip(*benchmark.pedantic(lambda: [*map(one_order, ORDERS)]), strict=True)
    note(
        f"Digits, {method}, 6 known: {found} of 4 classes found, and accuracy {np.mean(right):.3f} "
        f"over all 10; {false} proposed with nothing new."
    )
