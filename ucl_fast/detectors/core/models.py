"""Calls a user's model in evaluation mode, and leaves it unchanged."""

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
_MAX_ITEMS = 16  # The search for models looks at this many items of a list or a dict.


def owner_of(model: object) -> nn.Module | None:
    """Returns the module itself, or the one that owns a bound method such as `model.features`."""
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def device_of(model: object) -> torch.device | None:
    """Returns the device of the model's first parameter or buffer, or None if it has none."""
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
    """Yields the modules that a callable refers to through at most `steps` references.

    It follows closures, globals, containers, and the attributes and keys that are in `names` or are
    named in the callable's code.
    """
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
            with contextlib.suppress(ValueError):  # An empty cell raises this.
                parts.append(cell.cell_contents)
    elif isinstance(value, list | tuple):
        parts = value[:_MAX_ITEMS]
    elif isinstance(value, dict) and len(value) <= _MAX_ITEMS:
        parts = list(value.values())
    elif inspect.ismodule(value):  # A library's functions are not followed: they reach no model.
        parts = [owner_of(vars(value).get(name)) for name in names]
    else:
        attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        parts = [attributes.get(name) for name in names]
    for part in parts:
        if part is not None:
            yield from _reached_modules(part, names, steps - 1)


class _EvalModeCounter:
    """Counts the calls that hold each module in evaluation mode. The last one restores its mode."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._holders: dict[int, int] = {}

    def hold(self, modules: Iterable[nn.Module], held: list[nn.Module]) -> None:
        """Puts the modules in evaluation mode, and adds to `held` those that must be released."""
        with self._lock:
            for module in modules:
                if getattr(module, "training", False) or id(module) in self._holders:
                    self._holders[id(module)] = self._holders.get(id(module), 0) + 1
                    held.append(module)
                    module.training = False

    def release(self, held: list[nn.Module]) -> None:
        """Puts each module back in training mode, unless another call still holds it."""
        with self._lock:
            for module in held:
                self._holders[id(module)] -= 1
                if not self._holders[id(module)]:
                    del self._holders[id(module)]
                    module.training = True


_SHARED_COUNTER = _EvalModeCounter(threading.Lock())


@contextlib.contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Puts the model's modules in evaluation mode, and afterwards restores each one's mode.

    Several threads may do so with one model at once.
    """
    # A compiled graph has the mode built in, and torch.compile cannot trace a lock.
    is_compiling = torch.compiler.is_compiling()
    counter = _EvalModeCounter(contextlib.nullcontext()) if is_compiling else _SHARED_COUNTER
    switched: list[nn.Module] = []
    hook = None

    def switch(modules: Iterable[nn.Module]) -> None:
        counter.hold(modules, switched)

    if (owner := owner_of(model)) is not None:
        switch(owner.modules())
    elif not is_compiling:
        # For a plain function, switch the modules that it reaches now, and any others when this
        # thread calls them.
        for reached in _reached_modules(model):
            switch(reached.modules())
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
        counter.release(switched)


class _EagerStance:
    """Counts the calls that turn `torch.compile` off. The last one to end turns it on again."""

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

    Hooks need this: a compiled graph ignores hooks added after compiling, and keeps earlier ones.
    """
    may_be_compiled = "torch._dynamo" in sys.modules and not torch.compiler.is_compiling()
    return _EAGER if may_be_compiled else contextlib.nullcontext()


def extract_logits(output: Any) -> Any:
    """Returns the `logits` attribute of a model's output if it has one, and else the output."""
    return output if isinstance(output, Tensor) else getattr(output, "logits", output)


def call_model(model: Model, x: Tensor) -> Tensor:
    """Runs the model in evaluation mode, and returns its output as a tensor.

    If the output is an object with `logits`, as Hugging Face's models give, it returns those.
    """
    with evaluating(model):
        output = extract_logits(model(x))
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the model returned a {type(output).__name__}; expected a tensor, or an object with "
            "logits, so wrap it in a function that picks the logits or the features"
        )
    return output
