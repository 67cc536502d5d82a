"""The detectors that a learner, a run or a command can ask for by name."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

NAMED_DETECTORS: dict[str, functools.partial[Any]] = {}
_Kind = TypeVar("_Kind", bound=type)


def register(name: str, **options: Any) -> Callable[[_Kind], _Kind]:
    """A decorator that names a detector's class, with these arguments.

    The class is called with None for its model, and with `dtype`.
    """

    def add(kind: _Kind) -> _Kind:
        taken = NAMED_DETECTORS.get(name)
        if taken and taken.func.__qualname__ != kind.__qualname__:
            raise ValueError(f"there is a detector called {name!r}; choose another name")
        NAMED_DETECTORS[name] = functools.partial(kind, **options)
        return kind

    return add
