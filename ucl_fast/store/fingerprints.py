"""Names and fingerprints of a user's own objects, which a file cannot hold.

A fingerprint is a hash of an object's attributes, closure, defaults and code. It has no memory
address in it, so it is the same in every process. Run folders store fingerprints: if what is hashed
changes, ucl_fast/experiment/migrations.py must still recognise the old ones.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn

from ucl_fast.store.checksums import hash_bytes
from ucl_fast.store.tensors import pack_tensors

_SCALAR = bool | int | float | complex | str | bytes | None
_ListMembers = Callable[[type], dict[str, Any]]
_MAX_DEPTH = 12
# The functions and classes of these packages count by their names, and not by their code.
_LIBRARIES = ("builtins", "torch", "sklearn", "ucl_fast", "logging")


def name_of(value: Any) -> str:
    """Returns the name of a function or a class, or that of any other object's class."""
    return getattr(value, "__name__", type(value).__name__)


def describe(value: Any) -> str | None:
    """Returns a short text for people to read: a dataclass's repr, or another object's name."""
    if value is None or isinstance(value, str):
        return value
    return repr(value) if dataclasses.is_dataclass(value) else name_of(value)


def class_members(kind: type) -> dict[str, Any]:
    """Returns a class's methods and public attributes, without any wrappers of this package."""

    def is_users(function: Any) -> bool:
        return not getattr(function, "__globals__", {}).get("__name__", "").startswith("ucl_fast.")

    return {
        name: inspect.unwrap(member, stop=is_users) if inspect.isfunction(member) else member
        for name, member in vars(kind).items()
        if inspect.isfunction(member) or not name.startswith("_")
    }


def fingerprint(value: Any, list_members: _ListMembers = class_members) -> str:
    """Returns 16 hexadecimal digits that tell this object from others, also of the same name.

    Args:
        value: Any object.
        list_members: Returns what counts of a class. Only a migration gives another function.
    """
    if isinstance(value, nn.Module):
        # Listing the layers, the innermost first, keeps each of them within the depth limit.
        value = [*value.modules()][::-1]
    return _hash(value, list_members=list_members)


def fingerprint_attributes(value: Any) -> str:
    """Returns a fingerprint that changes whenever the object's state does.

    It covers the object's attributes and the containers in its class. It also looks into what only
    pickling can see, such as a deque's items or a random generator's state.
    """
    in_class = [
        attribute
        for kind in type(value).__mro__
        for name, attribute in vars(kind).items()
        if isinstance(attribute, list | dict | set | Tensor) and not name.startswith("__")
    ]
    return _hash([sorted(vars(value).items()), _slots(value), in_class], with_pickled_state=True)


def _hash(
    root: Any, *, with_pickled_state: bool = False, list_members: _ListMembers = class_members
) -> str:
    """Walks an object and all that it refers to, and hashes a line of text for each."""
    visited: dict[int, Any] = {}  # Holding the objects keeps their ids from being used again.

    def walk(value: Any, depth: int) -> Iterator[str]:
        if isinstance(value, _SCALAR | np.generic):
            yield repr(value)
        elif isinstance(value, Tensor):
            yield hash_bytes(pack_tensors({"": value}))
        elif isinstance(value, np.ndarray) and value.dtype != object:
            yield f"{value.shape} {hash_bytes(value.tobytes())}"
        elif isinstance(value, set | frozenset):
            yield from sorted(_hash(item, list_members=list_members) for item in value)
        else:
            yield getattr(value, "__qualname__", type(value).__qualname__)
            if id(value) not in visited and depth < _MAX_DEPTH:
                visited[id(value)] = value
                state = _pickled_state(value) if with_pickled_state else []
                for child in _children(value, list_members) + state:
                    yield from walk(child, depth + 1)

    return hash_bytes("\n".join(walk(root, 0)).encode(errors="backslashreplace"))[:16]


def _children(value: Any, list_members: _ListMembers) -> list[Any]:
    """Returns the objects that decide how this one behaves."""
    if isinstance(value, Mapping):
        return [child for pair in value.items() for child in pair]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if inspect.ismodule(value) or _is_library_code(value):
        return []
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        constants = {
            name: constant
            for name, constant in sorted(used.globals.items())
            if isinstance(constant, _SCALAR | tuple)
        }
        return [value.__code__, value.__defaults__, value.__kwdefaults__, used.nonlocals, constants]
    if isinstance(value, type):
        return [list_members(value), value.__bases__]
    # A module's hooks are left out, because torch numbers them across the whole process.
    attributes = {k: v for k, v in getattr(value, "__dict__", {}).items() if "hooks" not in k}
    return [type(value), attributes, _slots(value)]


def _pickled_state(value: Any) -> list[Any]:
    """Returns what pickling would save of an object that may keep state outside its attributes."""
    if callable(value) or inspect.ismodule(value) or isinstance(value, Mapping | list | tuple):
        return []
    try:
        _, *state = value.__reduce_ex__(2)
    except Exception:  # An open file or a lock cannot be pickled.
        return []
    return [list(item) if isinstance(item, Iterator) else item for item in state]


def _slots(value: Any) -> list[Any]:
    return [getattr(value, name, None) for name in getattr(value, "__slots__", ())]


def _is_library_code(value: Any) -> bool:
    """Returns whether this is a function or a class from one of `_LIBRARIES`."""
    if not callable(value) or not hasattr(value, "__qualname__"):
        return False
    return str(getattr(value, "__module__", "builtins")).partition(".")[0] in _LIBRARIES
