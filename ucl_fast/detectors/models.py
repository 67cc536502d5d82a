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


class _Switches:
    """Counts the calls that hold each module in evaluation mode. The last to end gives it back."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._holders: dict[int, int] = {}

    def hold(self, modules: Iterable[nn.Module], held: list[nn.Module]) -> None:
        with self._lock:
            for module in modules:
                if getattr(module, "training", False) or id(module) in self._holders:
                    self._holders[id(module)] = self._holders.get(id(module), 0) + 1
                    held.append(module)
                    module.training = False

    def release(self, held: list[nn.Module]) -> None:
        with self._lock:
            for module in held:
                self._holders[id(module)] -= 1
                if not self._holders[id(module)]:
                    del self._holders[id(module)]
                    module.training = True


_OF_ALL_THREADS = _Switches(threading.Lock())


@contextlib.contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Runs the model's modules in evaluation mode, and then gives each its own mode back.

    Several threads may do so with one model at once.
    """
    # A compiled graph has the mode built in, and torch.compile cannot trace a lock.
    is_compiling = torch.compiler.is_compiling()
    switches = _Switches(contextlib.nullcontext()) if is_compiling else _OF_ALL_THREADS
    switched: list[nn.Module] = []
    hook = None

    def switch(modules: Iterable[nn.Module]) -> None:
        switches.hold(modules, switched)

    if (owner := owner_of(model)) is not None:
        switch(owner.modules())
    elif not is_compiling:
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
        switches.release(switched)


def logits_in(output: Any) -> Any:
    return output if isinstance(output, Tensor) else getattr(output, "logits", output)


def call_model(model: Model, x: Tensor) -> Tensor:
    """Returns the model's output, or the `logits` of an object such as Hugging Face's give."""
    with evaluating(model):
        output = logits_in(model(x))
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the model returned a {type(output).__name__}; expected a tensor, or an object with "
            "logits, so wrap it in a function that picks the logits or the features"
        )
    return output
