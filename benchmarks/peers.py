"""Peers are optional: one that is not installed is None, and the table names it."""

import importlib
import importlib.util
from types import ModuleType


def optional(name: str) -> ModuleType | None:
    installed = importlib.util.find_spec(name.partition(".")[0])
    return importlib.import_module(name) if installed else None
