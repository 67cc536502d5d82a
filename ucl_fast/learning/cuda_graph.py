"""Replays a training step as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP = 3  # cuDNN, Triton and SGD set themselves up in the first calls, which are not captured


class Replayed:
    """Runs a function of (images, targets) that returns the loss. Every batch has one shape.

    It holds no reference to the function, whose owner holds this. In such a cycle the graph would
    be freed by the garbage collector at any time, and during another capture that is a CUDA error.
    """

    def __init__(self, generator: torch.Generator) -> None:
        """The function draws from `generator`, anew at each replay."""
        self._calls = 0
        self._stream = torch.cuda.Stream(generator.device)
        self._graph = torch.cuda.CUDAGraph()
        self._graph.register_generator_state(generator)

    def __call__(self, step: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
        self._calls += 1
        with torch.cuda.device(x.device):
            if self._calls <= _WARM_UP:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    loss = step(x, y)
                torch.cuda.current_stream().wait_stream(self._stream)
                return loss
            if self._calls == _WARM_UP + 1:
                self._x, self._y = x.clone(), y.clone()
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._loss = step(self._x, self._y)
            self._x.copy_(x)
            self._y.copy_(y)
            self._graph.replay()
            return self._loss
