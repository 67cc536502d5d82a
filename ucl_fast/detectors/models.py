"""Calling a user's model without changing it."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Model: TypeAlias = Callable[[Tensor], Tensor]


def owner_of(model: object) -> nn.Module | None:
    """The module itself, or the one that a bound method such as `model.features` belongs to."""
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def device_of(model: object) -> torch.device | None:
    if (owner := owner_of(model)) is not None:
        for tensors in (owner.parameters(), owner.buffers()):
            for tensor in tensors:
                return tensor.device
    return None


def _named_modules(function: object) -> list[nn.Module]:
    values: list[object] = []
    if isinstance(function, functools.partial):
        values = [function.func, *function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        values = [*names.nonlocals.values(), *names.globals.values()]
    return [owner for owner in map(owner_of, values) if owner is not None]


@contextlib.contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Runs the model's modules in evaluation mode, and then gives each its own mode back."""
    switched: list[nn.Module] = []
    hook = None

    def switch(modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if getattr(module, "training", False):
                module.training = False
                switched.append(module)

    if (owner := owner_of(model)) is not None:
        switch(owner.modules())
    elif not torch.compiler.is_compiling():
        # A plain function: switch the modules that it names, and others as this thread calls them.
        for named in _named_modules(model):
            switch(named.modules())
        thread = threading.get_ident()

        def on_call(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                switch([module])

        hook = nn.modules.module.register_module_forward_pre_hook(on_call)
    try:
        yield
    finally:
        if hook is not None:
            hook.remove()
        for module in switched:
            module.training = True


def call_model(model: Model, x: Tensor) -> Tensor:
    with evaluating(model):
        output = model(x)
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the model returned a {type(output).__name__}; expected a tensor, so wrap it in a "
            "function that picks the logits or the features"
        )
    return output
