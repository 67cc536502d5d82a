"""Long random sequences of changes are checked against a plain record of each row's class.

One learner is also saved, loaded, interrupted and shared with a second thread. Its twin is left in
peace, and the two must have the same bits.
"""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import blobs, interrupted, same_state, snapshot

import ucl_fast as uf
from ucl_fast.learner.state.ledger import hash_rows

X, BLOB = blobs(range(12), 40)
ROW = {key: row for row, key in enumerate(hash_rows(torch.from_numpy(X)).tolist())}
POOL, JUNK, REJECTED = "pool", "junk", "rejected"
DEPTH = 4


class Plain:
    """This records each row's class or status, and each class's name."""

    def __init__(self):
        self.of, self.names = {}, {}

    @property
    def classes(self):
        return sorted({label for label in self.of.values() if isinstance(label, int)})

    def rows(self, *labels):
        return [row for row, label in self.of.items() if label in labels]

    def put(self, rows, labels):
        self.of |= dict(zip(rows, np.broadcast_to(labels, len(rows)).tolist(), strict=True))

    def pool(self, rows):
        self.of = dict.fromkeys(rows, POOL) | self.of

    def seen(self):
        return self.of, {c: name for c, name in self.names.items() if c in self.classes}


def seen(learner):
    records = learner.records()
    assert records.row.is_unique
    labels = records.label.astype(object).where(records.label >= 0, records.status)
    return dict(zip(map(ROW.get, records.row), labels, strict=True)), learner.names


def some_rows(draw, count):
    """Returns rows of one blob, which the learner may hold already."""
    return draw.sample(np.flatnonzero(draw.randrange(12) == BLOB).tolist(), count)


# Each of these draws a call that is valid now, and returns it with what it should do to `plain`.


def learn_by_id(draw, plain):
    rows, label = some_rows(draw, 6), draw.choice(plain.classes)
    return lambda learner: learner.learn(X[rows], label), lambda _: plain.put(rows, label)


def learn_by_name(draw, plain):
    rows, name = some_rows(draw, 8), draw.choice(["1", "2", "007", "junk", "cat"])
    known = {text: label for label, text in plain.seen()[1].items()}

    def expect(learned):
        label = known[name] if name in known else learned.classes[0]
        plain.put(rows, label)
        plain.names[label] = name

    return lambda learner: learner.learn(X[rows], [name] * 8), expect


def learn_by_count(draw, plain):
    rows = draw.sample([r for r in range(len(X)) if not isinstance(plain.of.get(r), int)], 12)

    def expect(learned):
        assert len({*learned.labels} - {*plain.classes}) == 2
        plain.put(rows, learned.labels)

    return lambda learner: learner.learn(X[rows], n_classes=2), expect


def observe(draw, plain):
    rows = some_rows(draw, 20)

    def expect(found):
        plain.pool(rows)
        for label, group in found.groups.items():
            plain.put([ROW[key] for key in group.rows if plain.of[ROW[key]] == POOL], label)

    return lambda learner: learner.observe(X[rows], accept=0.5, min_size=8), expect


def accept(draw, plain):
    rows, label = some_rows(draw, 5), draw.choice(plain.classes)

    def call(learner):
        found = learner.discover(X[rows], accept=0.5, min_size=500)
        return learner.accept(found, labels=[label, label, uf.JUNK, -1, -1])

    def expect(_):
        plain.put(rows[:2], label), plain.put(rows[2:3], JUNK), plain.pool(rows)

    return call, expect


def reject(draw, plain):
    rows = some_rows(draw, 20)

    def call(learner):
        found = learner.discover(X[rows], accept=0.5, min_size=8)
        learner.reject(found, found.new_classes)
        return found

    def expect(found):
        plain.pool(rows)
        plain.put([ROW[key] for group in found.groups.values() for key in group.rows], REJECTED)

    return call, expect


def move(draw, plain):
    rows, label = plain.rows(draw.choice(plain.classes)), draw.choice(plain.classes)
    rows = rows if draw.random() < 0.3 and len(plain.classes) > 3 else rows[:3]
    return lambda learner: learner.move(X[rows], label), lambda _: plain.put(rows, label)


def remove(draw, plain):
    rows = draw.sample(sorted(plain.of), 4)
    return lambda learner: learner.remove(X[rows]), lambda _: [*map(plain.of.pop, rows)]


def junk(draw, plain):
    rows = some_rows(draw, 3)
    return lambda learner: learner.remove(X[rows], junk=True), lambda _: plain.put(rows, JUNK)


def rename(draw, plain):
    label, name = draw.choice(plain.classes), str(draw.randrange(10**9))
    return lambda learner: learner.rename(label, name), lambda _: plain.names.update({label: name})


def merge(draw, plain):
    kept, gone = draw.sample(plain.classes, 2)

    def expect(_):
        plain.put(plain.rows(gone), kept)
        if gone in plain.names:
            plain.names.setdefault(kept, plain.names.pop(gone))

    return lambda learner: learner.merge(kept, gone), expect


def drop(draw, plain):
    label = draw.choice(plain.classes)
    return lambda learner: learner.drop(label), lambda _: [*map(plain.of.pop, plain.rows(label))]


def split(draw, plain):
    label = max(plain.classes, key=lambda label: len(plain.rows(label)))

    def call(learner):
        (new,) = learner.split(label).classes
        return new, [row for row, to in seen(learner)[0].items() if to == new]

    def expect(result):
        assert {*result[1]} < {*plain.rows(label)}
        plain.put(result[1], result[0])

    return call, expect


def two_as_one(draw, plain):
    parts = rename(draw, plain), remove(draw, plain)

    def call(learner):
        with learner.one_change("two calls"):
            return [part(learner) for part, _ in parts]

    return call, lambda results: [e(result) for (_, e), result in zip(parts, results, strict=True)]


GROWING = [learn_by_id, learn_by_name, learn_by_count, observe, accept, reject, split]
CHANGES = [*GROWING, move, remove, junk, rename, merge, drop, two_as_one]


def beside_a_reader(call, learner, states, threads):
    """The reader must see one of the states."""
    running = threads.submit(call, learner)
    while not running.done():
        assert seen_at_once(learner) in states
    running.result()


def seen_at_once(learner):
    return learner.records().drop(columns="file").to_dict("list")


@pytest.mark.filterwarnings("ignore:only .* held out")
@pytest.mark.parametrize(
    ("seed", "method"), [(0, "prototypes"), (1, "prototypes"), (2, "lucir"), (3, "distill")]
)
def test_a_learner_agrees_with_the_plain_record(tmp_path, seed, method):
    draw, plain, pasts = random.Random(seed), Plain(), []
    twin = uf.Learner(backbone=None, method=method, epochs=1, holdout=0.25, undo_depth=DEPTH)
    twin.learn(X[:160], BLOB[:160])
    twin.clear_history()
    plain.put(range(160), BLOB[:160])
    learner, used = copy.deepcopy(twin), set()
    with ThreadPoolExecutor(2) as threads:
        for _ in range(120):
            before, was, choice = seen_at_once(twin), copy.deepcopy(plain), draw.random()
            latest = twin._engine.snapshot
            if choice < 0.15 and pasts:
                call, plain = uf.Learner.undo, pasts.pop()
                call(twin)
            elif choice < 0.18:
                call, pasts = uf.Learner.clear_history, []
                call(twin)
            else:
                change = draw.choice(CHANGES if len(plain.classes) > 3 else GROWING)
                call, expect = change(draw, plain)
                expect(call(twin))
                used.add(change)
                pasts = pasts if twin._engine.snapshot is latest else [*pasts, was][-DEPTH:]
            disturb(draw, call, learner, [before, seen_at_once(twin)], threads)
            if draw.random() < 0.3:
                interrupted(lambda: learner.save(tmp_path), draw.randrange(1500))  # noqa: B023
                learner.save(tmp_path)
                learner = uf.Learner.load(tmp_path)
            assert seen(learner) == plain.seen() and len(learner.history) == len(pasts)
            assert sorted({*learner.classes}) == plain.classes
            assert same_state(snapshot(learner), snapshot(twin))
    assert used == {*CHANGES}


def disturb(draw, call, learner, states, threads):
    """Makes the call: plainly, beside a reader, beside a writer, or after an interrupt."""
    way, latest = draw.randrange(4), learner._engine.snapshot
    if way == 0:
        call(learner)
    elif way == 1:
        beside_a_reader(call, learner, states, threads)
    elif way == 2:
        failing = threads.submit(change_and_fail, learner)
        call(learner)
        assert isinstance(failing.exception(), ZeroDivisionError)
    else:
        interrupted(lambda: call(learner), int(2 ** draw.uniform(0, 11)))
        assert seen_at_once(learner) in states
        if learner._engine.snapshot is latest:
            call(learner)


def change_and_fail(learner):
    with learner.one_change("taken back"):
        learner.learn(X[:9] + 1, "never seen")
        raise ZeroDivisionError
