"""Reading the features and feature maps of a model that only returns logits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors.core.models import Model, call_model, owner_of, uncompiled
from ucl_fast.detectors.core.pooling import doubt_the_channel_axis, pooled


class TappedModel(nn.Module):
    """A classifier whose features are what goes into `head`.

    With no head given, the first pass looks for an `nn.Linear` that gives the model's output. It
    also looks for an average pooling that gives the features, and so takes their maps.
    """

    def __init__(self, model: Model, head: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.head = model, head
        self.pooling: nn.Module | None = None
        self._has_looked = False

    def forward(self, x: Tensor) -> Tensor:
        return call_model(self.model, x)

    def outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features, with no columns if there is no head; and the logits."""
        if not self._has_looked:
            self._look(x[:2].clone())
        with _listening([self.head] if self.head is not None else []) as calls:
            logits = self(x.clone())
        if self.head is None:
            return logits[:, :0], logits
        features = calls[-1][1]
        if isinstance(self.head, nn.Linear):  # which reads the last axis
            return pooled(features, -1), logits
        doubt_the_channel_axis(features, "give a head whose input is (n, d)", x)
        return pooled(features, 1), logits

    def features(self, x: Tensor) -> Tensor:
        return self.outputs(x)[0]

    def maps(self, x: Tensor) -> Tensor:
        assert self.pooling is not None
        with _listening([self.pooling]) as calls:
            self(x.clone())
        return calls[-1][1]

    def _look(self, x: Tensor) -> None:
        owner = owner_of(self.model)
        kinds = nn.Linear, nn.AdaptiveAvgPool2d, nn.AvgPool2d
        watched = [
            m for m in (owner.modules() if owner is not None else ()) if isinstance(m, kinds)
        ]
        with _listening(watched + [self.head] * (self.head is not None)) as calls:
            logits = self(x)
        if logits.ndim != 2:
            raise ValueError(f"the model gave shape {tuple(logits.shape)}; expected (n, classes)")
        if self.head is None:
            last = [m for m, _, out in calls if isinstance(m, nn.Linear) and _same(out, logits)]
            self.head = last[-1] if last else None
        features = [given for module, given, _ in calls if module is self.head]
        if self.head is not None and not features:
            raise ValueError("the model never called head; expected its last layer, as model.fc")
        for module, given, out in calls if features else ():
            is_mean = given.ndim == 4 and _same(given.mean((2, 3)), features[-1])
            if is_mean and _same(out.flatten(1), features[-1]):
                self.pooling = module
        self._has_looked = True


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), 1e-3, 1e-6)


@contextlib.contextmanager
def _listening(modules: list[Any]) -> Iterator[list[tuple[nn.Module, Tensor, Tensor]]]:
    """Each call of these modules, with its input and its output."""
    calls = []

    def note(module: nn.Module, arguments: tuple[Any, ...], keywords: Any, output: Any) -> None:
        calls.append((module, (*arguments, *keywords.values())[0], output))

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(uncompiled())
        for module in modules:
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        yield calls
