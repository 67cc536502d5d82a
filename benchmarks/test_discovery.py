"""Measures how well the defaults learn without labels, on the `--embeddings` file.

The cases are named after that file. The defaults were chosen on the class orders 1 and 4, and
checked on small batches of the orders 5 to 14.
"""

import functools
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
    learn_classes,
    run_stream,
)

import ucl_fast as uf
from ucl_fast.data.datasets import load_dataset

ORDERS = streams.REPORTED_ORDERS
pytestmark = pytest.mark.large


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


def run_orders(embeddings, name, make_learner):
    """Returns the outcome of the stream in each reported order."""
    return [
        run_stream(make_learner(), OrderedClasses.shuffled(embeddings, seed), name, seed)
        for seed in ORDERS
    ]


@pytest.mark.parametrize("name", STREAMS)
def test_stream(benchmark, embeddings, data_name, record, note, name):
    """The peers keep no pool, so they do not run on the trickle."""
    ours = benchmark.pedantic(run_orders, [embeddings, name, lambda: uf.Learner(backbone=None)])
    record("Streams", f"{data_name}, {name}, ours", values=mean_values(ours))
    theirs = []
    if not (peers := installed_clusterers()):
        note(f"{name}: neither EVoC nor UMAP is installed.")
    for peer, cluster in peers.items() if name != "Trickle" else ():
        theirs.append(run_orders(embeddings, name, functools.partial(PeerLearner, cluster)))
        record("Streams", f"{data_name}, {name}, {peer}", values=mean_values(theirs[-1]))
    labelled = [
        streams.run_stream_with_labels(OrderedClasses.shuffled(embeddings, seed), name, seed)
        for seed in ORDERS
    ]
    record("Streams", f"{data_name}, {name}, true labels", values=mean_values(labelled))
    assert all(outcome.found > 0 for outcome in ours)
    assert all(np.mean(ours, 0)[0] > np.mean(outcomes, 0)[0] - 0.02 for outcomes in theirs)


def test_needles_on_the_watch_list(benchmark, embeddings, data_name, record):
    """A group shows a needle if it has over half of its rows, and is over half made of them.

    A watched group is false unless it is over half made of one needle.
    """

    def one_order(seed):
        data = OrderedClasses.shuffled(embeddings, seed)
        stream, (start, (x, y)) = streams.draw_batches(data, "Needles", seed)
        (learner := uf.Learner(backbone=None)).learn(*start)
        found = learner.discover(x)
        classes = dict(zip(found.rows.tolist(), y, strict=True))

        def count(groups):
            tallies = [np.bincount([classes[row] for row in group.rows]) for group in groups]
            pure = [t for t in tallies if t.argmax() >= stream.n_known and 2 * t.max() > t.sum()]
            return sum(2 * t.max() > (y == t.argmax()).sum() for t in pure), len(groups) - len(pure)

        return count(found.groups.values())[0], *count(found.watch)

    proposed, watched, false = np.mean(benchmark.pedantic(lambda: [*map(one_order, ORDERS)]), 0)
    values = {"Proposed": proposed, "Watched": watched, "False watched groups": false}
    record("Needles", data_name, values={name: round(n, 1) for name, n in values.items()})
    assert proposed + watched >= 5 and false <= 2


def test_the_cost_to_labelled_classes(benchmark, embeddings, data_name, record):
    """Twelve classes are known, and a batch brings twelve more. Each has 30 rows."""

    def one_order(seed):
        data = OrderedClasses.shuffled(embeddings, seed)
        learner = learn_classes([rows[:30] for rows in data.train[:12]])
        x, y = concatenate_classes(data.test[:12])
        was_right = learner.predict(x) == y
        learner.observe(np.concatenate([rows[:30] for rows in data.train[12:24]]))
        losses = np.bincount(y, 1.0 * was_right - (learner.predict(x) == y)) / np.bincount(y)
        return 100 * losses.mean(), 100 * losses.max()

    mean, worst = np.array(benchmark.pedantic(lambda: [*map(one_order, range(20, 40))])).T
    values = {"Mean": mean.mean(), "Worst class, median": np.median(worst), "Worst": worst.max()}
    record(
        "The cost to labelled classes",
        data_name,
        values={k: round(v, 1) for k, v in values.items()},
    )
    assert mean.mean() < 10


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
