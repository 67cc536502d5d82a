"""The methods. Each module here is imported, and names its method with `register_method`."""

import importlib
import pkgutil

from ucl_fast.training.methods.base import METHODS, Method, Step, Views, register_method
from ucl_fast.training.methods.distill import Distill
from ucl_fast.training.methods.lucir import Lucir
from ucl_fast.training.methods.prototypes import Prototypes

__all__ = [
    "METHODS",
    "Distill",
    "Lucir",
    "Method",
    "Prototypes",
    "Step",
    "Views",
    "register_method",
]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
