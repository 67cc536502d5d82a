"""A user's own code, which the command line reaches as FILE.py:NAME."""

import contextlib
import inspect
import itertools
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ucl_fast as uf

# These are the files that have been run, by which an error in a user's code is known.
_FILES: set[str] = set()


def is_reference(text: str) -> bool:
    """Returns whether the text has the form FILE.py:NAME, or is such a file with NAME missing."""
    return ".py:" in text or text.endswith(".py")


def short_name(text: str) -> str:
    """Returns the NAME of FILE.py:NAME, and one of our names as it is."""
    return text.rpartition(":")[2] if is_reference(text) else text


@contextlib.contextmanager
def running(reference: str, kind: str, *, seed: int = 0) -> Iterator[Any]:
    """Runs the file, and yields the object that it names. Meanwhile it can import its siblings.

    What it draws from torch meanwhile is fixed by `seed`, so that the same command makes the same
    object again, and a run can go on.
    """
    import torch

    from ucl_fast.ops.inputs import check_count

    if reference.endswith(".py"):
        raise ValueError(f"{reference} names no {kind} in the file; expected {reference}:NAME")
    file, name = reference.rsplit(":", 1)
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise FileNotFoundError(f"{file} is not a file; expected FILE.py:NAME for the {kind}")
    _FILES.add(str(path))
    sys.path.insert(0, str(path.parent))
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(check_count(seed, "seed", least=0))
            if (found := runpy.run_path(str(path)).get(name)) is None:
                raise ValueError(f"{file} has no {kind} or function called {name}")
            yield found
    finally:
        sys.path.remove(str(path.parent))


def format_own_traceback(error: BaseException) -> str:
    """Returns an error's traceback from where it entered a user's file, or "" if it never did."""
    report = traceback.TracebackException.from_exception(error)
    frames = list(itertools.dropwhile(lambda frame: frame.filename not in _FILES, report.stack))
    if not frames and not (isinstance(error, SyntaxError) and error.filename in _FILES):
        return format_own_traceback(error.__context__) if error.__context__ else ""
    report.stack = traceback.StackSummary.from_list(frames)
    return "".join(report.format(chain=False))


def load_method(text: str, *, seed: int = 0) -> Any:
    """Returns one of our names as it is, or a new `Method` that FILE.py:NAME names or makes."""
    return load_object(text, "method", uf.Method, seed=seed) if is_reference(text) else text


def load_backbone(text: str, *, seed: int = 0) -> Any:
    """Returns one of our names as it is, or a new module that FILE.py:NAME names or makes."""
    from torch import nn

    return load_object(text, "backbone", nn.Module, seed=seed) if is_reference(text) else text


def load_object(reference: str, kind: str, base: type, *, seed: int = 0) -> Any:
    """Runs the file anew, and returns its object of this base class, or what its callable makes."""
    name = short_name(reference)
    with running(reference, kind, seed=seed) as found:
        is_called = callable(found) and not isinstance(found, base)
        if is_called:
            _check_arguments(found, reference, "no arguments")
        made = found() if is_called else found
    if not isinstance(made, base):
        what = f"{name}() returned" if is_called else f"{name} is"
        raise TypeError(f"{what} a {type(made).__name__}; expected a {base.__name__} as the {kind}")
    return made


def _check_arguments(make: Any, reference: str, expected: str, *arguments: Any) -> None:
    """Raises a TypeError unless a user's class or function can be called with these arguments."""
    try:
        inspect.signature(make).bind(*arguments)
    except TypeError as error:
        raise TypeError(
            f"{reference} cannot be called with {expected} ({error}); name a function that can, "
            "and that returns the object"
        ) from None


def load_detectors(given: list[str]) -> dict[str, Any]:
    """Returns each detector under its name: ours as that name, and a user's as an object."""
    names = [short_name(text) for text in given]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two detectors are called {twice[0]}; expected distinct names")
    return {
        name: _own_detector(text) if is_reference(text) else text
        for name, text in zip(names, given, strict=True)
    }


def _own_detector(reference: str) -> Any:
    """Returns the detector that FILE.py:NAME names or makes.

    A class that reads logits or features is made with no model. Any other class or function is
    later called with each step's model.
    """
    with running(reference, "detector") as found:
        makes_one: bool = inspect.isclass(found) or inspect.isfunction(found)
        if not makes_one:
            return found
        if hasattr(found, "predict_logits") or hasattr(found, "predict_features"):
            return found(None)
        return uf.detectors.ForModel(found)
