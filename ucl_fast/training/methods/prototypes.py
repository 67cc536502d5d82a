"""The method for a frozen backbone, which keeps class means and trains nothing."""

from dataclasses import dataclass

from torch import Tensor

from ucl_fast.models.heads import Head
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.training.methods.base import Method, Step, register_method


@register_method("prototypes")
@dataclass(frozen=True)
class Prototypes(Method):
    """Trains nothing: the backbone stays frozen, and a class is the mean of its features."""

    trains = False
    clusterer = "neighbours"
    detector = "local_contrast"

    def make_head(self) -> Head:
        return PrototypeHead()

    def loss(self, step: Step) -> Tensor:
        raise TypeError("prototypes trains nothing, and so has no loss")
