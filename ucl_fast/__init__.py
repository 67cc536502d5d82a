"""Novelty detection and unsupervised continual learning on compiled kernels.

The public names are listed in __init__.pyi, and each is imported when it is first used.
"""

import importlib
import pkgutil
from typing import Any

import lazy_loader

# Run from a checkout, this folder hides the installed one, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("ucl-fast")
    value = globals()[name] = _load(name)
    return value


# Loading these registers them in torch.ops, where a program saved by torch.export looks for them.
for _operation in ("assign", "neighbours", "score_logits", "task_confidence"):
    __getattr__(_operation)
