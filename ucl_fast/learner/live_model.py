"""The live model is what a user holds as `learner.model`. It outlasts every change."""

from typing import TypeVar

from torch import nn

from ucl_fast.models.network import Network

_Module = TypeVar("_Module", bound=nn.Module)


class LiveModel:
    """This is a fixed set of module objects that always shows the latest state's network.

    A detector that was built on `learner.model` so stays valid after a change. Each state keeps its
    own module objects, so a thread that still reads an earlier state is not disturbed.
    """

    def __init__(self, network: Network) -> None:
        self.network = Network(_make_alias(network.encoder), _make_alias(network.head)).eval()

    def follow(self, network: Network) -> None:
        """Points the live encoder and head at this network's weights and attributes."""
        self.network.encoder.__dict__ = vars(network.encoder)
        self.network.head.__dict__ = vars(network.head)


def _make_alias(module: _Module) -> _Module:
    """Returns a second module object that shares this one's attributes, hooks and weights."""
    twin = object.__new__(type(module))
    twin.__dict__ = vars(module)
    return twin
