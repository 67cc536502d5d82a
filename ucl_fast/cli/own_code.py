"""A user's own code, which the command line reaches as FILE.py:NAME."""

import contextlib
import inspect
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ucl_fast as uf


def is_reference(text: str) -> bool:
    """Returns whether the text has the form FILE.py:NAME."""
    return ".py:" in text


@contextlib.contextmanager
def running(reference: str, kind: str) -> Iterator[Any]:
    """Runs the file, and yields the object that it names. Meanwhile it can import its siblings."""
    file, name = reference.rsplit(":", 1)
    path = Path(file).expanduser()
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        if not callable(found := runpy.run_path(str(path)).get(name)):
            raise ValueError(f"{file} has no {kind} or function called {name}")
        yield found
    finally:
        sys.path.remove(folder)


def load_detectors(given: list[str]) -> dict[str, Any]:
    """Returns each detector under its name: ours as that name, and a user's as an object."""
    names = [text.rpartition(":")[2] if is_reference(text) else text for text in given]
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
