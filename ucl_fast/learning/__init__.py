"""Where the learner's modules lay in the first release. Old pickles and imports name them."""

import importlib
import sys

_MOVED = {
    "heads": "models.heads",
    "learner": "learner.learner",
    "losses": "training.losses",
    "memory": "learner.memory",
    "methods": "training.methods",
    "network": "models.network",
    "prototypes": "models.prototypes",
    "refine": "training.methods.refine",
    "resnet": "models.resnet",
    "discovery": "learner.discovering",
    "scoring": "learner.scoring",
}
for _old, _new in _MOVED.items():
    globals()[_old] = sys.modules[f"{__name__}.{_old}"] = importlib.import_module(
        f"ucl_fast.{_new}"
    )
