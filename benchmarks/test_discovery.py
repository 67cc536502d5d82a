"""Measures how well the defaults learn without labels, on the `--embeddings` file.

The cases are named after that file. The defaults were chosen on the class orders 1 and 4 to 11.
"""

import time

import numpy as np
import pytest
import streams
from discovery_peers import PeerLearner, installed_clusterers
from scipy.optimize import linear_sum_assignment
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.cluster import contingency_matrix
from streams import (
    STREAMS,
    OrderedClasses,
    PlainLearner,
    accuracy,
    concatenate_classes,
    count_false_proposals,
    run_stream,
)

import ucl_fast as uf
from ucl_fast.data.datasets import load_dataset

ORDERS = (1993, 2, 3)
pytestmark = pytest.mark.large


def learn_classes(rows):
    """Returns a learner that knows each array of rows as one class."""
    learner = uf.Learner(backbone=None)
    learner.learn(*concatenate_classes(rows))
    return learner


@pytest.fixture
def data_name(pytestconfig, embeddings):
    return pytestconfig.getoption("--embeddings").stem


def mean_values(outcomes):
    """Returns the table's columns for the mean of these outcomes."""
    right, found, wrong = np.mean(outcomes, axis=0)
    return {"Accuracy": round(right, 3), "Found": round(found, 2), "Wrong": round(wrong, 2)}


def test_the_papers_protocol(benchmark, embeddings, data_name, record):
    def measure(make):
        figures = [
            streams.run_papers_protocol(make(), OrderedClasses.shuffled(embeddings, o))
            for o in ORDERS
        ]
        return np.mean(figures, axis=0)

    ours, plain = (
        benchmark.pedantic(measure, [lambda: uf.Learner(backbone=None)]),
        measure(PlainLearner),
    )
    for learner, (right, auroc) in {"ours": ours, "the baseline": plain}.items():
        values = {"Final accuracy": round(right, 3), "Mean AUROC": round(auroc, 3)}
        record("The paper's protocol on embeddings", f"{data_name}, {learner}", values=values)
    assert (ours > plain).all()


@pytest.mark.parametrize("name", STREAMS)
def test_stream(benchmark, embeddings, data_name, record, name):
    """The learner must beat one that never learns a new class."""

    def one_order(seed):
        return run_stream(
            uf.Learner(backbone=None), OrderedClasses.shuffled(embeddings, seed), name, seed
        )

    outcomes = benchmark.pedantic(lambda: [*map(one_order, ORDERS)])
    record("Streams", f"{data_name}, {name}", values=mean_values(outcomes))
    data = OrderedClasses.shuffled(embeddings, ORDERS[0])
    stream, (start, *_) = streams.draw_batches(data, name, ORDERS[0])
    x, y = concatenate_classes(data.test[: stream.n_classes])
    never_learning = np.zeros_like(y)
    if stream.n_known:
        (learner := uf.Learner(backbone=None)).learn(*start)
        never_learning = learner.predict(x)
    assert outcomes[0].accuracy > uf.matched_accuracy(never_learning, y)


@pytest.mark.parametrize("name", [name for name in STREAMS if name != "Trickle"])
def test_peers(benchmark, embeddings, data_name, record, note, name):
    """Runs on the first class order only, since UMAP is slow."""
    data, peers = OrderedClasses.shuffled(embeddings, ORDERS[0]), installed_clusterers()
    ours = benchmark.pedantic(run_stream, [uf.Learner(backbone=None), data, name, ORDERS[0]])
    theirs = {
        peer: run_stream(PeerLearner(cluster), data, name, ORDERS[0])
        for peer, cluster in peers.items()
    }
    for learner, outcome in {"ours": ours, **theirs}.items():
        case = f"{data_name}, {name}, {learner}"
        record("Streams beside other clusterers", case, values=mean_values([outcome]))
    if not peers:
        note(f"{name}: neither EVoC nor UMAP is installed.")
    assert all(ours.accuracy > outcome.accuracy - 0.02 for outcome in theirs.values())


def test_the_most_confident_proposals_are_the_purest(benchmark, embeddings, data_name, record):
    start, (x, y) = streams.draw_batches(
        OrderedClasses.shuffled(embeddings, ORDERS[0]), "Few known", ORDERS[0]
    )[1]
    (learner := uf.Learner(backbone=None)).learn(*start)
    found = benchmark.pedantic(learner.discover, [x])
    purity = [np.bincount(y[rows]).max() / len(rows) for rows in found.members.values()]
    thirds = [part.mean() for part in np.array_split(purity, 3)]
    columns = ["Most confident third", "Middle third", "Least confident third"]
    values = dict(zip(columns, np.round(thirds, 2), strict=True))
    record("Purity by confidence", data_name, values=values)
    assert thirds[0] > thirds[2]


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_nothing_new(benchmark, embeddings, data_name, record, share):
    def one_order(seed):
        data = OrderedClasses.shuffled(embeddings, seed)
        n_known = int(share * len(data.train))
        learner = learn_classes([rows[:100] for rows in data.train[:n_known]])
        return (
            *count_false_proposals(learner, concatenate_classes(data.test[:n_known])[0]),
            n_known,
        )

    whole, worst, known = zip(*benchmark.pedantic(lambda: [*map(one_order, ORDERS)]), strict=True)
    record(
        "Batches with nothing new",
        f"{data_name}, {share:.0%} of the classes known",
        values={"Proposed": sum(whole), "Proposed in the most novel 5%": sum(worst)},
    )
    assert sum(whole + worst) <= 0.02 * sum(known)


def test_200_batches_of_known_classes(benchmark, embeddings, data_name, record, tmp_path):
    data, rng = OrderedClasses.shuffled(embeddings, ORDERS[0]), np.random.default_rng(0)
    classes = [
        rng.permutation(np.concatenate(pair)) for pair in zip(*vars(data).values(), strict=True)
    ]
    learner = learn_classes([rows[:60] for rows in classes[:50]])
    sizes, seconds = [], []
    rest = rng.permutation(concatenate_classes([rows[60:] for rows in classes[:50]])[0])

    def all_batches():
        for batch in np.array_split(rest, 200):
            start = time.process_time()
            learner.observe(batch)
            learner.save(tmp_path)
            seconds.append(time.process_time() - start)
            sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*")) / 1e6)

    benchmark.pedantic(all_batches)
    size, took = (np.reshape(v, (4, 50)).mean(1).round(2).tolist() for v in (sizes, seconds))
    proposed = len(learner.classes) - 50
    for part in range(4):
        record(
            "200 batches of known classes",
            f"{data_name}, batches {50 * part + 1} to {50 * part + 50}",
            seconds={"A batch and its save": took[part]},
            values={"Folder, MB": round(size[part], 1), "Proposed in all 200": proposed},
        )
    assert proposed <= 1 and (len(rest) < 10_000 or size[3] < 1.1 * size[2])


def test_rows_added_to_known_classes(benchmark, embeddings, data_name, record):
    data = OrderedClasses.shuffled(embeddings, ORDERS[0])
    data = OrderedClasses(data.train[:30], data.test[:30])
    stepwise = learn_classes([rows[:20] for rows in data.train])
    for part in range(3):
        stepwise.learn(*concatenate_classes([rows[20 + part :: 3] for rows in data.train]))
    ours = accuracy(stepwise, data)
    whole = accuracy(benchmark.pedantic(learn_classes, [data.train]), data)
    values = {"In four calls": round(ours, 3), "In one call": round(whole, 3)}
    record("Rows added to known classes", data_name, values=values)
    assert ours > whole - 0.005


@pytest.mark.parametrize(("labelled", "n_shown"), [(False, 50), (True, 50), (True, 40)])
def test_around_a_classifier(benchmark, embeddings, data_name, record, labelled, n_shown):
    def one_order(seed):
        data = OrderedClasses.shuffled(embeddings, seed)
        model = LogisticRegression(C=0.01, max_iter=300)
        model.fit(*concatenate_classes([rows[:100] for rows in data.train[:50]]))
        names = [f"class {c}" for c in range(50)]
        learner = uf.Learner(classifier=model.predict_proba, class_names=names, backbone=None)
        x, y = concatenate_classes([rows[100:160] for rows in data.train[:n_shown]])
        learner.learn(x, y if labelled else None)
        batch = [rows[160:] for rows in data.train[:n_shown]] + [r[:100] for r in data.train[50:60]]
        found = learner.observe(concatenate_classes(batch)[0])
        (x, y), (new, new_y) = (
            concatenate_classes(data.test[:50]),
            concatenate_classes(data.test[50:60]),
        )
        before, after, later = model.predict(x), learner.predict(x), learner.predict(new)
        assert (after[after != before] >= 50).all()
        table = contingency_matrix(new_y[later >= 50], later[later >= 50])
        right = table[linear_sum_assignment(-table)].sum() / len(new_y)
        shares = [(a == b).mean() for a, b in ((before, y), (after, y), (after, before))]
        return len(found.new_classes), right, *shares

    means = np.mean(benchmark.pedantic(lambda: [*map(one_order, ORDERS)]), axis=0)
    proposed, on_new, before, after, unchanged = means
    record(
        "Around a classifier",
        f"{data_name}, {n_shown} classes shown {'with' if labelled else 'without'} labels",
        values={
            "Proposed": round(proposed, 1),
            "Accuracy on the new": round(on_new, 3),
            "On the known, before": round(before, 3),
            "On the known, after": round(after, 3),
            "Answers that stay, %": round(100 * unchanged, 1),
        },
    )


@pytest.mark.parametrize("method", ["distill", "refine"])
def test_digits_with_resnet32(benchmark, record, method):
    def one_order(seed):
        data = OrderedClasses.shuffled(vars(load_dataset("digits")), seed)
        learner = uf.Learner(method=method, augment=uf.CropFlip(flip=False))
        learner.learn(*concatenate_classes([rows[:100] for rows in data.train[:6]]))
        false = count_false_proposals(learner, concatenate_classes(data.test[:6])[0])
        found = learner.observe(
            concatenate_classes([rows[100:] for rows in data.train[:6]] + data.train[6:])[0]
        )
        return accuracy(learner, data), len(found.new_classes), sum(false)

    right, found, false = zip(*benchmark.pedantic(lambda: [*map(one_order, ORDERS)]), strict=True)
    values = {f"Proposed, order {seed}": n for seed, n in zip(ORDERS, found, strict=True)}
    values |= {"Mean accuracy": round(np.mean(right), 3), "Proposed with nothing new": sum(false)}
    record("Digits with a ResNet-32", f"`{method}`", values=values)
    assert np.mean(right) > 0.65  # The known classes alone give at most about 0.6.
