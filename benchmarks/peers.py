"""Imports the libraries that we compare with, none of which has to be installed."""

import importlib
import importlib.util
from types import ModuleType


def optional(name: str) -> ModuleType | None:
    """Returns the module, or None if it is not installed."""
    installed = importlib.util.find_spec(name.partition(".")[0])
    return importlib.import_module(name) if installed else None
