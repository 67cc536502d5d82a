"""One graph a step. Without a GPU, a stand-in for the graph shows what is captured and freed."""

import contextlib
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import small_learner, task
from packaging.version import Version

import ucl_fast as uf
from ucl_fast.training import cuda_graph
from ucl_fast.training.schedule import Training

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def graphs(monkeypatch):
    """For each graph: a weak reference, the operators that it captured, and its replays."""
    made = []

    class Graph:
        def __init__(self):
            self.record = {"graph": weakref.ref(self), "captured": set(), "replays": 0}
            made.append(self.record)

        def register_generator_state(self, generator):
            self.record["generator"] = generator

        def replay(self):
            self.record["replays"] += 1

    @contextlib.contextmanager
    def capture(graph, stream):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            yield
        graph.record["captured"] = {event.name for event in profiler.events()}

    cuda = mock.MagicMock(CUDAGraph=Graph, graph=capture)
    monkeypatch.setattr("ucl_fast.training.cuda_graph.torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr(Training, "check_place", lambda *_: None)
    gc.disable()
    yield made
    gc.enable()


def test_a_step_is_one_graph_which_is_freed_with_its_task(shapes, graphs):
    learner, steps = small_learner(cuda_graph=True, epochs=2, device="cpu"), []
    for classes in ([0, 1, 2], [3, 4]):
        learner.learn(*task(shapes, classes), progress=lambda _, total: steps.append(total))
        assert graphs[-1]["graph"]() is None and graphs[-1]["replays"] == steps[-1] - 3
    assert len(graphs) == 2
    parts = {"aten::randint", "aten::convolution_backward", "aten::_fused_sgd_"}
    assert parts <= graphs[1]["captured"]


@pytest.mark.parametrize("is_needed", [False, True])
def test_the_generator_is_registered_only_where_torch_needs_that(graphs, monkeypatch, is_needed):
    assert (Version(torch.__version__).release < (2, 14)) == cuda_graph._REGISTERS_GENERATORS
    monkeypatch.setattr(cuda_graph, "_REGISTERS_GENERATORS", is_needed)
    cuda_graph.GraphedStep(torch.Generator())
    assert ("generator" in graphs[0]) == is_needed


def test_a_users_augmentation_stays_outside_the_graph(shapes, graphs):
    calls = []
    learner = small_learner(
        cuda_graph=True, epochs=2, device="cpu", augment=lambda x, _: calls.append(1) or x
    )
    learner.learn(*task(shapes, [0, 1, 2]))
    assert len(calls) == graphs[0]["replays"] + 3 == 10


@needs_gpu
@pytest.mark.parametrize("method", ["distill", "lucir", "refine"])
def test_replays_on_the_gpu_follow_the_eager_steps_and_repeat(shapes, method):
    def losses(**options):
        learner = uf.Learner(method=method, epochs=3, batch_size=16, lr=1e-4, memory=60, **options)
        return [learner.learn(*task(shapes, classes)).losses for classes in ([0, 1, 2], [3, 4])]

    np.testing.assert_allclose(losses(cuda_graph=True), losses(), rtol=0.02)
    both = {"cuda_graph": True, "mixed_precision": True}
    assert losses(**both) == losses(**both)
