"""Replays a forward and backward pass as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP = 3  # cuDNN and cuBLAS set themselves up in the first calls, which must not be captured


class Replayed:
    """Wraps a function of (images, targets) that clears the gradients, fills them, and returns the
    loss. Every batch must have one shape. A replay fills the same gradient tensors again.
    """

    def __init__(self, backward: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._backward = backward
        self._calls = 0
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self, x: Tensor, targets: Tensor) -> Tensor:
        self._calls += 1
        with torch.cuda.device(x.device):
            if self._calls == 1:
                self._stream = torch.cuda.Stream()
            if self._calls <= _WARM_UP:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    loss = self._backward(x, targets)
                torch.cuda.current_stream().wait_stream(self._stream)
                return loss
            if self._calls == _WARM_UP + 1:
                self._x, self._targets = x.clone(), targets.clone()
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._loss = self._backward(self._x, self._targets)
            self._x.copy_(x)
            self._targets.copy_(targets)
            self._graph.replay()
            return self._loss
