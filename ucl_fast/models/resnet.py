"""ResNet-32 for small images (He et al. 2016)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from ucl_fast.ops.inputs import check_count
from ucl_fast.ops.layers.activations import channels_last, has_hooks, native_supports
from ucl_fast.ops.layers.batch_norm import batch_norm
from ucl_fast.ops.layers.convolution import Conv3x3, convolve_and_add, convolve_and_pass_on

WIDTHS = (16, 32, 64)
BLOCKS_PER_STAGE = 5
_DESCRIPTOR_BLOCKS = (9, 10, 14)  # the end of the second stage, and both ends of the third


def _conv(inputs: int, outputs: int, stride: int, generator: torch.Generator) -> nn.Conv2d:
    # Made on the meta device, since torch's own initialisation draws from the global generator.
    conv = Conv3x3(inputs, outputs, 3, stride, padding=1, bias=False, device="meta")
    weight = torch.randn(conv.weight.shape, generator=generator, device="cpu")
    conv.weight = nn.Parameter(weight * math.sqrt(2 / (9 * outputs)))
    return conv


class Block(nn.Module):
    """Two convolutions and a shortcut without weights, which subsamples and pads with zeros."""

    def __init__(
        self, inputs: int, outputs: int, final_relu: bool, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.added = outputs - inputs
        self.final_relu = final_relu
        self.conv1 = _conv(inputs, outputs, 2 if self.added else 1, generator)
        self.norm1: nn.Module = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs, 1, generator)
        self.norm2: nn.Module = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            y = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu())) + self._shortcut(x)
            return y.relu() if self.final_relu else y
        return self._fused(x)

    def _shortcut(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added)) if self.added else x

    @torch.jit.unused
    def _fused(self, x: Tensor) -> Tensor:
        """Computes the block with the fused convolution and batch norm, where they apply."""
        # The kernels want the channels last. Where no hook can see it, that layout is kept between
        # the layers, and torch's usual one comes back at the end.
        is_unobserved = native_supports(x) and not any(map(has_hooks, self.children()))
        restore = is_unobserved and x.is_contiguous() and self.conv1.weight.is_contiguous()
        x = channels_last(x) if restore else x
        is_folded = type(self.norm1) is type(self.norm2) is nn.Identity
        if is_folded and is_unobserved:
            y = convolve_and_add(x, self.conv1, None, True)
            y = convolve_and_add(y, self.conv2, self._shortcut(x), self.final_relu)
        else:
            y, x = convolve_and_pass_on(x, self.conv1)
            y = self.conv2(batch_norm(y, self.norm1, None, True))
            y = batch_norm(y, self.norm2, self._shortcut(x), self.final_relu)
        return y.contiguous() if restore else y


class ResNet32(nn.Module):
    """Maps normalised images (n, c, h, w) to 64 features."""

    n_features = WIDTHS[-1]

    def __init__(self, in_channels: int, final_relu: bool, generator: torch.Generator) -> None:
        super().__init__()
        self.conv = _conv(in_channels, WIDTHS[0], 1, generator)
        self.norm: nn.Module = nn.BatchNorm2d(WIDTHS[0])
        widths = [WIDTHS[0], *(width for width in WIDTHS for _ in range(BLOCKS_PER_STAGE))]
        self.blocks = nn.Sequential(
            *(
                Block(widths[i - 1], widths[i], final_relu or i < len(widths) - 1, generator)
                for i in range(1, len(widths))
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x)).relu() if torch.jit.is_scripting() else self._stem(x)
        features: Tensor = self.blocks(x).mean((2, 3))
        return features

    @torch.jit.unused
    def _stem(self, x: Tensor) -> Tensor:
        return batch_norm(self.conv(x), self.norm, None, True)


class Descriptor(nn.Module):
    """Describes an image by three of ResNet-32's blocks, each on a coarse grid: 1,280 features.

    The pooled output keeps little but what tells the learned classes apart. Earlier blocks, and
    the places of features, keep what new classes differ in.

    Args:
        mirrored: Add the left half of the grid to the right, for images that may be flipped.
    """

    def __init__(self, resnet: ResNet32, mirrored: bool) -> None:
        super().__init__()
        self.resnet, self.mirrored = resnet, mirrored

    def forward(self, x: Tensor) -> Tensor:
        x, parts = batch_norm(self.resnet.conv(x), self.resnet.norm, None, True), []
        for index, block in enumerate(self.resnet.blocks):
            x = block(x)
            if index in _DESCRIPTOR_BLOCKS:
                grid = F.adaptive_avg_pool2d(x, (4, 4 if self.mirrored else 2))
                cells = (grid + grid.flip(3))[..., :2] if self.mirrored else grid
                parts.append(F.normalize(cells.flatten(1)))
        return torch.cat(parts, dim=1)


def resnet32(*, in_channels: int = 3, final_relu: bool = True, seed: int = 0) -> ResNet32:
    """Builds ResNet-32 without a classifier.

    Args:
        in_channels: The number of colour channels.
        final_relu: False leaves out the last ReLU, so that a cosine head sees both signs.
        seed: Fixes the weights, which do not come from torch's global generator.

    Returns:
        A module from normalised images (n, c, h, w) to 64 features.

    Raises:
        ValueError: `in_channels` is below 1, or `seed` is negative.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> uf.resnet32()(torch.zeros(2, 3, 8, 8)).shape
        torch.Size([2, 64])
    """
    generator = torch.Generator().manual_seed(check_count(seed, "seed", least=0))
    return ResNet32(check_count(in_channels, "in_channels"), final_relu, generator)


def halve_convolutions(network: nn.Module) -> None:
    """Stores a frozen ResNet-32's convolutions in bfloat16, which spares autocast a cast a step."""
    for module in network.modules():
        if type(module) is ResNet32:
            for conv in module.modules():
                if isinstance(conv, nn.Conv2d):
                    conv.bfloat16()


def fold_batch_norms(network: nn.Module) -> None:
    """Merges each batch norm of a frozen ResNet-32 into the convolution before it."""
    for module in list(network.modules()):
        suffixes = {ResNet32: [""], Block: ["1", "2"]}.get(type(module), [])
        for conv, norm in ((f"conv{suffix}", f"norm{suffix}") for suffix in suffixes):
            setattr(module, conv, fuse_conv_bn_eval(getattr(module, conv), getattr(module, norm)))
            setattr(module, norm, nn.Identity())
