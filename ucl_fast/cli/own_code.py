"""A user's own code, which the command line reaches as FILE.py:NAME."""

import contextlib
import copy
import inspect
import itertools
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ucl_fast as uf

# These are the folders of the files that have been run, by which a user's code is known.
_FOLDERS: set[Path] = set()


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
    _FOLDERS.add(path.parent)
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
    frames = list(itertools.dropwhile(lambda frame: not _is_own(frame.filename), report.stack))
    if not frames and not (isinstance(error, SyntaxError) and _is_own(error.filename or "")):
        return format_own_traceback(error.__context__) if error.__context__ else ""
    report.stack = traceback.StackSummary.from_list(frames)
    return "".join(report.format(chain=False))


def _is_own(file: str) -> bool:
    """Returns whether a source file lies beside or under a user's file, and is no library's."""
    parents = {*Path(file).parents}
    libraries = {Path(uf.__file__).parent, Path(inspect.__file__).parent}
    is_installed = {"site-packages", "dist-packages"} & {*Path(file).parts}
    return bool(parents & _FOLDERS) and not parents & libraries and not is_installed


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
        if isinstance(found, base):
            return copy.deepcopy(found)  # It may be from a module that is imported only once.
        if not callable(found):
            raise TypeError(f"{name} is a {type(found).__name__}; expected a {base.__name__}")
        if not _takes(found):
            raise TypeError(
                f"{reference} needs arguments; expected a {kind}, or a class or function that "
                "makes one with none"
            )
        made = found()
    if not isinstance(made, base):
        raise TypeError(f"{name}() returned a {type(made).__name__}; expected a {base.__name__}")
    return made


def load_detectors(given: list[str]) -> dict[str, Any]:
    """Returns each detector under its name: ours as that name, and a user's as an object."""
    names = [short_name(text) for text in given]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two detectors are called {twice[0]}; expected distinct names")
    return dict(zip(names, map(load_detector, given), strict=True))


def load_detector(text: str) -> Any:
    """Returns one of our names as it is, or the detector that FILE.py:NAME names or makes.

    A class that reads logits or features is made with no model, and a class or function that takes
    no argument is called now. Any other is later called with the model.
    """
    if not is_reference(text):
        return text
    with running(text, "detector") as found:
        is_maker = inspect.isclass(found) or inspect.isfunction(found)
        if not is_maker:
            made = found
        elif _takes(found, None):
            reads_outputs = hasattr(found, "predict_logits") or hasattr(found, "predict_features")
            made = found(None) if reads_outputs else uf.detectors.ForModel(found)
        elif _takes(found):
            made = found()
        else:
            raise TypeError(
                f"{text} needs several arguments; expected a detector, or a class or function that "
                "makes one from a model"
            )
    if not callable(made):
        raise TypeError(f"{text} gives a {type(made).__name__}; expected a detector")
    return made


def _takes(make: Any, *arguments: Any) -> bool:
    """Returns whether a user's class or function can be called with these arguments."""
    try:
        inspect.signature(make).bind(*arguments)
    except TypeError:
        return False
    return True
