"""Calling a user's model without changing it."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ucl_fast.ops.operators import is_transformed

Model: TypeAlias = Callable[[Tensor], Tensor]
_MOST_ITEMS = 16  # of a list or a dict that is searched for models


def owner_of(model: object) -> nn.Module | None:
    """The module itself, or the one that a bound method such as `model.features` belongs to."""
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def device_of(model: object) -> torch.device | None:
    if model is not None and (owner := owner_of(model)) is not None:
        for tensors in (owner.parameters(), owner.buffers()):
            for tensor in tensors:
                return tensor.device
    return None


def can_read(tensor: Tensor) -> bool:
    """Tells whether a branch on the tensor's values is possible: no graph is being recorded."""
    if is_transformed(tensor) or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _reached_modules(
    value: object, names: frozenset[str] = frozenset(), steps: int = 5
) -> Iterator[nn.Module]:
    """Yields the modules that a callable reaches by the names in its code, within some steps."""
    if (owner := owner_of(value)) is not None:
        yield owner
        return
    if steps == 0 or isinstance(value, Tensor | type):
        return
    parts: Iterable[object]
    function = getattr(value, "__func__", value) if inspect.isroutine(value) else None
    if function is None and callable(value):
        function = type(value).__call__
    if inspect.isfunction(function):
        code = function.__code__
        names |= {*code.co_names, *(key for key in code.co_consts if isinstance(key, str))}
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        parts = [value.__self__]
    elif inspect.isfunction(value):
        parts = [value.__globals__.get(name) for name in value.__code__.co_names]
        parts += value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # which an empty cell raises
                parts.append(cell.cell_contents)
    elif isinstance(value, list | tuple):
        parts = value[:_MOST_ITEMS]
    elif isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        parts = list(value.values())
    elif inspect.ismodule(value):  # a library's functions lead far, and to no model
        parts = [owner_of(vars(value).get(name)) for name in names]
    else:
        held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        parts = [held.get(name) for name in names]
    for part in parts:
        if part is not None:
            yield from _reached_modules(part, names, steps - 1)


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
        # A plain function: switch the modules it reaches, and others as this thread calls them.
        for named in _reached_modules(model):
            switch(named.modules())
        thread = threading.get_ident()

        def on_call(module: nn.Module, _: Any) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                switch(module.modules() if module.training else [module])

        hook = nn.modules.module.register_module_forward_pre_hook(on_call)
    try:
        yield
    finally:
        if hook is not None:
            hook.remove()
        switches.release(switched)


class _EagerStance:
    """Counts the calls that hold torch.compile back. The last to end gives its stance back."""

    def __init__(self) -> None:
        self._lock, self._holders, self._restore = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._holders == 0:
                self._restore.enter_context(torch.compiler.set_stance("force_eager"))
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                self._restore.close()


_EAGER = _EagerStance()


def uncompiled() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which compiled models run their Python code.

    A compiled graph calls no hook that was added after it was made, and keeps those from before.
    """
    may_be_compiled = "torch._dynamo" in sys.modules and not torch.compiler.is_compiling()
    return _EAGER if may_be_compiled else contextlib.nullcontext()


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
