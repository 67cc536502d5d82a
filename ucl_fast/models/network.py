"""The learner's model: normalisation, a backbone and a head."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ucl_fast.data.images.pixels import to_float
from ucl_fast.data.rows import Rows
from ucl_fast.detectors.core.models import evaluating
from ucl_fast.detectors.core.pooling import check_channel_axis, pool_features
from ucl_fast.models.heads import Head
from ucl_fast.models.resnet import Descriptor, fold_batch_norms, halve_convolutions

INFERENCE_BATCH = 128


class BatchSharing(Protocol):
    """Processes that divide batches among themselves, as `training.ranks.Ranks` does."""

    def map(self, work: Callable[[Tensor], Tensor], batches: Sequence[Tensor]) -> Tensor: ...


@dataclass(frozen=True)
class Outputs:
    """A network's features and logits for some rows."""

    features: Tensor
    logits: Tensor


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Loads weights that a module of the same kind saved.

    A file of tensors drops the layer versions that `state_dict` notes, and some layers ask for
    them. They are taken from the module itself.
    """
    state: Any = OrderedDict(weights)
    state._metadata = getattr(module.state_dict(), "_metadata", None)
    module.load_state_dict(state)


class ContiguousInput(nn.Module):
    """Gives a user's module its input in torch's usual layout, which `view` may rely on."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Any:
        return self.module(x.contiguous())


class StoredBackbone(nn.Module):
    """Holds a backbone's saved weights in its place. It can be saved again, and cannot run."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.weights = weights

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.weights.items()})

    def forward(self, x: Tensor) -> Tensor:
        raise ValueError("the learner was loaded with needs_backbone=False, and cannot read images")


class Encoder(nn.Module):
    """Maps float images (n, c, h, w) in [0, 1] to features (n, d), or embeddings to themselves."""

    mean: Tensor
    std: Tensor
    revision: str | None = None  # the commit of the downloaded weights, if their source has one

    def __init__(
        self, backbone: nn.Module, mean: Tensor, std: Tensor, revision: str | None = None
    ) -> None:
        super().__init__()
        self.backbone, self.revision = backbone, revision
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def narrow(self) -> "Encoder":
        """Returns the encoder that trains: ResNet-32's pooled output, on the same weights.

        It differs from this one only where the backbone is a wide `Descriptor`.
        """
        if not isinstance(self.backbone, Descriptor):
            return self
        return Encoder(self.backbone.resnet, self.mean, self.std)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise TypeError(
                f"x has dtype {x.dtype}; the model expects floats (n, c, h, w) in [0, 1]"
            )
        features = self.backbone((x - self.mean) / self.std)
        if not isinstance(features, Tensor) or features.ndim not in (2, 4):
            returned = getattr(features, "shape", type(features).__name__)
            raise ValueError(f"backbone returned {returned}; expected (n, d) or (n, d, h, w)")
        if not self.training:
            check_channel_axis(features, "let the backbone return their mean, (n, d)", x)
        return pool_features(features, 1)

    def features_of(self, rows: Rows, ranks: BatchSharing | None = None) -> Tensor:
        """Returns the rows' features on the model's device. Only images go through the backbone."""
        return (
            rows.values.to(self.mean.device)
            if rows.are_features
            else self.extract(rows.values, ranks)
        )

    def extract(self, rows: Tensor, ranks: BatchSharing | None = None) -> Tensor:
        """Returns the features of stored images, computed in batches and in evaluation mode."""
        device = self.mean.device
        if isinstance(self.backbone, nn.Identity):  # it has embeddings in place of images
            return rows.to(device)

        def encode(batch: Tensor) -> Tensor:
            features: Tensor = self(to_float(batch.to(device)))
            return features.to(torch.float32, copy=True)

        with torch.no_grad(), evaluating(self):
            if len(rows) == 0:  # which not every backbone takes
                return encode(rows.new_zeros(1, *rows.shape[1:]))[:0]
            batches = rows.split(INFERENCE_BATCH)
            return ranks.map(encode, batches) if ranks else torch.cat([*map(encode, batches)])


class Network(nn.Module):
    """Maps float images (n, c, h, w) in [0, 1] to logits."""

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(x))
        return logits

    def outputs(self, rows: Rows, ranks: BatchSharing | None = None) -> Outputs:
        """Returns the rows' features and logits, with no gradient."""
        features = self.encoder.features_of(rows, ranks)
        with torch.no_grad():
            return Outputs(features, self.head(features))

    def as_teacher(self, mixed_precision: bool = False) -> "Network":
        """Returns a frozen copy in evaluation mode, prepared for fast forward passes."""
        teacher = copy.deepcopy(Network(self.encoder.narrow(), self.head)).eval()
        # On a GPU, the fused batch norm is cheaper than a folded one's bias, shortcut and ReLU.
        fused = mixed_precision and self.encoder.mean.is_cuda
        (halve_convolutions if fused else fold_batch_norms)(teacher)
        return teacher.requires_grad_(False)
