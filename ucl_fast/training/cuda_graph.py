"""Replays a training step as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP = 3  # cuDNN, Triton and SGD set themselves up in the first calls, which are not captured
# From 2.14 on, a graph finds the generators that its capture draws from, and registering one warns.
_REGISTERS_GENERATORS = torch.__version__ < (2, 14)  # type: ignore[operator]


class GraphedStep:
    """Runs a training step eagerly a few times, then captures it and replays the capture.

    Every batch must have one shape. The step is passed to each call and not stored, because its
    owner holds this object. In such a cycle the garbage collector could free the graph at any time,
    and during another capture that is a CUDA error.
    """

    def __init__(self, generator: torch.Generator) -> None:
        """Prepares a graph whose replays each draw new numbers from `generator`."""
        self._calls = 0
        self._stream = torch.cuda.Stream(generator.device)
        self._graph = torch.cuda.CUDAGraph()
        if _REGISTERS_GENERATORS:
            self._graph.register_generator_state(generator)

    def __call__(self, step: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        self._calls += 1
        with torch.cuda.device(tensors[0].device):
            if self._calls <= _WARM_UP:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    loss = step(*tensors)
                torch.cuda.current_stream().wait_stream(self._stream)
                return loss
            if self._calls == _WARM_UP + 1:
                self._inputs = [tensor.clone() for tensor in tensors]
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._loss = step(*self._inputs)
            for held, tensor in zip(self._inputs, tensors, strict=True):
                held.copy_(tensor)
            self._graph.replay()
            return self._loss
