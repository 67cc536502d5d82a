"""Tells a user's own objects apart, so that a folder is not taken for another run."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor

from ucl_fast.store.files import digest, pack

_PLAIN = bool | int | float | complex | str | bytes | None
_DEPTH = 12
_LIBRARIES = ("builtins", "torch", "sklearn", "ucl_fast", "logging")  # whose code is left out


def fingerprint(value: Any, *, pickled: bool = False) -> str:
    """Of its attributes, closure, defaults and code, as far as they can be seen.

    Args:
        pickled: Also of what pickling would save, such as a deque's items or a generator's state.
    """
    words = _words(value, {}, 0, pickled)
    return digest("\n".join(words).encode(errors="backslashreplace"))[:16]


def _words(value: Any, seen: dict[int, Any], depth: int, pickled: bool) -> Iterator[str]:
    if isinstance(value, _PLAIN | np.generic):
        yield repr(value)
    elif isinstance(value, Tensor):
        yield digest(pack({"": value}))
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.shape} {digest(value.tobytes())}"
    elif isinstance(value, set | frozenset):
        yield from sorted(map(fingerprint, value))
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)
        if id(value) not in seen and depth < _DEPTH:
            seen[id(value)] = value  # held, so that its id is not used again
            for part in _parts(value) + (_pickled_state(value) if pickled else []):
                yield from _words(part, seen, depth + 1, pickled)


def _pickled_state(value: Any) -> list[Any]:
    if callable(value) or inspect.ismodule(value) or isinstance(value, Mapping | list | tuple):
        return []  # `_parts` sees all of these
    try:
        _, *parts = value.__reduce_ex__(2)
    except Exception:  # an open file, a lock and the like
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if inspect.ismodule(value) or (
        callable(value) and hasattr(value, "__qualname__") and _is_library(value)
    ):
        return []
    if inspect.isfunction(value):
        names = inspect.getclosurevars(value)
        constants = {
            k: v for k, v in sorted(names.globals.items()) if isinstance(v, _PLAIN | tuple)
        }
        return [
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            names.nonlocals,
            constants,
        ]
    if isinstance(value, type):
        own = {
            k: v for k, v in vars(value).items() if inspect.isfunction(v) or not k.startswith("_")
        }
        return [own, value.__bases__]
    # torch numbers a module's hooks through the whole process.
    state = {k: v for k, v in getattr(value, "__dict__", {}).items() if "hooks" not in k}
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return [type(value), state, slots]


def _is_library(value: Any) -> bool:
    return str(getattr(value, "__module__", "builtins")).partition(".")[0] in _LIBRARIES
