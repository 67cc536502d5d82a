"""Checks that both ranks of `torchrun --nproc-per-node 2` make together, beside a shapes.npz."""

import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import blobs, same_state, small_backbone, small_learner, snapshot, task

import ucl_fast as uf
from ucl_fast.discovery import graph
from ucl_fast.experiment import checkpoint
from ucl_fast.models import network

dist.init_process_group("gloo")
GROUP, RANK = dist.group.WORLD, dist.get_rank()
SHAPES = dict(np.load("shapes.npz"))


def same_on_both(value):
    both = [None, None]
    dist.all_gather_object(both, value)
    return same_state(*both) if isinstance(value, dict) else both[0] == both[1]


def check_kmeans_against_one_process(x, cut, k, weights=None, **options):
    own = slice(cut) if RANK == 0 else slice(cut, None)
    whole = uf.kmeans(x, k, sample_weight=weights, **options)
    own_weights = None if weights is None else weights[own]
    part = uf.kmeans(x[own], k, sample_weight=own_weights, process_group=GROUP, **options)
    assert part.labels.tolist() == whole.labels[own].tolist() and part.n_iter == whole.n_iter
    np.testing.assert_allclose(part.centroids, whole.centroids, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(part.inertia, whole.inertia, rtol=1e-6)


def check_kmeans():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 5)).astype(np.float32)
    for cut in (0, 1, 150, 400):
        check_kmeans_against_one_process(x, cut, 7, init=x[:7])
    check_kmeans_against_one_process(x, 150, 4, n_init=2)
    check_kmeans_against_one_process(x, 150, 4, init=x[:4], metric="cosine", max_iter=3)
    check_kmeans_against_one_process(x, 90, 4, rng.integers(3, size=400), init=x[:4], tol=0)
    column = np.array([[10.0], [11], [20], [21]])
    check_kmeans_against_one_process(column, 1, 3, init=[[10.5], [20.5], [1000]])  # one is empty

    random = uf.kmeans(column[: 3 * RANK], 3, init="random", seed=None, process_group=GROUP)
    assert sorted(random.centroids[:, 0]) == [10, 11, 20] and same_on_both(
        random.centroids.tolist()
    )
    for points, k, message in [
        (x * (np.nan if RANK else 1), 2, "on rank 1, points has NaN"),
        (x[:, RANK:], 2, "ranks 0 and 1 differ"),
        (x, 2 + RANK, "ranks 0 and 1 differ"),
        (x[:2], 5, "at most the 4 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            uf.kmeans(points, k, process_group=GROUP)


def check_the_work_is_shared():
    """With no batch norm and no dropout, two halves of a batch give the whole one's gradient."""
    weights, images = [], []
    for group in (None, GROUP):
        backbone, seen = small_backbone(), []
        del backbone[4], backbone[1]
        backbone.register_forward_hook(lambda _, x, out, seen=seen: seen.append(len(out)))
        learner = small_learner(backbone=backbone, epochs=2, process_group=group)
        learner.learn(*task(SHAPES, [0, 1]))
        learner.learn(task(SHAPES, [2, 3])[0], n_classes=2)
        weights.append(snapshot(learner))
        images.append(sum(seen))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    assert same_on_both(weights[1]) and images[1] < 0.55 * images[0]


def check_a_run_resumes():
    def run(out, progress=None):
        learner = small_learner(method="lucir", epochs=3, process_group=GROUP)
        results = uf.run(learner, SHAPES, step_size=2, out=out, progress=progress)
        assert same_on_both(snapshot(learner)) and same_on_both(str(results["average"]))

    def stop(task, done, total):
        if (task, done) == (2, total - 1):
            raise KeyboardInterrupt

    run("alone")
    with pytest.raises(KeyboardInterrupt):
        run("resumed", stop)
    run("resumed")
    with pytest.raises(FileExistsError, match="another"):
        uf.run(small_learner(process_group=GROUP), SHAPES, step_size=2, out="alone")


def check_discovery():
    learner = uf.Learner(backbone=None, process_group=GROUP)
    learner.learn(*blobs(range(5), 80))
    assert learner.observe(blobs([7], 40)[0]).new_classes == [5] and same_on_both(snapshot(learner))


def check_observing_is_shared():
    backbone, seen, searched = small_backbone(), [], []
    backbone.register_forward_hook(lambda _, x, out: seen.append(len(out)))
    learner = small_learner(
        backbone=backbone, method="prototypes", holdout=0.25, process_group=GROUP
    )
    learner.learn(*task(SHAPES, [0, 1, 2, 3]))
    search, alone = graph.neighbours, learner.discover(task(SHAPES, [4, 5])[0])
    graph.neighbours = lambda x, *a, **k: searched.append(len(x)) or search(x, *a, **k)
    seen.clear()
    assert learner.observe(task(SHAPES, [4, 5])[0]).members == alone.members != {}
    assert sum(seen) == 24 and searched == [(48 + 60) // 2]
    graph.neighbours = search


def check_a_discovery_that_outlasts_the_time_out():
    learner = uf.Learner(backbone=None, process_group=dist.new_group(timeout=timedelta(seconds=4)))
    learner.learn(*blobs(range(5), 80))
    waits = [6]

    def dawdle(done, total):  # in the grouping, which the first rank does alone
        if RANK == 0 and done > 0.85 * total and waits:
            time.sleep(waits.pop())

    found = learner.observe(blobs([7], 40)[0], progress=dawdle)
    assert RANK or not waits
    assert found.new_classes == [5] and same_on_both(snapshot(learner))


checkpoint.INTERVAL, network.INFERENCE_BATCH = 0, 8
checkpoint.write_report = lambda *_: None
check_kmeans()
check_the_work_is_shared()
check_a_run_resumes()
check_discovery()
check_observing_is_shared()
check_a_discovery_that_outlasts_the_time_out()
dist.destroy_process_group()
print("all checks passed")
