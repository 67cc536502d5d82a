"""The model that a user holds: the same objects for as long as the learner lives."""

import copy
from typing import Any, TypeVar

from torch import nn

from ucl_fast.models.network import Network

_Module = TypeVar("_Module", bound=nn.Module)


class LiveModel:
    """Shows the latest state's network, whose own objects belong to that state alone.

    So a detector that was made on `learner.model` stays good after a change, and a reader of the
    state before it is not disturbed.
    """

    def __init__(self, network: Network) -> None:
        self.network = Network(_sharing(network.encoder), _sharing(network.head)).eval()

    def follow(self, network: Network) -> None:
        self.network.encoder.__dict__ = vars(network.encoder)
        self.network.head.__dict__ = vars(network.head)

    def bound(self, detector: Any, network: Network) -> Any:
        """Returns the detector with this network's parts in place of any live ones in it."""
        live = self.network
        parts = {id(live): network, id(live.encoder): network.encoder, id(live.head): network.head}
        held = getattr(detector, "__dict__", {})
        if swapped := {name: parts[id(part)] for name, part in held.items() if id(part) in parts}:
            detector = copy.copy(detector)
            vars(detector).update(swapped)
        return detector


def _sharing(module: _Module) -> _Module:
    """Returns another object with the very same attributes, hooks and weights."""
    twin = object.__new__(type(module))
    twin.__dict__ = vars(module)
    return twin
