"""Uses forward hooks to read the features and feature maps of a model that returns only logits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors.core.models import Model, call_model, owner_of, uncompiled
from ucl_fast.detectors.core.pooling import check_channel_axis, pool_features


class HookedModel(nn.Module):
    """Wraps a classifier, and takes the input of `head` as its features.

    With no head given, the first pass looks for an `nn.Linear` that gives the model's output. It
    also looks for an average pooling that gives the features, and takes its input as the maps.
    """

    def __init__(self, model: Model, head: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.head = model, head
        self.pooling: nn.Module | None = None
        self._has_found_layers = False

    def forward(self, x: Tensor) -> Tensor:
        return call_model(self.model, x)

    def outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the features and the logits. Without a head, the features have no columns."""
        if not self._has_found_layers:
            self._find_layers(x[:2].clone())
        with _record_calls([self.head] if self.head is not None else []) as calls:
            logits = self(x.clone())
        if self.head is None:
            return logits[:, :0], logits
        features = calls[-1][1]
        if isinstance(self.head, nn.Linear):  # A linear layer reads the last axis.
            return pool_features(features, -1), logits
        check_channel_axis(features, "give a head whose input is (n, d)", x)
        return pool_features(features, 1), logits

    def features(self, x: Tensor) -> Tensor:
        return self.outputs(x)[0]

    def maps(self, x: Tensor) -> Tensor:
        """Returns the feature maps that go into the pooling layer."""
        assert self.pooling is not None
        with _record_calls([self.pooling]) as calls:
            self(x.clone())
        return calls[-1][1]

    def _find_layers(self, x: Tensor) -> None:
        """Runs the model on `x` to find `head`, if none was given, and `pooling`."""
        owner = owner_of(self.model)
        kinds = nn.Linear, nn.AdaptiveAvgPool2d, nn.AvgPool2d
        modules = owner.modules() if owner is not None else ()
        watched: list[nn.Module] = [module for module in modules if isinstance(module, kinds)]
        if self.head is not None:
            watched.append(self.head)
        with _record_calls(watched) as calls:
            logits = self(x)
        if logits.ndim != 2:
            raise ValueError(f"the model gave shape {tuple(logits.shape)}; expected (n, classes)")
        if self.head is None:
            last = [
                m
                for m, _, output in calls
                if isinstance(m, nn.Linear) and _are_close(output, logits)
            ]
            self.head = last[-1] if last else None
        features = [input_ for module, input_, _ in calls if module is self.head]
        if self.head is not None and not features:
            raise ValueError("the model never called head; expected its last layer, as model.fc")
        for module, input_, output in calls if features else ():
            is_mean = input_.ndim == 4 and _are_close(input_.mean((2, 3)), features[-1])
            if is_mean and _are_close(output.flatten(1), features[-1]):
                self.pooling = module
        self._has_found_layers = True


def _are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), 1e-3, 1e-6)


@contextlib.contextmanager
def _record_calls(modules: list[Any]) -> Iterator[list[tuple[nn.Module, Tensor, Tensor]]]:
    """Yields a list that collects (module, input, output) for each call of these modules."""
    calls = []

    def record(module: nn.Module, arguments: tuple[Any, ...], keywords: Any, output: Any) -> None:
        calls.append((module, (*arguments, *keywords.values())[0], output))

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(uncompiled())
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        yield calls
