"""Keeps the detectors that a learner, a run or a command can ask for by name."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

NAMED_DETECTORS: dict[str, functools.partial[Any]] = {}
_Class = TypeVar("_Class", bound=type)


def register(name: str, **options: Any) -> Callable[[_Class], _Class]:
    """Gives a detector class a name by which a learner, a run or a command can ask for it.

    The class is then called as `cls(None, dtype=..., **options)`, with None for its model.

    Args:
        name: The detector's name. A class may have several.
        **options: Further arguments for the class.

    Returns:
        A class decorator, which returns the class unchanged.

    Raises:
        ValueError: The decorator finds that a class of another name has taken `name`.

    Examples:
        >>> from ucl_fast import detectors
        >>> @detectors.register("mean_logit")
        ... class MeanLogit(detectors.LogitsDetector):
        ...     def score_rows(self, logits):
        ...         return -logits.mean(1)
    """

    def add(cls: _Class) -> _Class:
        existing = NAMED_DETECTORS.get(name)
        if existing and existing.func.__qualname__ != cls.__qualname__:
            raise ValueError(f"there is a detector called {name!r}; choose another name")
        NAMED_DETECTORS[name] = functools.partial(cls, **options)
        return cls

    return add
